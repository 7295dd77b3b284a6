//! Muon's step on the host.

use super::Cpu;
use super::arrange::{Arrange, TRANSPOSE};
use super::operands::{Matrix, Put};
use super::product::{Product, Start};
use crate::optimisers::{AdamStep, MuonMatrix, NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, flushed};

impl Cpu {
    pub(super) fn muon_step(
        &self,
        step: AdamStep,
        shape @ MuonMatrix { rows, cols }: MuonMatrix,
        gradient: &[f32],
        [momentum, weights, mut spare]: [&mut [f32]; 3],
    ) {
        let [mut x, mut next, gram, factor] =
            shape.spare_parts().map(|len| spare.split_off_mut(..len).expect("the caller gives this much room"));
        for ((x, momentum), gradient) in x.iter_mut().zip(momentum).zip(gradient) {
            let gradient = (1.0 - step.beta1) * step.gradient_scale * gradient;
            *momentum = flushed(step.beta1 * *momentum + gradient);
            *x = step.beta1 * *momentum + gradient;
        }
        let scale = (self.squares(&x[..rows * cols]).sqrt() as f32).max(MuonMatrix::LEAST_NORM).recip();
        x.iter_mut().for_each(|x| *x *= scale);

        // A wide matrix is worked on as its transpose, so that its Gram matrix is the smaller one.
        let (long, short) = (rows.max(cols), rows.min(cols));
        let transpose = |from: &[f32], size: [usize; 2], to: &mut [f32]| {
            self.isa.run(Arrange::<TRANSPOSE> { size, from: Matrix::of_rows(from, size[1]), to });
        };
        let multiply = |size, a: Matrix, b: &[f32], c: &mut [f32]| {
            let b = Matrix::of_rows(b, short);
            self.isa.run(Product { size, a, b, c, c_rows: short, start: Start::Zero, finish: Put });
        };
        if cols > rows {
            transpose(x, [rows, cols], next);
            (x, next) = (next, x);
        }
        let [a, b, c] = NEWTON_SCHULZ;
        for _ in 0..NEWTON_SCHULZ_STEPS {
            multiply([short, short, long], Matrix::of_rows(x, short).transposed(), x, gram);
            multiply([short; 3], Matrix::of_rows(gram, short), gram, factor);
            factor.iter_mut().zip(&*gram).for_each(|(square, gram)| *square = b * gram + c * *square);
            (0..short).for_each(|i| factor[i * (short + 1)] += a);
            multiply([long, short, short], Matrix::of_rows(x, short), factor, next);
            (x, next) = (next, x);
        }
        if cols > rows {
            transpose(x, [cols, rows], next);
            x = next;
        }
        let rate = step.rate * shape.rate_factor();
        weights.iter_mut().zip(x).for_each(|(weight, x)| *weight = step.decay * *weight - rate * *x);
    }
}
