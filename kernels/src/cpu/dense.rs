//! A dense layer's three products, each by the method that suits its shape.

use super::operands::{Activate, Add, Derive, Matrix, Packed, Put};
use super::product::{Product, Start};
use super::sums::{ColumnSums, Dots};
use super::{Cpu, SHARE};
use crate::{Activation, Affine, View, ViewMut, Weights};

/// A layer with at most this many outputs uses dot products.
const FEW_OUTPUTS: usize = 4;
/// A layer with at most this many inputs has its weights' gradient computed transposed,
const FEW_INPUTS: usize = 31;
/// for this many outputs at a time.
const TRANSPOSED: usize = 64;

impl Cpu {
    /// Lays the weights out as [`Packed`] has them: `[panel][input][output]`.
    pub(super) fn pack_panels(&self, layer: Affine, weights: &mut Weights<Self>) {
        let (inputs, panel_len) = (layer.inputs, self.isa.panel() * layer.inputs);
        if inputs == 0 {
            return;
        }
        let len = SHARE.next_multiple_of(panel_len);
        let shares = weights.flat[layer.weight()].chunks(len).zip(weights.packed[layer.weight()].chunks_mut(len));
        self.share(shares, |_, (flat, packed)| {
            for (rows, panel) in flat.chunks(panel_len).zip(packed.chunks_mut(panel_len)) {
                let width = rows.len() / inputs;
                // A few inputs at a time, so that the lines being filled stay in the cache.
                for (block, lines) in panel.chunks_mut(64 * width).enumerate() {
                    for (output, row) in rows.chunks_exact(inputs).enumerate() {
                        let pairs = lines.chunks_exact_mut(width).zip(&row[64 * block..]);
                        pairs.for_each(|(line, weight)| line[output] = *weight);
                    }
                }
            }
        });
    }

    pub(super) fn dense(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        x: View<Self>,
        by: Activation,
        y: ViewMut<Self>,
    ) {
        let (rows, c_rows, a, bias) = (x.rows, y.stride, x.operand(), &weights.flat[layer.bias()]);
        let (size, c, start) = ([rows, layer.outputs, layer.inputs], y.into_slice(), Start::Bias(bias));
        let b = Packed(&weights.packed[layer.weight()]);
        match by {
            Activation::Identity if layer.outputs <= FEW_OUTPUTS && layer.inputs > 0 => {
                self.isa.run(Dots { rows, x: a, weight: &weights.flat[layer.weight()], bias, y: c, y_step: c_rows })
            }
            Activation::Identity => self.isa.run(Product { size, a, b, c, c_rows, start, finish: Put }),
            Activation::Tanh => self.isa.run(Product { size, a, b, c, c_rows, start, finish: Activate::<true> }),
            Activation::Relu => self.isa.run(Product { size, a, b, c, c_rows, start, finish: Activate::<false> }),
        }
    }

    pub(super) fn dense_input_gradient(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        dy: View<Self>,
        accumulate: bool,
        through: Option<(Activation, View<Self>)>,
        dx: ViewMut<Self>,
    ) {
        let (size, c_rows, a) = ([dx.rows, dx.cols, layer.outputs], dx.stride, dy.operand());
        let (b, c) = (Matrix::of_rows(&weights.flat[layer.weight()], layer.inputs), dx.into_slice());
        let start = if accumulate { Start::Output } else { Start::Zero };
        match through.map(|(by, x)| (by, x.operand())) {
            None | Some((Activation::Identity, _)) => {
                self.isa.run(Product { size, a, b, c, c_rows, start, finish: Put })
            }
            Some((Activation::Tanh, x)) => {
                self.isa.run(Product { size, a, b, c, c_rows, start, finish: Derive::<true>(x) })
            }
            Some((Activation::Relu, x)) => {
                self.isa.run(Product { size, a, b, c, c_rows, start, finish: Derive::<false>(x) })
            }
        }
    }

    pub(super) fn dense_weight_gradient(
        &self,
        layer: Affine,
        x: View<Self>,
        dy: View<Self>,
        accumulate: bool,
        gradient: &mut [f32],
    ) {
        let (rows, Affine { inputs, outputs, .. }, x, dy) = (x.rows, layer, x.operand(), dy.operand());
        let is_thin = inputs <= FEW_INPUTS && outputs > inputs;
        if !accumulate {
            gradient[if is_thin { layer.whole() } else { layer.bias() }].fill(0.0);
        }
        self.isa.run(ColumnSums { rows, x: dy, totals: &mut gradient[layer.bias()] });
        let (weight, start) = (&mut gradient[layer.weight()], Start::Zero);
        if !is_thin {
            let (size, a, c_rows) = ([outputs, inputs, rows], dy.transposed(), inputs);
            return match accumulate {
                true => self.isa.run(Product { size, a, b: x, c: weight, c_rows, start, finish: Add }),
                false => self.isa.run(Product { size, a, b: x, c: weight, c_rows, start, finish: Put }),
            };
        }
        let mut transposed = [0.0; FEW_INPUTS * TRANSPOSED];
        for (first, part) in (0..).step_by(TRANSPOSED).zip(weight.chunks_mut(TRANSPOSED * inputs.max(1))) {
            let (size, b) = ([inputs, part.len() / inputs, rows], Matrix::of_rows(&dy.data[first..], dy.rows));
            let (a, c) = (x.transposed(), &mut transposed[..]);
            self.isa.run(Product { size, a, b, c, c_rows: TRANSPOSED, start, finish: Put });
            for (output, row) in part.chunks_exact_mut(inputs).enumerate() {
                row.iter_mut().zip(transposed.as_chunks::<TRANSPOSED>().0).for_each(|(sum, part)| *sum += part[output]);
            }
        }
    }
}
