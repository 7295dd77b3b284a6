//! A dense layer's three products, each by the method that suits its shape.

use super::arrange::{Arrange, PAIR_ROWS, Pairs, TRANSPOSE};
use super::operands::{Activate, Add, Derive, Matrix, Packed, Put};
use super::product::{Product, Start};
use super::simd::Vectorised;
use super::sums::{ColumnSums, Dots};
use super::{Cpu, SHARE};
use crate::{Activation, Affine, View, ViewMut, Weights};

/// A layer with at most this many outputs uses dot products.
const FEW_OUTPUTS: usize = 4;
/// A layer with at most this many inputs has its weights' gradient computed transposed,
const FEW_INPUTS: usize = 31;
/// for this many outputs at a time.
const TRANSPOSED: usize = 64;

impl Affine {
    /// Steps in a sum over so many of its inputs, outputs or rows.
    pub(super) fn steps(self, terms: usize) -> usize {
        if self.rounds { terms.div_ceil(2) } else { terms }
    }
}

impl Weights<Cpu> {
    /// The right factor of a sum over the layer's inputs.
    pub(super) fn forward(&self, layer: Affine) -> Packed<'_> {
        Packed(&self.packed[layer.offset..][..layer.steps(layer.inputs) * layer.outputs])
    }

    /// The right factor of a sum over its outputs, with a column for each input.
    pub(super) fn backward(&self, layer: Affine) -> &[f32] {
        if layer.rounds { &self.packed[layer.weight()][layer.weight().len() / 2..] } else { &self.flat[layer.weight()] }
    }
}

impl Cpu {
    pub(super) fn multiply(&self, layer: Affine, product: impl Vectorised) {
        if layer.rounds { self.isa.run_on_pairs(product) } else { self.isa.run(product) }
    }

    /// Lays the weights out as [`Packed`] has them: `[panel][input][output]`.
    ///
    /// In bf16 that takes half of the room, and the other half is for [`Weights::backward`].
    pub(super) fn pack_panels(&self, layer: Affine, weights: &mut Weights<Self>) {
        let (inputs, panel_len) = (layer.inputs, self.isa.panel() * layer.inputs);
        if inputs == 0 {
            return;
        }
        let (flat, packed) = (&weights.flat[layer.weight()], &mut weights.packed[layer.weight()]);
        let len = SHARE.next_multiple_of(panel_len);
        let (forward, backward) = packed.split_at_mut(layer.steps(flat.len()));
        let mut backward = backward.chunks_mut(len / 2);
        let shares = flat.chunks(len).zip(forward.chunks_mut(layer.steps(len))).map(|share| (share, backward.next()));
        self.share(shares, |_, ((flat, forward), backward)| {
            for (rows, to) in flat.chunks(panel_len).zip(forward.chunks_mut(layer.steps(panel_len))) {
                let (from, outputs) = (Matrix::of_rows(rows, inputs), rows.len() / inputs);
                let pairs = layer.rounds.then(|| self.pair_columns(from, [outputs, inputs]));
                let (size, from) = ([outputs, layer.steps(inputs)], pairs.as_ref().map_or(from, Pairs::matrix));
                self.isa.run(Arrange::<TRANSPOSE> { size, from, to });
            }
            if let Some(to) = backward {
                let (size, from) = ([flat.len() / inputs, inputs], Matrix::of_rows(flat, inputs));
                self.isa.run_on_pairs(Arrange::<PAIR_ROWS> { size, from, to });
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
        let (size, c, start) = ([rows, layer.outputs, layer.steps(layer.inputs)], y.into_slice(), Start::Bias(bias));
        let pairs = layer.rounds.then(|| self.pair_columns(a, x.size().into()));
        let (a, b) = (pairs.as_ref().map_or(a, Pairs::matrix), weights.forward(layer));
        match by {
            Activation::Identity if layer.outputs <= FEW_OUTPUTS && layer.inputs > 0 => {
                self.isa.run(Dots { rows, x: a, weight: &weights.flat[layer.weight()], bias, y: c, y_step: c_rows })
            }
            Activation::Identity => self.multiply(layer, Product { size, a, b, c, c_rows, start, finish: Put }),
            Activation::Tanh => {
                self.multiply(layer, Product { size, a, b, c, c_rows, start, finish: Activate::<true> })
            }
            Activation::Relu => {
                self.multiply(layer, Product { size, a, b, c, c_rows, start, finish: Activate::<false> })
            }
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
        let (size, c_rows, a) = ([dx.rows, dx.cols, layer.steps(layer.outputs)], dx.stride, dy.operand());
        let pairs = layer.rounds.then(|| self.pair_columns(a, dy.size().into()));
        let a = pairs.as_ref().map_or(a, Pairs::matrix);
        let (b, c) = (Matrix::of_rows(weights.backward(layer), layer.inputs), dx.into_slice());
        let start = if accumulate { Start::Output } else { Start::Zero };
        match through.map(|(by, x)| (by, x.operand())) {
            None | Some((Activation::Identity, _)) => {
                self.multiply(layer, Product { size, a, b, c, c_rows, start, finish: Put })
            }
            Some((Activation::Tanh, x)) => {
                self.multiply(layer, Product { size, a, b, c, c_rows, start, finish: Derive::<true>(x) })
            }
            Some((Activation::Relu, x)) => {
                self.multiply(layer, Product { size, a, b, c, c_rows, start, finish: Derive::<false>(x) })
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
            let pairs = layer.rounds.then(|| [self.pair_rows(dy, [rows, outputs]), self.pair_rows(x, [rows, inputs])]);
            let [dy, x] = pairs.as_ref().map_or([dy, x], |pairs| pairs.each_ref().map(Pairs::matrix));
            let (size, a, c_rows) = ([outputs, inputs, layer.steps(rows)], dy.transposed(), inputs);
            return match accumulate {
                true => self.multiply(layer, Product { size, a, b: x, c: weight, c_rows, start, finish: Add }),
                false => self.multiply(layer, Product { size, a, b: x, c: weight, c_rows, start, finish: Put }),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{Aligned, Isa};
    use crate::{Buffer, Kernels};

    fn numbers(cpu: &Cpu, len: usize, seed: usize) -> Aligned {
        let mut buffer = cpu.alloc(len).unwrap();
        buffer.iter_mut().enumerate().for_each(|(i, x)| *x = ((i * 7 + seed) as f32).sin());
        buffer
    }

    /// Eight significant bits, by arithmetic.
    fn rounded(x: f32) -> f64 {
        let unit = (f64::from(x.abs()).log2().floor() - 7.0).exp2();
        (f64::from(x) / unit).round_ties_even() * unit
    }

    #[test]
    fn each_product_is_the_sum_over_its_factors_which_bf16_rounds() {
        let shapes = [(1, 32, 32), (7, 34, 130), (13, 600, 66), (9, 3, 70), (11, 67, 2)];
        for (isa, rounds) in Isa::available().into_iter().flat_map(|isa| [(isa, false), (isa, isa.can_round())]) {
            let rounded = |x: f32| if rounds { rounded(x) } else { x.into() };
            for (rows, inputs, outputs) in shapes.into_iter().take(if rounds { 3 } else { 5 }) {
                let (cpu, layer) = (Cpu::with(isa, 1).unwrap(), Affine { rounds, ..Affine::new(3, inputs, outputs) });
                let [flat, packed, mut gradient] = [1, 2, 3].map(|seed| numbers(&cpu, layer.whole().end, seed));
                let [[x, mut dx], [dy, mut y]] =
                    [inputs, outputs].map(|cols| [4, 5].map(|seed| numbers(&cpu, rows * cols, seed)));
                let mut weights = Weights { flat, packed };
                cpu.pack(layer, &mut weights);
                let (given, back) = (x.words().table(inputs), dy.words().table(outputs));
                cpu.affine(layer, &weights, given, Activation::Identity, y.words_mut().table(outputs));
                cpu.input_gradient(layer, &weights, back, false, None, dx.words_mut().table(inputs));
                cpu.weight_gradient(layer, given, back, false, gradient.words_mut());

                let (weight, bias) = (&weights.flat[layer.weight()], &weights.flat[layer.bias()]);
                let expect = |found: f32, count: usize, factors: &dyn Fn(usize) -> [f32; 2]| {
                    let sum: f64 = (0..count).map(|k| factors(k).map(rounded).iter().product::<f64>()).sum();
                    assert!(
                        (f64::from(found) - sum).abs() < 2e-5 * (1.0 + sum.abs()),
                        "{isa:?}, {layer:?}: {found} for {sum}"
                    );
                };
                for (row, input, output) in (0..1000).map(|i| (i % rows, i * 7 % inputs, i * 3 % outputs)) {
                    let of_y = |k| [x[row * inputs + k], weight[output * inputs + k]];
                    expect(y[row * outputs + output] - bias[output], inputs, &of_y);
                    expect(dx[row * inputs + input], outputs, &|k| [dy[row * outputs + k], weight[k * inputs + input]]);
                    let of_weight = |k| [dy[k * outputs + output], x[k * inputs + input]];
                    expect(gradient[layer.weight()][output * inputs + input], rows, &of_weight);
                }
            }
        }
    }
}
