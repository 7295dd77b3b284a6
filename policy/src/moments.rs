//! Running means and variances.

use serde::{Deserialize, Serialize};
use troupe_common::origin::Rules;

/// The mean and variance of each column of all rows seen. Before any, they are 0 and 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moments {
    pub count: f64,
    pub mean: Vec<f64>,
    pub variance: Vec<f64>,
}

impl Moments {
    pub fn new(width: usize) -> Self {
        Self { count: 0.0, mean: vec![0.0; width], variance: vec![1.0; width] }
    }

    /// Takes in a block of rows (Chan et al., 1979).
    pub fn update(&mut self, rows: &[f32]) {
        let width = self.mean.len();
        if rows.is_empty() {
            return;
        }
        // Sums are taken around the first row, so that a large offset costs no precision.
        let (origin, mut sums, mut squares) = (&rows[..width], vec![0.0; width], vec![0.0; width]);
        for row in rows.chunks_exact(width) {
            for ((sum, square), (&x, &origin)) in sums.iter_mut().zip(&mut squares).zip(row.iter().zip(origin)) {
                let x = f64::from(x) - f64::from(origin);
                (*sum, *square) = (*sum + x, *square + x * x);
            }
        }
        let (old, new) = (self.count, (rows.len() / width) as f64);
        self.count += new;
        for i in 0..width {
            let shift = f64::from(origin[i]) + sums[i] / new - self.mean[i];
            let spread = (squares[i] - sums[i] * sums[i] / new).max(0.0);
            self.variance[i] = (self.variance[i] * old + spread + shift * shift * old * new / self.count) / self.count;
            self.mean[i] += shift * new / self.count;
        }
    }

    /// One over a column's standard deviation.
    ///
    /// The usual 1e-8 under the root would hide a feature in tiny units, so it is at most a hundredth of the variance.
    pub fn scale(&self, column: usize, rules: Rules) -> f32 {
        let variance = self.variance[column];
        let epsilon = if rules > Rules::FIRST && variance > 1e-60 { (variance / 100.0).min(1e-8) } else { 1e-8 };
        (variance + epsilon).sqrt().recip() as f32
    }

    /// Those columns taken as one.
    pub(crate) fn pooled(&self, columns: std::ops::Range<usize>) -> Self {
        let width = columns.len() as f64;
        let mean = self.mean[columns.clone()].iter().sum::<f64>() / width;
        let variance = columns.map(|i| self.variance[i] + (self.mean[i] - mean).powi(2)).sum::<f64>() / width;
        Self { count: self.count, mean: vec![mean], variance: vec![variance] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_give_the_moments_of_all_their_rows() {
        let rows: Vec<f32> = (0..60).map(|i| if i % 2 == 0 { 1e6 + i as f32 } else { (i * i % 7) as f32 }).collect();
        let mut moments = Moments::new(2);
        rows.chunks(14).for_each(|block| moments.update(block));
        for column in 0..2 {
            let values = || rows.iter().skip(column).step_by(2).map(|&x| f64::from(x));
            let mean = values().sum::<f64>() / 30.0;
            let variance = values().map(|x| (x - mean).powi(2)).sum::<f64>() / 30.0;
            assert!((moments.mean[column] - mean).abs() < 1e-8 && (moments.variance[column] - variance).abs() < 1e-8);
        }
    }
}
