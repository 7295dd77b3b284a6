//! Muon's step as launches.
#![allow(unsafe_code, reason = "FFI")]

use super::Cuda;
use super::launch::{Argument, elements, launch, threads};
use crate::optimisers::{MuonMatrix, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS};
use crate::{Kernels, Words, WordsMut};

impl Cuda {
    /// Its products are in f32 at any precision, since five steps multiply a rounding error by up to 500.
    pub(super) fn muon_step(
        &self,
        step: Words<Self>,
        shape @ MuonMatrix { rows, cols }: MuonMatrix,
        gradient: Words<Self>,
        [momentum, weights, mut spare]: [WordsMut<Self>; 3],
    ) {
        let (short, is_wide) = (rows.min(cols), cols > rows);
        let [x, next, gram, factor] = shape.spare_parts().map(|len| spare.take(len));
        let [mut x, mut next] = [x, next].map(|part| part.matrix(rows, cols));
        let [mut gram, mut factor] = [gram, factor].map(|part| part.matrix(short, short));
        launch!(self, "nesterov", elements(&x), step, gradient, momentum, x.span.shared());
        self.sum_squares(x.span.shared(), spare.reborrow());
        launch!(self, "normalise", elements(&x), spare, MuonMatrix::LEAST_NORM, x.span.shared());
        let [a, b, c] = NEWTON_SCHULZ;
        for _ in 0..NEWTON_SCHULZ_STEPS {
            self.multiply_in_f32((x.shared(), !is_wide), (x.shared(), is_wide), gram.reborrow());
            self.multiply_in_f32((gram.shared(), false), (gram.shared(), false), factor.reborrow());
            launch!(self, "newton_schulz", elements(&factor), a, b, c, gram.shared(), factor.shared());
            let [left, right] = if is_wide { [factor.shared(), x.shared()] } else { [x.shared(), factor.shared()] };
            self.multiply_in_f32((left, false), (right, false), next.reborrow());
            (x, next) = (next, x);
        }
        launch!(self, "muon", threads(weights.len()), step, shape.rate_factor(), x.span, weights);
    }
}
