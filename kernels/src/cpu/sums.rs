//! Sums along rows and down columns, where a product's tiles would be mostly empty.
#![allow(unsafe_code, reason = "the inner loops read with no bounds checks")]

use super::operands::{Matrix, Right};
use super::simd::{Vector, Vectorised};

/// `y = x Wᵀ + b` by dot products, for a layer with too few outputs to fill a vector.
pub(super) struct Dots<'a> {
    pub rows: usize,
    pub x: Matrix<'a>,
    pub weight: &'a [f32],
    pub bias: &'a [f32],
    pub y: &'a mut [f32],
    pub y_step: usize,
}

impl Vectorised for Dots<'_> {
    #[inline(always)]
    fn run<V: Vector>(mut self) {
        let whole = self.rows - self.rows % 4;
        assert!(self.x.has([self.rows, self.weight.len() / self.bias.len()]));
        for output in 0..self.bias.len() {
            // SAFETY: `x` was checked above, and no row passes `rows`.
            unsafe {
                for row in (0..whole).step_by(4) {
                    self.some::<V, 4>(row, output);
                }
                for row in whole..self.rows {
                    self.some::<V, 1>(row, output);
                }
            }
        }
    }
}

impl Dots<'_> {
    /// # Safety
    /// `x` must have `ROWS` rows from `row` on, each as long as one of `weight`.
    #[inline(always)]
    unsafe fn some<V: Vector, const ROWS: usize>(&mut self, row: usize, output: usize) {
        let (inputs, mut sums) = (self.weight.len() / self.bias.len(), [V::splat(0.0); ROWS]);
        let (x, weight) = (self.x, self.weight[output * inputs..][..inputs].as_ptr());
        macro_rules! add {
            ($at:expr, $lanes:expr) => {
                for (i, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the caller vouches for the row, and no load passes `inputs`.
                    *sum = unsafe {
                        V::load(x.data.as_ptr().add((row + i) * x.rows + $at), $lanes)
                            .times_plus(V::load(weight.add($at), $lanes), *sum)
                    };
                }
            };
        }
        let whole = inputs / V::LANES;
        for vector in 0..whole {
            add!(vector * V::LANES, V::LANES);
        }
        if inputs % V::LANES > 0 {
            add!(whole * V::LANES, inputs % V::LANES);
        }
        for (i, sum) in sums.into_iter().enumerate() {
            self.y[(row + i) * self.y_step + output] = sum.sum() + self.bias[output];
        }
    }
}

/// Adds the sum of each column of `x` to its total.
pub(super) struct ColumnSums<'a> {
    pub rows: usize,
    pub x: Matrix<'a>,
    pub totals: &'a mut [f32],
}

impl Vectorised for ColumnSums<'_> {
    #[inline(always)]
    fn run<V: Vector>(mut self) {
        assert!(self.x.has([self.rows, self.totals.len()]));
        let mut col = 0;
        while let left @ 1.. = self.totals.len() - col {
            // SAFETY: `x` was checked above, and no more than `left` columns are taken.
            col += unsafe {
                match left / V::LANES {
                    8.. => self.some::<V, 8>(col, V::LANES),
                    4.. => self.some::<V, 4>(col, V::LANES),
                    _ => self.some::<V, 1>(col, left.min(V::LANES)),
                }
            };
        }
    }
}

impl ColumnSums<'_> {
    /// # Safety
    /// `x` and `totals` must have `WIDTH` vectors of `lanes` columns from `col` on.
    #[inline(always)]
    unsafe fn some<V: Vector, const WIDTH: usize>(&mut self, col: usize, lanes: usize) -> usize {
        let mut sums = [V::splat(0.0); WIDTH];
        // SAFETY: the caller vouches for the columns, and `x` has `rows`.
        unsafe {
            for row in 0..self.rows {
                for (j, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.plus(V::load(self.x.data.as_ptr().add(row * self.x.rows + col + j * V::LANES), lanes));
                }
            }
            for (j, sum) in sums.into_iter().enumerate() {
                let total = self.totals.as_mut_ptr().add(col + j * V::LANES);
                sum.plus(V::load(total, lanes)).store(total, lanes);
            }
        }
        WIDTH * lanes
    }
}
