//! Where matrices, layers and windows lie. Plain numbers, the same on every device.

use std::ops::Range;

use crate::{Floats, Kernels};

/// A row-major matrix inside a buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    /// From the start of one row to the start of the next.
    pub stride: usize,
}

impl Region {
    /// A matrix with no gaps, at the start of its buffer.
    pub fn new(rows: usize, cols: usize) -> Self {
        Self { offset: 0, rows, cols, stride: cols }
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.rows);
        Self { offset: self.offset + range.start * self.stride, rows: range.len(), ..self }
    }

    pub fn cols(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.cols);
        Self { offset: self.offset + range.start, cols: range.len(), ..self }
    }

    pub fn of<K: Kernels>(self, buffer: &Floats<K>) -> View<'_, K> {
        View { buffer, at: self }
    }

    pub fn of_mut<K: Kernels>(self, buffer: &mut Floats<K>) -> ViewMut<'_, K> {
        ViewMut { buffer, at: self }
    }

    /// The part of the buffer from its first element to its last.
    pub(crate) fn span(self) -> Range<usize> {
        assert!(self.cols <= self.stride);
        if self.rows * self.cols == 0 {
            0..0
        } else {
            self.offset..self.offset + (self.rows - 1) * self.stride + self.cols
        }
    }

    pub(crate) fn size(self) -> (usize, usize) {
        (self.rows, self.cols)
    }
}

pub struct View<'a, K: Kernels> {
    pub(crate) buffer: &'a Floats<K>,
    pub(crate) at: Region,
}

impl<K: Kernels> Clone for View<'_, K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K: Kernels> Copy for View<'_, K> {}

pub struct ViewMut<'a, K: Kernels> {
    pub(crate) buffer: &'a mut Floats<K>,
    pub(crate) at: Region,
}

/// A layer's place in the flat vector: `W[output][input]` at `offset`, then the bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    pub offset: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl Affine {
    pub fn weight(self) -> Range<usize> {
        self.offset..self.offset + self.inputs * self.outputs
    }

    pub fn bias(self) -> Range<usize> {
        self.weight().end..self.weight().end + self.outputs
    }
}

/// A square window that slides over an image, with no padding. A patch is `[y][x][channel]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub size: usize,
    pub stride: usize,
}

impl Window {
    pub fn out_height(self) -> usize {
        (self.height - self.size) / self.stride + 1
    }

    pub fn out_width(self) -> usize {
        (self.width - self.size) / self.stride + 1
    }

    pub fn positions(self) -> usize {
        self.out_height() * self.out_width()
    }

    pub fn patch_len(self) -> usize {
        self.size * self.size * self.channels
    }

    pub fn image_len(self) -> usize {
        self.height * self.width * self.channels
    }
}

/// Filters are `[filter][y][x][channel]`, and the activation is ReLU.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub window: Window,
    pub layer: Affine,
}

impl Convolution {
    /// Numbers in its result for one image.
    pub fn map_len(self) -> usize {
        self.window.positions() * self.layer.outputs
    }

    /// For one image: room for its patches, or for itself as floats.
    pub fn spare_floats(self) -> usize {
        (self.window.positions() * self.window.patch_len()).max(self.window.image_len())
    }
}

/// A recurrent cell, with PyTorch's equations and order of gates. Its output is the start of its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// Gates: input, forget, candidate, output. State: hidden, then cell.
    Lstm,
    /// Gates: reset, update, candidate. State: hidden.
    Gru,
}

impl Cell {
    pub fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// Vectors in its state.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }
}

impl<K: Kernels> crate::CellStep<'_, K> {
    /// The rows and hidden size, once all shapes are known to agree with `other_state`.
    pub(crate) fn checked_size(&self, other_state: Region) -> (usize, usize) {
        let (rows, size) = (self.state.at.rows, self.state.at.cols / self.cell.states());
        let gates = (rows, size * self.cell.gates());
        assert_eq!([self.from_input.at.size(), self.from_state.at.size()], [gates; 2]);
        assert_eq!(other_state.size(), self.state.at.size());
        (rows, size)
    }
}
