//! Cutting an image into patches, and summing patches back into an image.

use crate::Window;

/// Calls `each` with the offset in the image of every line of every patch, in the patches' order.
#[inline(always)]
fn lines(window: Window, mut each: impl FnMut(usize)) {
    let (pixel, line) = (window.channels, window.width * window.channels);
    for y in 0..window.out_height() {
        for x in 0..window.out_width() {
            for down in 0..window.size {
                each((y * window.stride + down) * line + x * window.stride * pixel);
            }
        }
    }
}

/// Applies `each` to two slices of one length. Lines are short, so whole vectors are spelled out:
/// a loop of unknown length would spend its time on set-up.
#[inline(always)]
fn pairwise<T: Copy>(from: &[T], to: &mut [f32], each: impl Fn(T, f32) -> f32) {
    let ((from, from_rest), (to, to_rest)) = (from.as_chunks::<16>(), to.as_chunks_mut::<16>());
    for (from, to) in from.iter().zip(to) {
        let (from, old) = (*from, *to);
        *to = std::array::from_fn(|i| each(from[i], old[i]));
    }
    from_rest.iter().zip(to_rest).for_each(|(from, to)| *to = each(*from, *to));
}

#[inline(always)]
pub(super) fn cut<T: Copy>(window: Window, image: &[T], patches: &mut [f32], convert: impl Fn(T) -> f32) {
    let (len, mut done) = (window.size * window.channels, 0);
    lines(
        window,
        #[inline(always)]
        |at| {
            pairwise(&image[at..][..len], &mut patches[done..][..len], |value, _| convert(value));
            done += len;
        },
    );
}

#[inline(always)]
pub(super) fn sum_back(window: Window, patches: &[f32], map: &[f32], gradient: &mut [f32]) {
    let (len, mut done) = (window.size * window.channels, 0);
    gradient.fill(0.0);
    lines(
        window,
        #[inline(always)]
        |at| {
            pairwise(&patches[done..][..len], &mut gradient[at..][..len], |part, sum| sum + part);
            done += len;
        },
    );
    pairwise(map, gradient, |output, sum| if output > 0.0 { sum } else { 0.0 });
}
