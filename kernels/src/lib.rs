//! The few operations that every network is made of, for CPUs and for CUDA, and GPU discovery.
//!
//! This crate knows nothing of reinforcement learning. It is the only one that calls CUDA.
#![allow(unsafe_code)]

pub mod cpu;
pub mod cuda;
mod shapes;

use anyhow::Result;

pub use self::shapes::{Affine, Cell, Convolution, Region, View, ViewMut, Window};

/// What a buffer can hold.
pub trait Element: bytemuck::Pod + Send + Sync {}

impl<T: bytemuck::Pod + Send + Sync> Element for T {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    Tanh,
    Relu,
}

/// A buffer of `f32`s on `K`'s device.
pub type Floats<K> = <K as Kernels>::Buffer<f32>;

/// The flat parameter vector, and the copy of it that [`Kernels::pack`] arranges for speed.
pub struct Weights<K: Kernels> {
    pub flat: Floats<K>,
    pub packed: Floats<K>,
}

/// Images in `[height][width][channel]` order.
pub enum Images<'a, K: Kernels> {
    /// One image in each row.
    Maps(View<'a, K>),
    /// Image `i` is at `offset` in row `rows[first + i]` of `frames`, and is multiplied by `scale`.
    Frames {
        frames: &'a K::Buffer<u8>,
        stride: usize,
        offset: usize,
        rows: &'a K::Buffer<u32>,
        first: usize,
        scale: f32,
    },
}

/// One step of a recurrent cell, for a block of rows.
pub struct CellStep<'a, K: Kernels> {
    pub cell: Cell,
    /// The input's share of each gate. The forward pass leaves the activated gates here, and the
    /// backward pass the gradient of that share.
    pub from_input: ViewMut<'a, K>,
    /// The state's share of each gate. The backward pass leaves its gradient here.
    pub from_state: ViewMut<'a, K>,
    /// The state before the step.
    pub state: View<'a, K>,
}

/// The scalars of one Adam step (Kingma and Ba, 2015).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdamStep {
    /// The gradient is multiplied by this first, to clip it.
    pub gradient_scale: f32,
    pub beta1: f32,
    pub beta2: f32,
    /// The learning rate over the first moment's bias correction.
    pub rate: f32,
    /// One over the root of the second moment's bias correction.
    pub root_correction: f32,
    pub epsilon: f32,
}

/// An error that leaves the device usable, so that the work can be tried again with fewer rows.
#[derive(Debug)]
pub struct OutOfMemory(pub String);

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OutOfMemory {}

/// How a device likes its work cut up.
#[derive(Clone, Copy, Debug)]
pub struct Appetite {
    /// Blocks of rows that it works on at once.
    pub threads: usize,
    /// The most spare floats for one call of a convolution, unless a single image needs more.
    pub spare_floats: usize,
    /// Bytes that all buffers together may take, on a device that wants its blocks as large as will fit.
    /// `None` on one that wants blocks which stay in its caches.
    pub room: Option<usize>,
}

/// A device's operations. The same arguments give the same bits, whatever the number of threads.
///
/// An operation may run after it returns. So a device's errors surface in those that read results.
/// Views that do not fit their buffers or each other are bugs, and panic.
pub trait Kernels: Send + Sync + Sized + 'static {
    type Buffer<T: Element>: Send + Sync;

    /// Whether [`Weights::packed`] is used.
    const PACKS: bool;
    /// Whether a row's result has the same bits, whichever rows come with it.
    const KEEPS_ROWS_APART: bool;

    fn appetite(&self) -> Appetite;

    /// Calls `work` once for each task, with the task's position and a worker of the calling thread's own.
    fn for_each<W: Send, T: Send>(
        &self,
        workers: &mut [W],
        tasks: &mut [T],
        work: impl Fn(&mut W, usize, &mut T) + Sync,
    );

    /// A buffer of zeros.
    fn alloc<T: Element>(&self, len: usize) -> Result<Self::Buffer<T>>;

    /// Copies `from` to the start of `to`.
    fn upload<T: Element>(&self, from: &[T], to: &mut Self::Buffer<T>);

    /// Fills `to` from `from`, starting at `offset` there.
    fn download(&self, from: &Floats<Self>, offset: usize, to: &mut [f32]) -> Result<()>;

    fn zero(&self, buffer: &mut Floats<Self>);

    /// `to = from`, each row multiplied by its entry in the column `scale`.
    fn copy(&self, from: View<Self>, scale: Option<View<Self>>, to: ViewMut<Self>);

    /// Row `i` of `to` becomes row `rows[i]` of `from`.
    fn gather(&self, from: View<Self>, rows: &Self::Buffer<u32>, to: ViewMut<Self>);

    /// Brings the packed copy of a layer up to date.
    fn pack(&self, layer: Affine, weights: &mut Weights<Self>);

    /// `y = activation(x Wᵀ + b)`.
    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>);

    /// `dx = (dy W + dx if accumulate) × activation′`, where `through` has the activated values.
    /// `dx` may leave out the last inputs.
    fn input_gradient(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        dy: View<Self>,
        accumulate: bool,
        through: Option<(Activation, View<Self>)>,
        dx: ViewMut<Self>,
    );

    /// Adds `dyᵀ x` and the column sums of `dy` to the layer's part of `gradient`.
    fn weight_gradient(&self, layer: Affine, x: View<Self>, dy: View<Self>, gradient: &mut Floats<Self>);

    /// `y = ReLU(filters ∗ images + b)`, with a row for each position on each image. Here and in its
    /// gradients, `spare` must have [`Convolution::spare_floats`] for each image, and is overwritten.
    fn convolve(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: &mut Floats<Self>,
        y: ViewMut<Self>,
    );

    /// Adds to the layer's part of `gradient`.
    fn convolution_weight_gradient(
        &self,
        convolution: Convolution,
        images: Images<Self>,
        spare: &mut Floats<Self>,
        dy: View<Self>,
        gradient: &mut Floats<Self>,
    );

    /// `dx` gets the gradient of each input image, and zero where `maps` is not positive.
    fn convolution_input_gradient(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        spare: &mut Floats<Self>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    );

    fn cell(&self, step: CellStep<Self>, next_state: ViewMut<Self>);

    /// `carried` comes in as the gradient of the next step's state, which counts as far as the
    /// column `keep` says. It leaves as that of this step's, less what flows through `from_state`.
    fn cell_gradient(
        &self,
        step: CellStep<Self>,
        output_gradient: View<Self>,
        keep: View<Self>,
        carried: ViewMut<Self>,
    );

    /// Adds each of `parts` to `total`, in order.
    fn add(&self, parts: &[&Floats<Self>], total: &mut Floats<Self>);

    fn sum_of_squares(&self, buffer: &Floats<Self>) -> Result<f64>;

    fn adam(
        &self,
        step: AdamStep,
        gradient: &Floats<Self>,
        moments: &mut [Floats<Self>; 2],
        parameters: &mut Floats<Self>,
    );
}
