//! Convolutions as products that read each patch where it lies in its image, and copy none.

use super::Cpu;
use super::arrange::Pairs;
use super::operands::{Activate, Add, Matrix};
use super::product::{Product, Start};
use super::sums::ColumnSums;
use crate::{Convolution, Images, Picture, View, ViewMut, Weights, Window};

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

impl Picture {
    /// Writes the image that is made of these of `frames`, as `[height][width][channel]`.
    #[inline(always)]
    pub fn assemble(self, frames: &[u8], stack: &[u32], image: &mut [f32]) {
        let frame = |number: u32| &frames[number as usize * self.frame_len()..][..self.frame_len()];
        match (stack, self.depth) {
            (&[only], _) => {
                image.iter_mut().zip(frame(only)).for_each(|(to, &from)| *to = f32::from(from) * self.scale)
            }
            // The usual stack of four grey frames, in two loops that the compiler vectorises.
            (&[a, b, c, d], 1) => {
                const RUN: usize = 256;
                let mut pixels = [0u32; RUN];
                for (run, image) in image.chunks_mut(4 * RUN).enumerate() {
                    let [a, b, c, d] = [a, b, c, d].map(|number| &frame(number)[run * RUN..]);
                    for (pixel, ((&a, &b), (&c, &d))) in pixels.iter_mut().zip(a.iter().zip(b).zip(c.iter().zip(d))) {
                        *pixel = u32::from(a) | u32::from(b) << 8 | u32::from(c) << 16 | u32::from(d) << 24;
                    }
                    let bytes: &[u8] = bytemuck::cast_slice(&pixels);
                    image.iter_mut().zip(bytes).for_each(|(to, &from)| *to = f32::from(from) * self.scale);
                }
            }
            (_, depth) => {
                for (plane, &number) in stack.iter().enumerate() {
                    for (pixel, own) in image.chunks_exact_mut(self.channels()).zip(frame(number).chunks_exact(depth)) {
                        let pairs = pixel[plane * depth..].iter_mut().zip(own);
                        pairs.for_each(|(to, &from)| *to = f32::from(from) * self.scale);
                    }
                }
            }
        }
    }
}

impl Cpu {
    /// One image in each row. Frames are converted into `spare`.
    fn floats<'a>(&self, len: usize, count: usize, images: Images<'a, Self>, spare: &'a mut [f32]) -> Matrix<'a> {
        match images {
            Images::Maps(maps) => maps.operand(),
            Images::Frames { picture, frames, stacks, rows } => {
                let frames: &[u8] = bytemuck::cast_slice(frames.floats());
                let stacks = stacks.table(picture.planes);
                self.isa.loops(
                    #[inline(always)]
                    || {
                        for (i, image) in spare[..count * len].chunks_exact_mut(len).enumerate() {
                            picture.assemble(frames, bytemuck::cast_slice(stacks.row(rows.listed(i))), image);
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
        spare: &mut [f32],
        y: ViewMut<Self>,
    ) {
        let count = y.rows / window.positions();
        let images = self.floats(window.image_len(), count, images, spare);
        let pairs = layer.rounds.then(|| self.pair_columns(images, [count, window.image_len()]));
        let images = pairs.as_ref().map_or(images, Pairs::matrix);
        // In bf16, each two channels are one word.
        let window = Window { channels: layer.steps(window.channels), ..window };
        let ((lines, len), mut within) = (lines(window), Vec::with_capacity(window.patch_len()));
        lines.for_each(|(_, start)| within.extend(start as u32..(start + len) as u32));
        self.multiply(
            layer,
            Product {
                size: [y.rows, layer.outputs, window.patch_len()],
                a: Matrix { data: images.data, rows: &corners(window, count, images.rows)[..], cols: &within[..] },
                b: weights.forward(layer),
                c_rows: y.stride,
                c: y.into_slice(),
                start: Start::Bias(&weights.flat[layer.bias()]),
                finish: Activate::<false>,
            },
        );
    }

    pub(super) fn filter_gradient(
        &self,
        Convolution { window, layer }: Convolution,
        images: Images<Self>,
        spare: &mut [f32],
        dy: View<Self>,
        gradient: &mut [f32],
    ) {
        let (rows, count, (lines, len)) = (dy.rows, dy.rows / window.positions(), lines(window));
        let images = self.floats(window.image_len(), count, images, spare);
        self.isa.run(ColumnSums { rows, x: dy.operand(), totals: &mut gradient[layer.bias()] });
        // In bf16, a word is the same place on two images.
        let maps = dy.reshaped(window.positions() * layer.outputs);
        let pairs = (layer.rounds).then(|| {
            [self.pair_rows(images, [count, window.image_len()]), self.pair_rows(maps.operand(), maps.size().into())]
        });
        let [images, maps] =
            pairs.as_ref().map_or([images, maps.operand()], |pairs| pairs.each_ref().map(Pairs::matrix));
        let corners = corners(window, layer.steps(count), images.rows);
        for (in_patch, in_image) in lines {
            self.multiply(
                layer,
                Product {
                    size: [layer.outputs, len, corners.len()],
                    a: Matrix::of_rows(maps.data, layer.outputs).transposed(),
                    b: Matrix::of_rows(&images.data[in_image..], &corners[..]),
                    c: &mut gradient[layer.weight()][in_patch..],
                    c_rows: layer.inputs,
                    start: Start::Zero,
                    finish: Add,
                },
            );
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
        let (corners, (lines, len)) = (corners(window, dx.rows, dx.stride), lines(window));
        (0..dx.rows).for_each(|image| dx.row(image).fill(0.0));
        let pairs = layer.rounds.then(|| self.pair_columns(dy.operand(), dy.size().into()));
        for (in_patch, in_image) in lines {
            self.multiply(
                layer,
                Product {
                    size: [dy.rows, len, layer.steps(layer.outputs)],
                    a: pairs.as_ref().map_or(dy.operand(), Pairs::matrix),
                    b: Matrix::of_rows(&weights.backward(layer)[in_patch..], layer.inputs),
                    c: &mut dx.reborrow().into_slice()[in_image..],
                    c_rows: &corners[..],
                    start: Start::Zero,
                    finish: Add,
                },
            );
        }
        self.isa.loops(
            #[inline(always)]
            || {
                for image in 0..dx.rows {
                    let pairs = dx.row(image).iter_mut().zip(maps.row(image));
                    pairs.for_each(|(sum, &output)| *sum = if output > 0.0 { *sum } else { 0.0 });
                }
            },
        );
    }
}
