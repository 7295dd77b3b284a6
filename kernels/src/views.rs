//! Borrowed parts of a device's memory. They are to it what slices are to the host's, and follow the same rules.

use std::marker::PhantomData;
use std::ops::Range;

/// Memory on the device `K`. It starts on a multiple of 64 bytes.
pub trait Buffer<K>: Send + Sync {
    fn words(&self) -> Words<'_, K>;
    fn words_mut(&mut self) -> WordsMut<'_, K>;
}

#[derive(Clone, Copy)]
pub struct Shared;
pub struct Unique;

pub struct Words<'a, K, Access = Shared> {
    address: usize,
    len: usize,
    borrow: PhantomData<(&'a K, Access)>,
}

pub type WordsMut<'a, K> = Words<'a, K, Unique>;

/// A row-major matrix.
pub struct View<'a, K, Access = Shared> {
    /// From its first element to its last.
    pub(crate) span: Words<'a, K, Access>,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// From the start of one row to the start of the next.
    pub(crate) stride: usize,
}

pub type ViewMut<'a, K> = View<'a, K, Unique>;

impl<K> Clone for Words<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Words<'_, K> {}

impl<K> Clone for View<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for View<'_, K> {}

impl<'a, K, Access> Words<'a, K, Access> {
    /// Only for a buffer that lends all of itself. The devices' `unsafe` blocks rest on that.
    pub(crate) fn lent(address: usize, len: usize) -> Self {
        Self { address, len, borrow: PhantomData }
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        assert!(middle <= self.len, "word {middle} is outside a buffer of {}", self.len);
        (Self::lent(self.address, middle), Self::lent(self.address + 4 * middle, self.len - middle))
    }

    #[inline]
    pub fn part(self, range: Range<usize>) -> Self {
        self.split_at(range.end).0.split_at(range.start).1
    }

    #[inline]
    pub fn skip(self, words: usize) -> Self {
        self.split_at(words).1
    }

    /// A matrix with no gaps, from the first word on.
    #[inline]
    pub fn matrix(self, rows: usize, cols: usize) -> View<'a, K, Access> {
        self.strided(rows, cols, cols)
    }

    #[inline]
    pub fn strided(self, rows: usize, cols: usize, stride: usize) -> View<'a, K, Access> {
        assert!(cols <= stride);
        let len = if rows * cols == 0 { 0 } else { (rows - 1) * stride + cols };
        View { span: self.part(0..len), rows, cols, stride }
    }

    /// As many whole rows of this width as there are.
    #[inline]
    pub fn table(self, cols: usize) -> View<'a, K, Access> {
        let rows = self.len.checked_div(cols).unwrap_or(0);
        self.matrix(rows, cols)
    }

    #[inline]
    pub fn shared(&self) -> Words<'_, K> {
        Words::lent(self.address, self.len)
    }
}

impl<'a, K> WordsMut<'a, K> {
    #[inline]
    pub fn reborrow(&mut self) -> WordsMut<'_, K> {
        Words::lent(self.address, self.len)
    }

    /// Cuts off the first `len` words, and gives them.
    #[inline]
    pub fn take(&mut self, len: usize) -> Self {
        let first;
        (first, *self) = Self::lent(self.address, self.len).split_at(len);
        first
    }
}

impl<K, Access> View<'_, K, Access> {
    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        let start = (range.start * self.stride).min(self.span.len);
        self.span.skip(start).strided(range.len(), self.cols, self.stride)
    }

    #[inline]
    pub fn cols(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.cols);
        let start = range.start.min(self.span.len);
        self.span.skip(start).strided(self.rows, range.len(), self.stride)
    }

    /// That step of each sequence.
    #[inline]
    pub(crate) fn step(self, step: usize, length: usize) -> Self {
        assert!(step < length && self.rows.is_multiple_of(length));
        self.span.skip(step * self.stride).strided(self.rows / length, self.cols, length * self.stride)
    }

    /// The same numbers in rows of another width. It must have no gaps.
    #[inline]
    pub fn reshaped(self, cols: usize) -> Self {
        assert!(self.cols == self.stride && self.span.len.is_multiple_of(cols));
        self.span.table(cols)
    }

    #[inline]
    pub fn shared(&self) -> View<'_, K> {
        View { span: self.span.shared(), rows: self.rows, cols: self.cols, stride: self.stride }
    }

    pub(crate) fn size(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }
}

impl<K> ViewMut<'_, K> {
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_, K> {
        View { span: self.span.reborrow(), rows: self.rows, cols: self.cols, stride: self.stride }
    }
}
