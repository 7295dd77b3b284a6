//! The shapes of layers, and where their parameters lie. Plain numbers, the same on every device.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Identity,
    Tanh,
    Relu,
}

/// A layer's place in the flat vector: `W[output][input]` at `offset`, then the bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// Whether its products round their factors to bf16. Only an engine sets this, where [`crate::Kernels::rounds`] agrees.
    pub rounds: bool,
}

impl Affine {
    pub fn new(offset: usize, inputs: usize, outputs: usize) -> Self {
        Self { offset, inputs, outputs, rounds: false }
    }

    pub fn weight(self) -> Range<usize> {
        self.offset..self.offset + self.inputs * self.outputs
    }

    pub fn bias(self) -> Range<usize> {
        self.weight().end..self.weight().end + self.outputs
    }

    pub fn whole(self) -> Range<usize> {
        self.offset..self.bias().end
    }
}

/// A square window that slides over an image, with no padding. A patch is `[y][x][channel]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    pub fn spare_words(self) -> usize {
        (self.window.positions() * self.window.patch_len()).max(self.window.image_len())
    }
}

/// A recurrent cell, with PyTorch's equations and order of gates. Its output is the start of its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// A cell that runs through time. `layer` gives the state's share of each gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    pub cell: Cell,
    pub layer: Affine,
}

impl Recurrence {
    /// Numbers in its output.
    pub fn size(self) -> usize {
        self.layer.inputs
    }

    pub fn state_width(self) -> usize {
        self.cell.states() * self.size()
    }

    pub fn gate_width(self) -> usize {
        self.layer.outputs
    }
}

/// An image of bytes, as a stack of frames that other stacks may share. Its channels are each frame's in turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Picture {
    pub height: usize,
    pub width: usize,
    /// Frames in the stack.
    pub planes: usize,
    /// A frame is `[height][width][depth]`.
    pub depth: usize,
    /// What each byte is multiplied by.
    pub scale: f32,
}

impl Picture {
    pub fn channels(self) -> usize {
        self.planes * self.depth
    }

    pub fn frame_len(self) -> usize {
        self.height * self.width * self.depth
    }

    pub fn image_len(self) -> usize {
        self.planes * self.frame_len()
    }
}

impl Eq for Picture {}

impl std::hash::Hash for Picture {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        [self.height, self.width, self.planes, self.depth].hash(state);
    }
}
