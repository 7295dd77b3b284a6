//! Matrix products with the bias, activation or derivative applied while a tile is in registers.
//!
//! Reinforcement learning's matrices are small enough that packing them for each call costs as much
//! as the product. So `A` is read in place with any strides, and `B` along its rows. Each output is
//! summed in the order of `k`, so a row's result does not depend on the rows around it.

use super::simd::{Vector, Vectorised};
use crate::Activation;

/// Steps of `k` in one pass, so that a strip of `B` stays in cache while all rows of `A` use it.
const DEPTH: usize = 256;

/// A matrix whose element `(i, j)` is `data[i * row_step + j * col_step]`.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    pub data: &'a [f32],
    pub row_step: usize,
    pub col_step: usize,
}

impl<'a> Strided<'a> {
    pub fn rows(data: &'a [f32], row_step: usize) -> Self {
        Self { data, row_step, col_step: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data, row_step: self.col_step, col_step: self.row_step }
    }

    fn holds(self, rows: usize, cols: usize) -> bool {
        rows * cols == 0 || (rows - 1) * self.row_step + (cols - 1) * self.col_step < self.data.len()
    }
}

/// What the sums start from.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Zero,
    Bias(&'a [f32]),
    Output,
}

/// What is done to each finished sum.
#[derive(Clone, Copy)]
pub(super) enum Finish<'a> {
    Activate(Activation),
    /// Multiply by the activation's derivative, given its outputs.
    Derive(Activation, Strided<'a>),
}

/// `C[m][n] = finish(start + A[m][k] B[k][n])`.
pub(super) struct Product<'a> {
    pub size: [usize; 3],
    pub a: Strided<'a>,
    pub b: Strided<'a>,
    pub c: &'a mut [f32],
    pub c_step: usize,
    pub start: Start<'a>,
    pub finish: Finish<'a>,
}

impl Vectorised for Product<'_> {
    #[inline(always)]
    fn run<V: Vector>(mut self) {
        let [m, n, k] = self.size;
        assert!(self.a.holds(m, k) && self.b.holds(k, n) && self.b.col_step == 1);
        assert!(Strided::rows(self.c, self.c_step).holds(m, n));
        assert!(!matches!(self.start, Start::Bias(bias) if bias.len() < n));
        assert!(!matches!(self.finish, Finish::Derive(_, y) if !y.holds(m, n) || y.col_step != 1));
        let mut col = 0;
        while col < n {
            let left = n - col;
            // SAFETY: the operands were checked above, and each strip is no wider than `left`.
            col += unsafe {
                if V::WIDE && left >= 4 * V::LANES {
                    self.strip::<V, 4>(col, V::LANES)
                } else if left >= 2 * V::LANES {
                    self.strip::<V, 2>(col, V::LANES)
                } else {
                    self.strip::<V, 1>(col, left.min(V::LANES))
                }
            };
        }
    }
}

impl Product<'_> {
    /// Computes `WIDTH` vectors of `lanes` columns from `col` on, and returns how many columns that is.
    ///
    /// # Safety
    /// The operands must hold `size`, and those columns must exist.
    #[inline(always)]
    unsafe fn strip<V: Vector, const WIDTH: usize>(&mut self, col: usize, lanes: usize) -> usize {
        let [m, _, k] = self.size;
        let depth = k.div_ceil(k.div_ceil(DEPTH).max(1));
        let mut from = 0;
        loop {
            let steps = from..k.min(from + depth);
            let mut row = 0;
            while row < m {
                // SAFETY: each tile is no taller than the rows that are left.
                row += unsafe {
                    match m - row {
                        8 | 4 | 5 => self.tile::<V, 4, WIDTH>(row, col, lanes, steps.clone()),
                        2 | 3 => self.tile::<V, 2, WIDTH>(row, col, lanes, steps.clone()),
                        1 => self.tile::<V, 1, WIDTH>(row, col, lanes, steps.clone()),
                        _ => self.tile::<V, 6, WIDTH>(row, col, lanes, steps.clone()),
                    }
                };
            }
            from = steps.end;
            if from == k {
                return WIDTH * lanes;
            }
        }
    }

    /// # Safety
    /// As for `strip`, and `HEIGHT` rows must exist from `row` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps `sums` in registers")]
    unsafe fn tile<V: Vector, const HEIGHT: usize, const WIDTH: usize>(
        &mut self,
        row: usize,
        col: usize,
        lanes: usize,
        steps: std::ops::Range<usize>,
    ) -> usize {
        let mut sums = [[V::splat(0.0); WIDTH]; HEIGHT];
        macro_rules! each {
            (|$i:ident, $j:ident| $body:expr) => {
                for $i in 0..HEIGHT {
                    for $j in 0..WIDTH {
                        $body;
                    }
                }
            };
        }
        // SAFETY: every access is to a row, column and step that the caller vouches for.
        unsafe {
            let (c, c_step) = (self.c.as_mut_ptr().add(row * self.c_step + col), self.c_step);
            match if steps.start == 0 { self.start } else { Start::Output } {
                Start::Zero => {}
                Start::Bias(bias) => each!(|i, j| sums[i][j] = V::load(bias.as_ptr().add(col + j * V::LANES), lanes)),
                Start::Output => each!(|i, j| sums[i][j] = V::load(c.add(i * c_step + j * V::LANES), lanes)),
            }
            let (a_rows, a_cols, b_rows) = (self.a.row_step, self.a.col_step, self.b.row_step);
            let mut a = self.a.data.as_ptr().wrapping_add(row * a_rows + steps.start * a_cols);
            let mut b = self.b.data.as_ptr().wrapping_add(steps.start * b_rows + col);
            for _ in steps.clone() {
                let mut factors = [V::splat(0.0); WIDTH];
                for j in 0..WIDTH {
                    factors[j] = V::load(b.add(j * V::LANES), lanes);
                }
                each!(|i, j| sums[i][j] = V::splat(*a.add(i * a_rows)).times_plus(factors[j], sums[i][j]));
                (a, b) = (a.wrapping_add(a_cols), b.wrapping_add(b_rows));
            }
            macro_rules! store {
                (|$i:ident, $j:ident| $value:expr) => {
                    each!(|$i, $j| $value.store(c.add($i * c_step + $j * V::LANES), lanes))
                };
            }
            macro_rules! output {
                ($y:ident, $i:ident, $j:ident) => {
                    V::load($y.data.as_ptr().add((row + $i) * $y.row_step + col + $j * V::LANES), lanes)
                };
            }
            match if steps.end == self.size[2] { self.finish } else { Finish::Activate(Activation::Identity) } {
                Finish::Activate(Activation::Identity) | Finish::Derive(Activation::Identity, _) => {
                    store!(|i, j| sums[i][j])
                }
                Finish::Activate(Activation::Tanh) => store!(|i, j| sums[i][j].tanh()),
                Finish::Activate(Activation::Relu) => store!(|i, j| sums[i][j].at_least(V::splat(0.0))),
                Finish::Derive(Activation::Relu, y) => store!(|i, j| sums[i][j].where_positive(output!(y, i, j))),
                Finish::Derive(Activation::Tanh, y) => store!(|i, j| {
                    let y = output!(y, i, j);
                    sums[i][j].times(y.times(V::splat(-1.0)).times_plus(y, V::splat(1.0)))
                }),
            }
        }
        HEIGHT
    }
}

/// `y = x Wᵀ + b` by dot products, for a layer with too few outputs to fill a vector.
pub(super) struct Dots<'a> {
    pub rows: usize,
    pub x: Strided<'a>,
    pub weight: &'a [f32],
    pub bias: &'a [f32],
    pub y: &'a mut [f32],
    pub y_step: usize,
}

impl Vectorised for Dots<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let inputs = self.weight.len() / self.bias.len();
        let whole = inputs - inputs % V::LANES;
        for (output, (weight, bias)) in self.weight.chunks_exact(inputs).zip(self.bias).enumerate() {
            for row in 0..self.rows {
                let (x, weight) = (self.x.data[row * self.x.row_step..][..inputs].as_ptr(), weight.as_ptr());
                let mut sum = V::splat(0.0);
                // SAFETY: both slices hold `inputs` floats, and no load passes that.
                unsafe {
                    for at in (0..whole).step_by(V::LANES) {
                        sum = V::load(x.add(at), V::LANES).times_plus(V::load(weight.add(at), V::LANES), sum);
                    }
                    if whole < inputs {
                        sum = V::load(x.add(whole), inputs - whole)
                            .times_plus(V::load(weight.add(whole), inputs - whole), sum);
                    }
                }
                self.y[row * self.y_step + output] = sum.sum() + bias;
            }
        }
    }
}
