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

    /// Of one block of rows.
    pub fn of(rows: &[f32], width: usize) -> Self {
        let mut own = Self::new(width);
        let Some(origin) = rows.get(..width).filter(|_| width > 0) else { return own };
        own.count = (rows.len() / width) as f64;
        // Narrow rows are summed several at a time, so that the loop fills a vector.
        let origins: Vec<f64> =
            origin.iter().map(|&x| x.into()).cycle().take(width * 32usize.div_ceil(width)).collect();
        let mut sums = vec![0.0; origins.len()];
        let mut squares = sums.clone();
        for run in rows.chunks(origins.len()) {
            for ((sum, square), (&x, origin)) in sums.iter_mut().zip(&mut squares).zip(run.iter().zip(&origins)) {
                // Sums are taken around the first row, so that a large offset costs no precision.
                let x = f64::from(x) - origin;
                *sum += x;
                *square += x * x;
            }
        }
        for i in 0..width {
            let [shift, square] = [&sums, &squares].map(|all| all[i..].iter().step_by(width).sum::<f64>() / own.count);
            own.mean[i] = origins[i] + shift;
            own.variance[i] = (square - shift * shift).max(0.0);
        }
        own
    }

    /// Takes in the rows of another (Chan et al., 1979).
    pub fn add(&mut self, other: &Self) {
        if other.count == 0.0 {
            return;
        }
        let old = self.count;
        self.count += other.count;
        for i in 0..self.mean.len() {
            let shift = other.mean[i] - self.mean[i];
            let between = shift * shift * old * other.count / self.count;
            self.variance[i] = (self.variance[i] * old + other.variance[i] * other.count + between) / self.count;
            self.mean[i] += shift * other.count / self.count;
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
        rows.chunks(14).for_each(|block| moments.add(&Moments::of(block, 2)));
        for column in 0..2 {
            let values = || rows.iter().skip(column).step_by(2).map(|&x| f64::from(x));
            let mean = values().sum::<f64>() / 30.0;
            let variance = values().map(|x| (x - mean).powi(2)).sum::<f64>() / 30.0;
            assert!((moments.mean[column] - mean).abs() < 1e-8 && (moments.variance[column] - variance).abs() < 1e-8);
        }
    }
}
