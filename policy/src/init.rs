//! Initial weights, from the run's seed alone.

use std::ops::Range;

use troupe_common::seed::{Purpose, Rng};

use crate::Encoder;

/// Vectors are made orthogonal in blocks of this many, which keeps a very wide layer's start quick.
const BLOCK: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Init {
    Constant(f32),
    Normal {
        mean: f32,
        deviation: f32,
    },
    Uniform {
        low: f64,
        high: f64,
    },
    /// An orthogonal matrix (Saxe et al., 2014) times this gain.
    Orthogonal(f32),
}

/// A named part of the flat vector.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub at: Range<usize>,
    pub init: Init,
}

/// An encoder's tensors come first, and start as the module made them.
pub(crate) fn values(parameters: &[Parameter], encoder: Option<&Encoder>, seed: u64) -> Vec<f32> {
    let mut flat = vec![0.0; parameters.last().map_or(0, |last| last.at.end)];
    for (position, parameter) in parameters.iter().enumerate() {
        let values = &mut flat[parameter.at.clone()];
        let mut rng = Rng::at(seed, Purpose::Weights, &[position as u64]);
        match parameter.init {
            Init::Constant(value) => values.fill(value),
            Init::Normal { mean, deviation } => values.fill_with(|| mean + deviation * rng.normal()),
            Init::Uniform { low, high } => values.fill_with(|| rng.between(low, high) as f32),
            Init::Orthogonal(gain) => orthogonal(values, parameter.shape[0], gain, &mut rng),
        }
    }
    flat.iter_mut().zip(encoder.iter().flat_map(|own| &own.initial)).for_each(|(value, own)| *value = *own);
    flat
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|i| sums[i] + a[i] * b[i]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// Gram-Schmidt on Gaussian rows, or on columns where those are fewer.
fn orthogonal(matrix: &mut [f32], rows: usize, gain: f32, rng: &mut Rng) {
    let cols = matrix.len() / rows;
    let (mut vectors, len) = (matrix.iter().map(|_| rng.normal()).collect::<Vec<_>>(), rows.max(cols));
    for block in vectors.chunks_mut(BLOCK * len) {
        for start in (0..block.len()).step_by(len) {
            let (done, rest) = block.split_at_mut(start);
            let vector = &mut rest[..len];
            for earlier in done.chunks_exact(len) {
                let overlap = dot(earlier, vector);
                vector.iter_mut().zip(earlier).for_each(|(x, earlier)| *x -= overlap * earlier);
            }
            let norm = dot(vector, vector).sqrt().max(1e-12);
            vector.iter_mut().for_each(|x| *x /= norm);
        }
    }
    for (i, x) in matrix.iter_mut().enumerate() {
        *x = gain * vectors[if rows <= cols { i } else { i % cols * rows + i / cols }];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shorter_side_is_orthonormal_times_the_gain() {
        for (rows, cols) in [(5, 37), (37, 5), (20, 20)] {
            let mut matrix = vec![0.0; rows * cols];
            orthogonal(&mut matrix, rows, 2.0, &mut Rng(3));
            let at = |vector: usize, k: usize| matrix[if rows <= cols { vector * cols + k } else { k * cols + vector }];
            for (i, j) in (0..rows.min(cols)).flat_map(|i| (0..=i).map(move |j| (i, j))) {
                let product: f32 = (0..rows.max(cols)).map(|k| at(i, k) * at(j, k)).sum();
                assert!((product - if i == j { 4.0 } else { 0.0 }).abs() < 1e-3, "{rows} × {cols}: {i}, {j}");
            }
        }
    }
}
