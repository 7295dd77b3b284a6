//! One open GPU: its context, memory, loaded kernels and cuBLAS handle. All work is on the default stream.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::cublas::{result as cublas, sys::cublasHandle_t, sys::cublasOperation_t};
use cudarc::driver::{result as driver, sys};

use super::discovery;
use crate::{Element, Region};

const THREADS_PER_BLOCK: usize = 256;
/// Left free for cuBLAS's workspace and the driver, as a share of the card up to this many bytes.
const HEADROOM: usize = 256 << 20;

/// A matrix on the card, as `kernels.cu` takes it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Matrix {
    pub start: u64,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

pub(super) struct Card {
    device: sys::CUdevice,
    context: sys::CUcontext,
    module: sys::CUmodule,
    blas: cublasHandle_t,
    functions: Vec<(&'static str, sys::CUfunction)>,
    total: usize,
    /// What was free when it was opened, less the headroom.
    spare: usize,
    budget: AtomicUsize,
    used: AtomicUsize,
    first_error: OnceLock<String>,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, which
// every method does first.
unsafe impl Send for Card {}
// SAFETY: as above; the driver and cuBLAS lock what they share, and the handle's settings never change.
unsafe impl Sync for Card {}

impl Card {
    /// Opens the first visible GPU.
    pub fn open() -> Result<Self> {
        discovery::gpus().map_err(|code| anyhow!("the CUDA driver does not start: error {code}"))?;
        discovery::cublas_library().context("cuBLAS (libcublas.so) cannot be loaded")?;
        let device = driver::device::get(0)?;
        let cubin = super::compile(discovery::architecture(device)?)?;
        // SAFETY: each handle is used after the call that made it has succeeded, and `cubin` is NVRTC's output.
        unsafe {
            let context =
                driver::primary_ctx::retain(device).context("the GPU gives no context; another job may hold it")?;
            driver::ctx::set_current(context)?;
            let module = driver::module::load_data(cubin.as_ptr().cast()).context("the driver refuses our kernels")?;
            let names =
                include_str!("kernels.cu").split("__global__ void ").skip(1).filter_map(|rest| rest.split('(').next());
            let functions = names
                .map(|name| Ok((name, driver::module::get_function(module, CString::new(name)?)?)))
                .collect::<Result<_>>()?;
            let blas = cublas::create_handle().context("cuBLAS does not start")?;
            let (free, total) = driver::mem_get_info()?;
            let spare = free - HEADROOM.min(free / 16);
            Ok(Self {
                device,
                context,
                module,
                blas,
                functions,
                total,
                spare,
                budget: AtomicUsize::new(spare),
                used: AtomicUsize::new(0),
                first_error: OnceLock::new(),
            })
        }
    }

    pub fn limit(&self, cap: impl FnOnce(usize) -> usize) {
        self.budget.store(cap(self.total).min(self.spare), Ordering::Relaxed);
    }

    pub fn room(&self) -> usize {
        self.budget.load(Ordering::Relaxed).saturating_sub(self.used.load(Ordering::Relaxed))
    }

    /// Runs driver calls in our context, and keeps their error for [`Card::finish`].
    fn attempt<E: std::fmt::Display>(&self, what: &str, calls: impl FnOnce() -> Result<(), E>) {
        // SAFETY: the context is retained for as long as `self` lives.
        let current = unsafe { driver::ctx::set_current(self.context) }.map_err(|error| error.to_string());
        if let Err(error) = current.and_then(|()| calls().map_err(|error| error.to_string())) {
            let _ = self.first_error.set(format!("{what}: {error}"));
        }
    }

    /// Waits for all work so far, and gives the first error in it.
    fn finish(&self) -> Result<()> {
        // SAFETY: the default stream always exists.
        self.attempt("a kernel", || unsafe { driver::stream::synchronize(driver::stream::null()) });
        self.first_error.get().map_or(Ok(()), |error| bail!("the GPU failed in {error}"))
    }

    /// # Safety
    /// `arguments` must point to values of the kernel's parameter types, which describe live buffers.
    pub unsafe fn launch(&self, name: &str, threads: usize, arguments: &mut [*mut c_void]) {
        let (_, function) = self.functions.iter().find(|(known, _)| *known == name).expect("a kernel of kernels.cu");
        let (grid, block) = ((threads.div_ceil(THREADS_PER_BLOCK) as u32, 1, 1), (THREADS_PER_BLOCK as u32, 1, 1));
        if threads > 0 {
            // SAFETY: the caller vouches for the arguments.
            self.attempt(name, || unsafe {
                driver::launch_kernel(*function, grid, block, 0, driver::stream::null(), arguments)
            });
        }
    }

    /// `c = a b`, plus `c` if `accumulate`, where a flag says that the operand is transposed first.
    pub fn multiply(&self, (a, flip_a): (Matrix, bool), (b, flip_b): (Matrix, bool), accumulate: bool, c: Matrix) {
        let size = |m: Matrix, flip| if flip { (m.cols, m.rows) } else { (m.rows, m.cols) };
        let ((m, k), (depth, n)) = (size(a, flip_a), size(b, flip_b));
        assert_eq!((m, n, k), (c.rows, c.cols, depth));
        if m * n * k == 0 {
            return;
        }
        let operation = |flip| if flip { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N };
        let int = |n: usize| i32::try_from(n).expect("a side of a matrix is below 2^31");
        // cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ aᵀ.
        // SAFETY: a `Matrix` is made only from a region that was checked against its buffer.
        self.attempt("cuBLAS", || unsafe {
            let (a_start, b_start, c_start) = (a.start as *const f32, b.start as *const f32, c.start as *mut f32);
            let (alpha, beta, [m, n, k]) = (1.0, f32::from(accumulate), [m, n, k].map(int));
            let [a_step, b_step, c_step] = [a.stride, b.stride, c.stride].map(int);
            let (op_a, op_b) = (operation(flip_a), operation(flip_b));
            cublas::sgemm(
                self.blas, op_b, op_a, n, m, k, &alpha, b_start, b_step, a_start, a_step, &beta, c_start, c_step,
            )
        });
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // SAFETY: every buffer holds the card, so none is left, and no handle is used again.
        self.attempt("closing", || unsafe {
            let _ = cublas::destroy_handle(self.blas);
            driver::module::unload(self.module).and(driver::primary_ctx::release(self.device))
        });
    }
}

/// Memory on the card.
pub struct DeviceBuffer<T> {
    card: Arc<Card>,
    start: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    pub(super) fn zeroed(card: &Arc<Card>, len: usize) -> Result<Self> {
        let (bytes, mut start) = (len * size_of::<T>(), 0);
        ensure!(
            bytes <= card.room(),
            "{:.1} MB of GPU memory are needed, and {:.1} MB may be used\n  fix: raise train.gpu_memory, free the card, \
             or lower envs, rollout.length or network.hidden",
            (card.used.load(Ordering::Relaxed) + bytes) as f64 / 1e6,
            card.budget.load(Ordering::Relaxed) as f64 / 1e6,
        );
        if bytes > 0 {
            // SAFETY: the memory is zeroed below, before anything can read it.
            card.attempt("allocating memory", || unsafe { driver::malloc_sync(bytes) }.map(|address| start = address));
            card.finish()?;
        }
        card.used.fetch_add(bytes, Ordering::Relaxed);
        let mut buffer = Self { card: card.clone(), start, len, element: PhantomData };
        buffer.zero();
        Ok(buffer)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The address of `range`, which must lie inside the buffer.
    pub(super) fn address(&self, range: Range<usize>) -> u64 {
        assert!(range.end <= self.len, "{range:?} is outside a buffer of {}", self.len);
        self.start + (range.start * size_of::<T>()) as u64
    }

    pub(super) fn whole(&self) -> u64 {
        self.start
    }

    pub(super) fn zero(&mut self) {
        if self.len > 0 {
            // SAFETY: exactly the buffer is written.
            self.card.attempt("zeroing", || unsafe {
                driver::memset_d8_async(self.start, 0, self.len * size_of::<T>(), driver::stream::null())
            });
        }
    }

    pub(super) fn write(&mut self, from: &[T]) {
        let to = self.address(0..from.len());
        if !from.is_empty() {
            // SAFETY: the range was checked, and a copy from pageable memory has read it all when it returns.
            self.card.attempt("an upload", || unsafe { driver::memcpy_htod_async(to, from, driver::stream::null()) });
        }
    }

    pub(super) fn read(&self, offset: usize, to: &mut [T]) -> Result<()> {
        let from = self.address(offset..offset + to.len());
        if !to.is_empty() {
            // SAFETY: the range was checked, and `finish` waits for the copy while `to` is still borrowed.
            self.card.attempt("a download", || unsafe { driver::memcpy_dtoh_async(to, from, driver::stream::null()) });
        }
        self.card.finish()
    }
}

impl DeviceBuffer<f32> {
    pub(super) fn matrix(&self, at: Region) -> Matrix {
        Matrix { start: self.address(at.span()), rows: at.rows, cols: at.cols, stride: at.stride }
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: the address came from `malloc_sync`, and freeing waits for work that uses it.
            self.card.attempt("freeing memory", || unsafe { driver::free_sync(self.start) });
            self.card.used.fetch_sub(self.len * size_of::<T>(), Ordering::Relaxed);
        }
    }
}
