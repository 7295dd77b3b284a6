//! Where a product finds its factors, and what it does with its sums.
#![allow(unsafe_code, reason = "the inner loops read with no bounds checks")]

use super::simd::Vector;

/// How far into memory each row of a matrix is, or each column.
pub(super) trait Axis: Copy {
    /// # Safety
    /// `index` must be less than a length that [`Axis::furthest`] accepts.
    unsafe fn at(self, index: usize) -> usize;
    /// The largest offset among the first `len`, which is not 0.
    fn furthest(self, len: usize) -> usize;
}

/// Even steps of this size.
impl Axis for usize {
    #[inline(always)]
    unsafe fn at(self, index: usize) -> usize {
        index * self
    }

    #[inline(always)]
    fn furthest(self, len: usize) -> usize {
        (len - 1) * self
    }
}

/// Any offsets, which is how a convolution reads its patches in place.
impl Axis for &[u32] {
    #[inline(always)]
    unsafe fn at(self, index: usize) -> usize {
        // SAFETY: `furthest` would have panicked on a shorter list.
        unsafe { *self.get_unchecked(index) as usize }
    }

    #[inline(always)]
    fn furthest(self, len: usize) -> usize {
        self[..len].iter().fold(0, |furthest, &offset| offset.max(furthest)) as usize
    }
}

/// A matrix whose element `(i, j)` is `data[rows.at(i) + cols.at(j)]`.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a, R = usize, C = usize> {
    pub data: &'a [f32],
    pub rows: R,
    pub cols: C,
}

impl<R: Axis, C: Axis> Matrix<'_, R, C> {
    #[inline(always)]
    pub fn holds(self, rows: usize, cols: usize) -> bool {
        rows * cols == 0 || self.rows.furthest(rows) + self.cols.furthest(cols) < self.data.len()
    }
}

impl<'a, R> Matrix<'a, R> {
    pub fn of_rows(data: &'a [f32], rows: R) -> Self {
        Self { data, rows, cols: 1 }
    }

    pub fn transposed(self) -> Matrix<'a, usize, R> {
        Matrix { data: self.data, rows: self.cols, cols: self.rows }
    }
}

/// The right factor, whose rows are read as vectors.
pub(super) trait Right: Copy {
    type Rows: Axis;
    /// Whether a strip may be wider than [`Vector::PANEL`].
    const IS_WHOLE: bool;

    fn has(self, size: [usize; 2]) -> bool;
    /// Where the strip from `col` on begins, and its rows from there.
    fn strip<V: Vector>(self, col: usize, size: [usize; 2]) -> (*const f32, Self::Rows);
}

impl<R: Axis> Right for Matrix<'_, R> {
    type Rows = R;
    const IS_WHOLE: bool = true;

    #[inline(always)]
    fn has(self, [rows, cols]: [usize; 2]) -> bool {
        self.cols == 1 && self.holds(rows, cols)
    }

    #[inline(always)]
    fn strip<V: Vector>(self, col: usize, _: [usize; 2]) -> (*const f32, R) {
        (self.data.as_ptr().wrapping_add(col), self.rows)
    }
}

/// A matrix cut into panels of [`Vector::PANEL`] columns, or fewer in the last, one after another.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a>(pub &'a [f32]);

impl Right for Packed<'_> {
    type Rows = usize;
    const IS_WHOLE: bool = false;

    #[inline(always)]
    fn has(self, [rows, cols]: [usize; 2]) -> bool {
        rows * cols == self.0.len()
    }

    #[inline(always)]
    fn strip<V: Vector>(self, col: usize, [rows, cols]: [usize; 2]) -> (*const f32, usize) {
        let first = col - col % V::PANEL;
        (self.0.as_ptr().wrapping_add(first * rows + col - first), V::PANEL.min(cols - first))
    }
}

/// What is done to each sum on its way to the output.
pub(super) trait Finish: Copy {
    /// Whether the sum is added to what is there, rather than put in its place.
    const ADDS: bool = false;

    fn covers(self, _rows: usize, _cols: usize) -> bool {
        true
    }

    /// # Safety
    /// `lanes` columns of `row` from `col` on must be within a size that it covers.
    #[inline(always)]
    unsafe fn apply<V: Vector>(self, sum: V, _row: usize, _col: usize, _lanes: usize) -> V {
        sum
    }
}

#[derive(Clone, Copy)]
pub(super) struct Put;

impl Finish for Put {}

#[derive(Clone, Copy)]
pub(super) struct Add;

impl Finish for Add {
    const ADDS: bool = true;
}

/// tanh, or else ReLU.
#[derive(Clone, Copy)]
pub(super) struct Activate<const TANH: bool>;

impl<const TANH: bool> Finish for Activate<TANH> {
    #[inline(always)]
    unsafe fn apply<V: Vector>(self, sum: V, _: usize, _: usize, _: usize) -> V {
        if TANH { sum.tanh() } else { sum.at_least(V::splat(0.0)) }
    }
}

/// Multiplies by the derivative of tanh, or else of ReLU, given its outputs.
#[derive(Clone, Copy)]
pub(super) struct Derive<'a, const TANH: bool>(pub Matrix<'a>);

impl<const TANH: bool> Finish for Derive<'_, TANH> {
    fn covers(self, rows: usize, cols: usize) -> bool {
        self.0.has([rows, cols])
    }

    #[inline(always)]
    unsafe fn apply<V: Vector>(self, sum: V, row: usize, col: usize, lanes: usize) -> V {
        // SAFETY: `covers` checked that the outputs have this place.
        let y = unsafe { V::load(self.0.data.as_ptr().add(row * self.0.rows + col), lanes) };
        if TANH { sum.times(y.negated().times_plus(y, V::splat(1.0))) } else { sum.where_positive(y) }
    }
}
