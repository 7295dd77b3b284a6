//! Matrix products with the bias, activation or derivative applied while a tile is in registers.
//!
//! Reinforcement learning's matrices are small enough that packing them for each call costs as much
//! as the product. So `A` is read in place, and `B` along its rows. Each output is summed in the
//! order of `k`, so a row's result does not depend on the rows around it. In bf16, each word of both factors is two steps.
#![allow(unsafe_code, reason = "the inner loops read with no bounds checks")]

use std::ops::Range;

use super::operands::{Axis, Finish, Matrix, Right};
use super::simd::{Vector, Vectorised, prefetch};

/// Steps of `k` in one pass, so that a strip of `B` stays in cache while all rows of `A` use it.
const DEPTH: usize = 256;
/// Rows in a whole tile.
const HEIGHT: usize = 6;
/// A `B` of more floats than this is taken to lie beyond a core's own caches.
const FAR: usize = 1 << 16;

/// A tile of this many steps lasts long enough to hide a cache miss.
const LONG: usize = 32;

/// What the sums start from.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Zero,
    Bias(&'a [f32]),
    Output,
}

/// `C[m][n] = finish(start + A[m][k] B[k][n])`. Rows of `C` may overlap where `finish` adds.
pub(super) struct Product<'a, L, B, R, F> {
    pub size: [usize; 3],
    pub a: Matrix<'a, L, L>,
    pub b: B,
    pub c: &'a mut [f32],
    pub c_rows: R,
    pub start: Start<'a>,
    pub finish: F,
}

impl<L: Axis, B: Right, R: Axis, F: Finish> Vectorised for Product<'_, L, B, R, F> {
    #[inline(always)]
    fn run<V: Vector>(mut self) {
        let [m, n, k] = self.size;
        assert!(self.a.holds(m, k) && self.b.has([k, n]) && self.finish.covers(m, n));
        assert!(Matrix::of_rows(self.c, self.c_rows).holds(m, n));
        assert!(!matches!(self.start, Start::Bias(bias) if bias.len() < n));
        let passes = k.div_ceil(DEPTH).max(1);
        for pass in 0..passes {
            let (steps, mut col) = (pass * k / passes..(pass + 1) * k / passes, 0);
            while col < n {
                let left = n - col;
                // SAFETY: the operands were checked above, and each strip is no wider than `left`.
                col += unsafe {
                    if left >= 4 * V::LANES && (V::WIDE || B::IS_WHOLE && m <= 2) {
                        self.strip::<V, 4>(col, V::LANES, &steps)
                    } else if left >= 2 * V::LANES {
                        self.strip::<V, 2>(col, V::LANES, &steps)
                    } else {
                        self.strip::<V, 1>(col, left.min(V::LANES), &steps)
                    }
                };
            }
        }
    }
}

impl<L: Axis, B: Right, R: Axis, F: Finish> Product<'_, L, B, R, F> {
    /// Computes `WIDTH` vectors of `lanes` columns from `col` on, and returns how many columns that is.
    ///
    /// # Safety
    /// The operands must hold `size`, and those columns and `steps` must exist.
    #[inline(always)]
    unsafe fn strip<V: Vector, const WIDTH: usize>(&mut self, col: usize, lanes: usize, steps: &Range<usize>) -> usize {
        let ([m, n, k], width) = (self.size, WIDTH * lanes);
        // The next strip is asked for a part at a time, since the hardware cannot guess its rows.
        let is_far = n * k > FAR && col + 2 * width <= n && m > HEIGHT;
        let (mut ahead, part) = if is_far { (steps.clone(), steps.len().div_ceil(m / HEIGHT)) } else { (0..0, 0) };
        let mut row = 0;
        while row < m {
            for step in ahead.by_ref().take(part) {
                let (next, rows) = self.b.strip::<V>(col + width, [k, n]);
                // SAFETY: it is one of `steps`.
                prefetch(next.wrapping_add(unsafe { rows.at(step) }), WIDTH * V::LANES);
            }
            // SAFETY: each tile is no taller than the rows that are left.
            row += unsafe {
                match m - row {
                    1 => self.tile::<V, 1, WIDTH>(row, col, lanes, steps),
                    left if left == 2 || WIDTH == 4 && !V::WIDE => self.tile::<V, 2, WIDTH>(row, col, lanes, steps),
                    3 | 5 => self.tile::<V, 3, WIDTH>(row, col, lanes, steps),
                    4 | 7 | 8 => self.tile::<V, 4, WIDTH>(row, col, lanes, steps),
                    _ => self.tile::<V, HEIGHT, WIDTH>(row, col, lanes, steps),
                }
            };
        }
        width
    }

    /// # Safety
    /// As for `strip`, and `ROWS` rows must exist from `row` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps `factors` in registers")]
    unsafe fn tile<V: Vector, const ROWS: usize, const WIDTH: usize>(
        &mut self,
        row: usize,
        col: usize,
        lanes: usize,
        steps: &Range<usize>,
    ) -> usize {
        let ([_, n, k], mut sums) = (self.size, [[V::splat(0.0); WIDTH]; ROWS]);
        // Written out, since the compiler leaves a long body such as tanh's in a loop, which takes `sums` out of registers.
        macro_rules! each {
            (|$i:ident, $j:ident| $body:expr) => { each!(@rows $i, $j, $body, 0 1 2 3 4 5) };
            (@rows $i:ident, $j:ident, $body:expr, $($row:literal)*) => {{ $(each!(@columns $i, $j, $body, $row, 0 1 2 3);)* }};
            (@columns $i:ident, $j:ident, $body:expr, $row:literal, $($column:literal)*) => {{$(
                if $row < ROWS && $column < WIDTH {
                    let ($i, $j) = ($row % ROWS, $column % WIDTH);
                    $body;
                }
            )*}};
        }
        const { assert!(ROWS <= 6 && WIDTH <= 4) };
        // SAFETY: every access is to a row, column and step that the caller vouches for.
        unsafe {
            let (c, c_rows) = (self.c.as_mut_ptr().add(col), self.c_rows);
            let place = |i: usize, j: usize| c.add(c_rows.at(row + i) + j * V::LANES);
            match if steps.start == 0 { self.start } else { Start::Output } {
                _ if F::ADDS => (0..ROWS).for_each(|i| prefetch(place(i, 0), WIDTH * V::LANES)),
                // So that the stores find their lines, which in a gradient may be far away.
                Start::Zero if k >= LONG => (0..ROWS).for_each(|i| prefetch(place(i, 0), WIDTH * V::LANES)),
                Start::Zero => {}
                Start::Bias(bias) => each!(|i, j| sums[i][j] = V::load(bias.as_ptr().add(col + j * V::LANES), lanes)),
                Start::Output => each!(|i, j| sums[i][j] = V::load(place(i, j), lanes)),
            }
            let (a, (b, b_rows)) = (self.a, self.b.strip::<V>(col, [k, n]));
            let a_rows: [_; ROWS] = std::array::from_fn(|i| a.data.as_ptr().wrapping_add(a.rows.at(row + i)));
            for step in steps.clone() {
                let (across, b) = (a.cols.at(step), b.add(b_rows.at(step)));
                let mut factors = [V::splat(0.0); WIDTH];
                for j in 0..WIDTH {
                    factors[j] = V::load(b.add(j * V::LANES), lanes);
                }
                each!(|i, j| sums[i][j] = V::splat(*a_rows[i].add(across)).dot(factors[j], sums[i][j]));
            }
            if F::ADDS {
                each!(|i, j| sums[i][j].plus(V::load(place(i, j), lanes)).store(place(i, j), lanes));
            } else if steps.end < k {
                each!(|i, j| sums[i][j].store(place(i, j), lanes));
            } else {
                let finish = self.finish;
                each!(|i, j| finish.apply(sums[i][j], row + i, col + j * V::LANES, lanes).store(place(i, j), lanes));
            }
        }
        ROWS
    }
}
