//! Putting kernels and cuBLAS's products on the work's stream.
#![allow(unsafe_code, reason = "FFI")]

use std::ops::Range;

use cudarc::driver::{LaunchConfig, PushKernelArg};

use super::card::Stream;
use super::fusing::{Launch, Work};
use super::handles::Function;
use super::{Cuda, Precision};
use crate::{Affine, Unrolled, View, ViewMut, Words};

/// Threads in every block, as in `shared.cu`.
pub(super) const BLOCK: usize = 256;
const TF32_MATH: i32 = 3;
/// `CUDA_R_32F`, `CUBLAS_COMPUTE_32F_FAST_16BF` and `CUBLAS_GEMM_DEFAULT`.
const F32: i32 = 0;
const IN_BF16: i32 = 75;
const ANY: i32 = -1;

/// Launches a kernel by name. A `stage` names the matrices that it reads and last the one that it writes, and a `sum` its bias.
macro_rules! launch {
    (@$how:ident($($more:expr),*), $work:expr, $cuda:expr, $name:expr, $blocks:expr, $($argument:expr),+) => {{
        let (function, blocks) = ($cuda.functions[$name].clone(), $blocks);
        let launch = $crate::cuda::fusing::Launch { function, blocks, arguments: vec![$(Argument::from($argument)),+] };
        // SAFETY: each use lists its kernel's parameters in order, after asserting that their shapes agree.
        // Tests run every kernel against its twin on the CPU.
        unsafe { $cuda.$how($work(launch), $($more),*) }
    }};
    (stage [$($read:ident),*] -> $written:ident, $($rest:tt)+) => {{
        let (rows, touches) = ($written.rows, [$(span(&$read),)* span(&$written)]);
        launch!(@stage(rows, &touches), $crate::cuda::fusing::Work::Layer, $($rest)+)
    }};
    (sum $bias:ident, $($rest:tt)+) => {{
        let address = $bias.address() as u64;
        launch!(@sum(address), std::convert::identity, $($rest)+)
    }};
    ($($rest:tt)+) => { launch!(@launch(), std::convert::identity, $($rest)+) };
}
pub(super) use launch;

/// A kernel's argument, laid out as `shared.cu` declares its type.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Argument([u64; 12]);

impl Argument {
    pub fn of(fields: &[u64]) -> Self {
        Self(std::array::from_fn(|i| fields.get(i).copied().unwrap_or(0)))
    }

    /// All of any argument but an `Unrolled` or a convolution's `Frames`.
    pub fn first_words(self) -> [u64; 3] {
        [self.0[0], self.0[1], self.0[2]]
    }

    /// A matrix with no rows, or no words.
    pub fn none() -> Self {
        Self::of(&[])
    }
}

/// An `unsigned`.
impl From<usize> for Argument {
    fn from(number: usize) -> Self {
        Self::of(&[u32::try_from(number).expect("a kernel's sizes are below 2^32").into()])
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::of(&[number.to_bits().into()])
    }
}

/// `Words`, or a pointer to the first.
impl<Access> From<Words<'_, Cuda, Access>> for Argument {
    fn from(words: Words<Cuda, Access>) -> Self {
        Self::of(&[words.address() as u64, words.len() as u64])
    }
}

fn fields(view: View<Cuda>) -> [u64; 3] {
    let [rows, cols] = [view.rows, view.cols].map(|side| Argument::from(side).0[0]);
    [view.span.address() as u64, view.stride as u64, rows | cols << 32]
}

impl<Access> From<View<'_, Cuda, Access>> for Argument {
    fn from(view: View<Cuda, Access>) -> Self {
        Self::of(&fields(view.shared()))
    }
}

impl<Access> From<&Unrolled<View<'_, Cuda, Access>>> for Argument {
    fn from(kept: &Unrolled<View<Cuda, Access>>) -> Self {
        let all = [&kept.after, &kept.before, &kept.gates, &kept.from_state];
        Self::of(all.map(|view| fields(view.shared())).as_flattened())
    }
}

/// Blocks for a thread on each of so many elements.
pub(super) fn threads(count: usize) -> [usize; 3] {
    assert!(count < 1 << 31, "a kernel has fewer than 2^31 threads");
    [count.div_ceil(BLOCK), 1, 1]
}

pub(super) fn elements<Access>(view: &View<Cuda, Access>) -> [usize; 3] {
    threads(view.rows * view.cols)
}

/// A layer's weight and bias, or their gradients.
pub(super) fn parts<Access>(layer: Affine, flat: Words<Cuda, Access>) -> (View<Cuda, Access>, Words<Cuda, Access>) {
    let (weight, bias) = flat.part(layer.offset..layer.bias().end).split_at(layer.weight().len());
    (weight.matrix(layer.outputs, layer.inputs), bias)
}

/// The addresses from its first element to its last.
pub(super) fn span<Access>(view: &View<Cuda, Access>) -> Range<u64> {
    view.span.address() as u64..(view.span.address() + 4 * view.span.len()) as u64
}

/// A call of cuBLAS, for row-major matrices.
pub(super) struct Product {
    size: [i32; 3],
    /// Each one's address and stride.
    matrices: [(u64, i32); 3],
    flips: [i32; 2],
    beta: f32,
    precision: Precision,
}

impl Product {
    /// `c = a b`, plus `c` if `accumulate`, where a flag says that the operand is transposed first.
    fn new(factors: [(View<Cuda>, bool); 2], accumulate: bool, c: &ViewMut<Cuda>, precision: Precision) -> Self {
        let [(m, k), (depth, n)] = factors.map(|(view, flip)| if flip { (view.cols, view.rows) } else { view.size() });
        assert!((m, n, k) == (c.rows, c.cols, depth) && m * n * k > 0);
        let int = |n: usize| i32::try_from(n).expect("a side of a matrix is below 2^31");
        let matrices = [factors[0].0, factors[1].0, c.shared()].map(|view| (span(&view).start, int(view.stride)));
        let (flips, beta) = (factors.map(|(_, flip)| flip.into()), accumulate.into());
        Self { size: [m, n, k].map(int), matrices, flips, beta, precision }
    }
}

impl Cuda {
    /// # Safety
    /// Its arguments must be the kernel's parameters in order, with the shapes that it expects of each other.
    pub(super) unsafe fn launch(&self, launch: Launch) {
        self.flush_stages();
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.start_kernel(&launch) }
    }

    /// # Safety
    /// As for [`Cuda::launch`].
    pub(super) unsafe fn start_kernel(&self, launch: &Launch) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.start_with::<0>(&launch.function, launch.blocks, None, &launch.arguments) }
    }

    /// # Safety
    /// The same, with `first` before the other arguments.
    pub(super) unsafe fn start_with<const N: usize>(
        &self,
        function: &Function,
        blocks: [usize; 3],
        first: Option<&[u64; N]>,
        arguments: &[Argument],
    ) {
        let grid_dim = blocks.map(|count| count as u32).into();
        if blocks.contains(&0) {
            return;
        }
        let mut builder = self.card.stream(Stream::Work).launch_builder(&function.loaded);
        first.into_iter().for_each(|words| _ = builder.arg(words));
        arguments.iter().for_each(|Argument(words)| _ = builder.arg(words));
        let config = LaunchConfig { grid_dim, block_dim: (BLOCK as u32, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        let launch = || Ok(unsafe { builder.launch(config) }.map(drop)?);
        self.card.note("a kernel", self.card.timed(|| function.name.to_string(), launch));
    }

    /// One of a layer's products: see [`Product::new`].
    pub(super) fn multiply(
        &self,
        layer: Affine,
        a: (View<Self>, bool),
        b: (View<Self>, bool),
        accumulate: bool,
        c: ViewMut<Self>,
    ) {
        let precision = match self.mode.precision {
            Precision::Bf16 if !layer.rounds => Precision::Tf32,
            asked => asked,
        };
        let (product, touches) = (Product::new([a, b], accumulate, &c, precision), [span(&a.0), span(&b.0), span(&c)]);
        // SAFETY: each view lies inside its buffer, and their sizes agree.
        unsafe { self.stage(Work::Product(product), a.0.rows, &touches) }
    }

    /// A product whose rows may meet, and which so is never fused.
    pub(super) fn multiply_in_f32(&self, a: (View<Self>, bool), b: (View<Self>, bool), c: ViewMut<Self>) {
        self.flush_stages();
        self.start_product(Product::new([a, b], false, &c, Precision::F32));
    }

    pub(super) fn start_product(&self, Product { size: [m, n, k], matrices, flips, beta, precision }: Product) {
        let ([(a, a_step), (b, b_step), (c, c_step)], [flip_a, flip_b]) = (matrices, flips);
        let cublas = &self.card.cublas;
        // cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ aᵀ.
        // SAFETY: `Product::new` has checked it.
        let launch = || unsafe {
            let handle = self.card.blas()?;
            cublas.cublasSetMathMode(handle, if precision == Precision::F32 { 0 } else { TF32_MATH })?;
            if precision == Precision::Bf16 {
                return cublas.cublasGemmEx(
                    handle, flip_b, flip_a, n, m, k, &1.0, b, F32, b_step, a, F32, a_step, &beta, c, F32, c_step,
                    IN_BF16, ANY,
                );
            }
            cublas.cublasSgemm_v2(handle, flip_b, flip_a, n, m, k, &1.0, b, b_step, a, a_step, &beta, c, c_step)
        };
        self.card.note("a matrix product", self.card.timed(|| format!("cuBLAS {m} × {k} × {n}"), launch));
    }
}
