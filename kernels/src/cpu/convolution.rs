//! Convolutions as products that read each patch where it lies in its image, and copy none.

use super::operands::{Activate, Add, Matrix, Packed};
use super::product::{Product, Start};
use super::sums::ColumnSums;
use super::{Aligned, Cpu};
use crate::{Convolution, Images, View, ViewMut, Weights, Window};

/// Where each patch starts, in `count` images that are `step` apart.
fn corners(window: Window, count: usize, step: usize) -> Vec<u32> {
    let (pixel, line) = (window.stride * window.channels, window.stride * window.width * window.channels);
    assert!(u32::try_from(count * step).is_ok(), "no block of such images would fit in memory");
    let mut corners = Vec::with_capacity(count * window.positions());
    for image in 0..count {
        for y in 0..window.out_height() {
            corners.extend((0..window.out_width()).map(|x| (image * step + y * line + x * pixel) as u32));
        }
    }
    corners
}

/// Where each line of a patch starts in the patch and from its corner, and a line's length.
fn lines(window: Window) -> (impl Iterator<Item = (usize, usize)>, usize) {
    let len = window.size * window.channels;
    ((0..window.size).map(move |down| (down * len, down * window.width * window.channels)), len)
}

impl Cpu {
    /// One image in each row. Frames are converted into `spare`.
    fn floats<'a>(&self, len: usize, count: usize, images: Images<'a, Self>, spare: &'a mut [f32]) -> Matrix<'a> {
        match images {
            Images::Maps(maps) => maps.matrix(),
            Images::Frames { frames, stride, offset, rows, first, scale } => {
                self.isa.loops(
                    #[inline(always)]
                    || {
                        for (image, &row) in spare[..count * len].chunks_exact_mut(len).zip(&rows[first..]) {
                            let frame = &frames[row as usize * stride + offset..][..len];
                            image.iter_mut().zip(frame).for_each(|(to, &from)| *to = f32::from(from) * scale);
                        }
                    },
                );
                Matrix::of_rows(spare, len)
            }
        }
    }

    pub(super) fn convolve_in_place(
        &self,
        Convolution { window, layer }: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: &mut Aligned<f32>,
        y: ViewMut<Self>,
    ) {
        let (count, (lines, len)) = (y.at.rows / window.positions(), lines(window));
        let images = self.floats(window.image_len(), count, images, spare);
        let mut within = Vec::with_capacity(layer.inputs);
        lines.for_each(|(_, start)| within.extend(start as u32..(start + len) as u32));
        self.isa.run(Product {
            size: [y.at.rows, layer.outputs, layer.inputs],
            a: Matrix { data: images.data, rows: &corners(window, count, images.rows)[..], cols: &within[..] },
            b: Packed(&weights.packed[layer.weight()]),
            c_rows: y.at.stride,
            c: y.into_slice(),
            start: Start::Bias(&weights.flat[layer.bias()]),
            finish: Activate::<false>,
        });
    }

    pub(super) fn filter_gradient(
        &self,
        Convolution { window, layer }: Convolution,
        images: Images<Self>,
        spare: &mut Aligned<f32>,
        dy: View<Self>,
        gradient: &mut Aligned<f32>,
    ) {
        let (rows, count, (lines, len)) = (dy.at.rows, dy.at.rows / window.positions(), lines(window));
        let images = self.floats(window.image_len(), count, images, spare);
        let corners = corners(window, count, images.rows);
        self.isa.run(ColumnSums { rows, x: dy.matrix(), totals: &mut gradient[layer.bias()] });
        for (in_patch, in_image) in lines {
            self.isa.run(Product {
                size: [layer.outputs, len, rows],
                a: dy.matrix().transposed(),
                b: Matrix::of_rows(&images.data[in_image..], &corners[..]),
                c: &mut gradient[layer.weight()][in_patch..],
                c_rows: layer.inputs,
                start: Start::Zero,
                finish: Add,
            });
        }
    }

    pub(super) fn map_gradient(
        &self,
        Convolution { window, layer }: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        maps: View<Self>,
        mut dx: ViewMut<Self>,
    ) {
        let (corners, (lines, len)) = (corners(window, dx.at.rows, dx.at.stride), lines(window));
        (0..dx.at.rows).for_each(|image| dx.row(image).fill(0.0));
        for (in_patch, in_image) in lines {
            self.isa.run(Product {
                size: [dy.at.rows, len, layer.outputs],
                a: dy.matrix(),
                b: Matrix::of_rows(&weights.flat[layer.weight()][in_patch..], layer.inputs),
                c: &mut dx.buffer[dx.at.span()][in_image..],
                c_rows: &corners[..],
                start: Start::Zero,
                finish: Add,
            });
        }
        self.isa.loops(
            #[inline(always)]
            || {
                for image in 0..dx.at.rows {
                    let pairs = dx.row(image).iter_mut().zip(maps.row(image));
                    pairs.for_each(|(sum, &output)| *sum = if output > 0.0 { *sum } else { 0.0 });
                }
            },
        );
    }
}
