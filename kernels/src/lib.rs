//! The few operations that every graph is made of, for CPUs and for CUDA, and GPU discovery.
//!
//! This crate knows nothing of reinforcement learning. It is the only one that calls CUDA.

pub mod cpu;
pub mod cuda;
mod layers;
pub mod optimisers;
pub mod rows;
mod shuffle;
mod transfer;
mod views;

use anyhow::Result;

pub use self::layers::{Activation, Affine, Cell, Convolution, Picture, Recurrence, Window};
pub use self::optimisers::{AdamStep, MuonMatrix};
use self::rows::{RowCall, RowProgram};
pub use self::shuffle::Cursor;
pub use self::transfer::{Courier, Delivery, Later, Parcel};
pub use self::views::{Buffer, View, ViewMut, Words, WordsMut};

/// A flat parameter vector, and the copy of it that [`Kernels::pack`] arranges for speed.
pub struct Weights<K: Kernels> {
    pub flat: K::Buffer,
    pub packed: K::Buffer,
}

/// What a convolution reads.
pub enum Images<'a, K> {
    /// One image in each row, as `[height][width][channel]`.
    Maps(View<'a, K>),
    /// Image `i` is made of the frames that row `rows[i]` of `stacks` lists.
    Frames { picture: Picture, frames: Words<'a, K>, stacks: Words<'a, K>, rows: View<'a, K> },
}

/// `x` becomes `(x − mean) × scale`, clipped to ± `clip`.
pub struct Normaliser<'a, K> {
    pub means: View<'a, K>,
    pub scales: View<'a, K>,
    /// For each row of the source, the row of `means` and `scales` that it takes. With `None`, the first.
    pub choice: Option<Words<'a, K>>,
    pub clip: f32,
}

/// What a recurrent pass keeps of each step: a [`View`] or a [`ViewMut`] of each.
pub struct Unrolled<V> {
    pub after: V,
    pub before: V,
    /// Activated.
    pub gates: V,
    /// The state's share of each gate.
    pub from_state: V,
}

/// What a recurrent pass gives on its way back.
pub struct UnrolledGradients<'a, K> {
    pub from_input: ViewMut<'a, K>,
    pub from_state: ViewMut<'a, K>,
    /// Room for the gradient of one state for each sequence.
    pub carried: ViewMut<'a, K>,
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

/// How much work a device takes at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Blocks of rows that it works on at once.
    pub threads: usize,
    /// The most spare words for one call of a convolution, unless a single image needs more.
    pub spare_words: usize,
    /// Bytes that all buffers together may take on a GPU, which wants its blocks as large as will fit.
    /// `None` on a CPU, which wants blocks that stay in its caches.
    pub memory: Option<usize>,
}

/// A device's operations. The same arguments give the same bits, whatever the number of threads.
///
/// Memory is made of 32-bit words. They are `f32`s, but for the numbers of rows, which are `u32`s.
/// Rows in sequences lie one sequence after another.
///
/// An operation may run after it returns, so a device's errors surface in a later call.
/// Views that do not fit their buffers or each other are bugs, and panic.
pub trait Kernels: Send + Sync + Sized + 'static {
    type Buffer: Buffer<Self>;
    type Program: Send + Sync;
    type Recording;

    /// Each layer's weights start at a multiple of this many words.
    const ALIGNMENT: usize;
    /// Whether [`Weights::packed`] is used.
    const PACKS: bool;
    /// Whether [`Kernels::weight_gradient`] can replace what is there. If not, a gradient is cleared first.
    const REPLACES_GRADIENTS: bool;
    /// Whether a row's result has the same bits, whichever rows come with it.
    const KEEPS_ROWS_APART: bool;

    fn capacity(&self) -> Capacity;

    /// Whether it would take this layer's products in bf16. A convolution comes with its window.
    fn rounds(&self, layer: Affine, window: Option<Window>) -> bool;

    /// Calls `work` once for each task, with a worker of the calling thread's own.
    fn for_each<W: Send, T: Send>(&self, workers: &mut [W], tasks: &mut [T], work: impl Fn(&mut W, &mut T) + Sync);

    /// A buffer of zeros.
    fn alloc(&self, words: usize) -> Result<Self::Buffer>;

    /// Copies `from` to the start of `to`.
    fn upload(&self, from: &[u8], to: WordsMut<Self>);

    /// Waits for all work so far, and fills `to` from the start of `from`.
    fn download(&self, from: Words<Self>, to: &mut [f32]) -> Result<()>;

    /// What `from` holds once the work so far is done. Later work need not wait for the copy.
    fn fetch(&self, from: Words<Self>) -> Result<Later<Vec<f32>>>;

    fn courier(&self) -> Courier;

    fn unpack(&self, deliveries: &[Delivery], buffers: &mut [Self::Buffer]) -> Result<()>;

    /// Makes these programs, and these convolutions of maps or of frames, ready to run.
    fn compile(
        &mut self,
        programs: &[&RowProgram],
        convolutions: &[(Convolution, Option<Picture>)],
    ) -> Result<Vec<Self::Program>>;

    fn can_record(&self) -> bool;

    /// Gives the operations that `work` asks for, with none of them run. It may call that twice.
    /// After an error, it can record no more.
    fn record(&self, work: impl FnMut() -> Result<()>) -> Result<Self::Recording>;

    /// Every buffer that was used in the recording must still exist.
    fn replay(&self, recording: &Self::Recording);

    /// Ends the operations on one block of rows. A device may hold them back until then, to run them together.
    fn end_block(&self) {}

    /// The first error that is known so far. It waits for nothing.
    fn check(&self) -> Result<()>;

    fn zero(&self, words: WordsMut<Self>);

    fn copy(&self, from: View<Self>, to: ViewMut<Self>);

    /// Fills `rows` with `first`, `first + 1` and so on.
    fn count(&self, first: usize, rows: WordsMut<Self>);

    /// Fills `rows` with those of the next sequences of a [`Cursor`], and moves that on.
    fn draw(&self, cursor: WordsMut<Self>, length: usize, rows: WordsMut<Self>);

    /// Row `i` of `to` becomes row `rows[i]` of `from`.
    fn gather(&self, from: View<Self>, rows: View<Self>, normaliser: Option<Normaliser<Self>>, to: ViewMut<Self>);

    /// The spare words that [`Kernels::run`] needs for this many rows.
    fn spare_words(program: &Self::Program, rows: usize) -> usize;

    fn run(&self, program: &Self::Program, call: RowCall<Self>);

    /// `sums[t] = terms[t] + factors[t] × sums[t + 1]` along each sequence, with 0 after its end.
    fn scan(&self, length: usize, terms: View<Self>, factors: View<Self>, sums: ViewMut<Self>);

    /// Brings the packed copy of a layer up to date.
    fn pack(&self, layer: Affine, weights: &mut Weights<Self>);

    /// `y = activation(x Wᵀ + b)`.
    fn affine(&self, layer: Affine, weights: &Weights<Self>, x: View<Self>, activation: Activation, y: ViewMut<Self>);

    /// `dx = dy × activation′`, where `y` has the activated values.
    fn derive(&self, activation: Activation, y: View<Self>, dy: View<Self>, dx: ViewMut<Self>);

    /// `dx = (dy W + dx if accumulate) × activation′`, where `through` has the activated values.
    fn input_gradient(
        &self,
        layer: Affine,
        weights: &Weights<Self>,
        dy: View<Self>,
        accumulate: bool,
        through: Option<(Activation, View<Self>)>,
        dx: ViewMut<Self>,
    );

    /// Puts `dyᵀ x` and the column sums of `dy` in the layer's part of `gradient`, or adds them to it.
    fn weight_gradient(&self, layer: Affine, x: View<Self>, dy: View<Self>, accumulate: bool, gradient: WordsMut<Self>);

    /// `y = ReLU(filters ∗ images + b)`, with a row for each position on each image. Here and in its
    /// gradients, `spare` must have [`Convolution::spare_words`] for each image.
    fn convolve(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        images: Images<Self>,
        spare: WordsMut<Self>,
        y: ViewMut<Self>,
    );

    /// Adds to the layer's part of `gradient`.
    fn convolution_weight_gradient(
        &self,
        convolution: Convolution,
        images: Images<Self>,
        spare: WordsMut<Self>,
        dy: View<Self>,
        gradient: WordsMut<Self>,
    );

    /// `dx` gets the gradient of each input image, and zero where `maps` is not positive.
    fn convolution_input_gradient(
        &self,
        convolution: Convolution,
        weights: &Weights<Self>,
        dy: View<Self>,
        spare: WordsMut<Self>,
        maps: View<Self>,
        dx: ViewMut<Self>,
    );

    /// Runs a cell along sequences. `inputs` are the input's share of each gate; `keep`, which is 0 after a step
    /// that clears the state; and the states whose first row in each sequence starts it.
    /// `spare` must have room for the layer's weights.
    fn recur(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        inputs: [View<Self>; 3],
        spare: WordsMut<Self>,
        unrolled: Unrolled<ViewMut<Self>>,
    );

    /// `inputs` are the gradient of each step's output, and `keep`.
    fn recur_back(
        &self,
        core: Recurrence,
        weights: &Weights<Self>,
        length: usize,
        inputs: [View<Self>; 2],
        unrolled: &Unrolled<View<Self>>,
        gradients: UnrolledGradients<Self>,
    );

    /// Adds each of `parts` to `total`, in order.
    fn add(&self, parts: &[Self::Buffer], total: WordsMut<Self>);

    /// Adds each of `parts` to `total`, in order. All hold [`rows::Totals`].
    fn add_totals(&self, parts: &[Self::Buffer], total: WordsMut<Self>);

    /// Writes the sum of squares in one [`rows::Totals`].
    fn sum_squares(&self, values: Words<Self>, totals: WordsMut<Self>);

    /// `to = (1 − share) × to + share × from`.
    fn blend(&self, share: f32, from: Words<Self>, to: WordsMut<Self>);

    /// `step` holds an [`AdamStep`].
    fn adam(&self, step: Words<Self>, gradient: Words<Self>, moments: [WordsMut<Self>; 2], parameters: WordsMut<Self>);

    /// The same for Muon. `changed` are the momentum, the weights, and [`MuonMatrix::spare_words`] to spare.
    fn muon(&self, step: Words<Self>, shape: MuonMatrix, gradient: Words<Self>, changed: [WordsMut<Self>; 3]);
}
