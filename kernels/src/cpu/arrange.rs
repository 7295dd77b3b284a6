//! Rearranging a product's factors: transposing them, and rounding them to pairs of bf16s along the axis that is summed.
#![allow(unsafe_code, reason = "the inner loops read with no bounds checks")]

use std::cell::RefCell;

use super::operands::{Matrix, Right};
use super::simd::{Vector, Vectorised, transpose};
use super::{Aligned, Cpu};

/// What to make of a matrix of this size. The result has no gaps.
pub(super) struct Arrange<'a, const HOW: u8> {
    pub size: [usize; 2],
    pub from: Matrix<'a>,
    pub to: &'a mut [f32],
}

pub(super) const TRANSPOSE: u8 = 0;
/// Each two columns become one. Their number must be even. This and the next run on pairs.
pub(super) const PAIR_COLUMNS: u8 = 1;
/// Each two rows become one. An odd last row is paired with zeros.
pub(super) const PAIR_ROWS: u8 = 2;

impl Vectorised for Arrange<'_, TRANSPOSE> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { size: [rows, cols], from, to } = self;
        assert!(from.has([rows, cols]) && to.len() >= rows * cols);
        for col in (0..cols).step_by(V::LANES) {
            for row in (0..rows).step_by(V::LANES) {
                let (height, width) = (V::LANES.min(rows - row), V::LANES.min(cols - col));
                let mut square = [V::splat(0.0); 16];
                for (i, line) in square[..V::LANES].iter_mut().enumerate() {
                    // SAFETY: the row and these columns of it exist.
                    *line =
                        unsafe { V::load(from.data.as_ptr().add((row + i.min(height - 1)) * from.rows + col), width) };
                }
                for (i, line) in transpose(square)[..V::LANES].iter().enumerate() {
                    if i < width {
                        // SAFETY: `to` has a row for each column, as long as the rows are many.
                        unsafe { line.store(to.as_mut_ptr().add((col + i) * rows + row), height) }
                    }
                }
            }
        }
    }
}

impl Vectorised for Arrange<'_, PAIR_COLUMNS> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { size: [rows, cols], from, to } = self;
        assert!(from.has([rows, cols]) && cols.is_multiple_of(2) && to.len() >= rows * cols / 2);
        let (whole, rest) = (cols - cols % (2 * V::LANES), cols % (2 * V::LANES));
        for row in 0..rows {
            // SAFETY: no load passes the row's end, and no store that of its half.
            unsafe {
                let (from, to) = (from.data.as_ptr().add(row * from.rows), to.as_mut_ptr().add(row * cols / 2));
                for col in (0..whole).step_by(2 * V::LANES) {
                    let (first, next) = (V::load(from.add(col), V::LANES), V::load(from.add(col + V::LANES), V::LANES));
                    first.zip(next)[0].store(to.add(col / 2), V::LANES);
                }
                if rest > 0 {
                    let lanes = rest.min(V::LANES);
                    let (first, next) =
                        (V::load(from.add(whole), lanes), V::load(from.add(whole + lanes), rest - lanes));
                    first.zip(next)[0].store(to.add(whole / 2), rest / 2);
                }
            }
        }
    }
}

impl Vectorised for Arrange<'_, PAIR_ROWS> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { size: [rows, cols], from, to } = self;
        assert!(from.has([rows, cols]) && to.len() >= rows.div_ceil(2) * cols);
        let whole = cols - cols % V::LANES;
        for row in (0..rows).step_by(2) {
            macro_rules! pair {
                ($col:expr, $lanes:expr) => {
                    // SAFETY: these columns exist, in each row that is read or written.
                    unsafe {
                        let upper = from.data.as_ptr().add(row * from.rows + $col);
                        let lower = if row + 1 < rows { V::load(upper.add(from.rows), $lanes) } else { V::splat(0.0) };
                        V::load(upper, $lanes).zip(lower)[1].store(to.as_mut_ptr().add(row / 2 * cols + $col), $lanes)
                    }
                };
            }
            for col in (0..whole).step_by(V::LANES) {
                pair!(col, V::LANES);
            }
            if whole < cols {
                pair!(whole, cols - whole);
            }
        }
    }
}

thread_local! {
    /// The buffers of this thread's earlier [`Pairs`], which its caches still have.
    static FREE: RefCell<Vec<Aligned>> = const { RefCell::new(Vec::new()) };
}

/// A matrix in which each word is two bf16s.
pub(super) struct Pairs {
    buffer: Option<Aligned>,
    cols: usize,
}

impl Pairs {
    fn new(rows: usize, cols: usize) -> Self {
        let free = FREE.with_borrow_mut(Vec::pop).filter(|buffer| buffer.len() >= rows * cols);
        let fresh = || Aligned::zeroed(rows * cols).expect("it is half the size of the matrix that it is made from");
        Self { buffer: Some(free.unwrap_or_else(fresh)), cols }
    }

    fn words(&mut self) -> &mut [f32] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }

    pub fn matrix(&self) -> Matrix<'_> {
        Matrix::of_rows(self.buffer.as_deref().unwrap_or_default(), self.cols)
    }
}

impl Drop for Pairs {
    fn drop(&mut self) {
        FREE.with_borrow_mut(|free| free.extend(self.buffer.take()));
    }
}

impl Cpu {
    pub(super) fn pair_columns(&self, from: Matrix, size: [usize; 2]) -> Pairs {
        let mut pairs = Pairs::new(size[0], size[1] / 2);
        self.isa.run_on_pairs(Arrange::<PAIR_COLUMNS> { size, from, to: pairs.words() });
        pairs
    }

    pub(super) fn pair_rows(&self, from: Matrix, size: [usize; 2]) -> Pairs {
        let mut pairs = Pairs::new(size[0].div_ceil(2), size[1]);
        self.isa.run_on_pairs(Arrange::<PAIR_ROWS> { size, from, to: pairs.words() });
        pairs
    }
}
