//! One open GPU: its context, loaded kernels and cuBLAS handle. All work is on the default stream.

use std::ffi::{CString, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;

use anyhow::{Context as _, Result, anyhow, bail};

use super::api::{Cublas, DEFAULT_STREAM, Driver, Failure, Handle};
use super::compile::KERNELS;
use super::libraries::{self, Choice};
use super::{discovery, memory};
use crate::OutOfMemory;

const THREADS_PER_BLOCK: usize = 256;

/// A matrix on the card, as `kernels.cu` takes it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Matrix {
    pub start: u64,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

/// This process's hold on the first visible GPU.
pub struct Context {
    pub(super) driver: &'static Driver,
    gpu: discovery::Gpu,
    handle: Handle,
}

impl Context {
    /// Fails on a card that another job has filled, or holds in exclusive mode.
    pub fn open() -> Result<Self> {
        let gpus = discovery::gpus().context("the CUDA driver does not start")?;
        let gpu = gpus.into_iter().next().context("no GPU is visible")?;
        let (driver, mut handle) = (discovery::driver().expect("it has listed a GPU"), null_mut());
        // SAFETY: `handle` is a valid place for the answer.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut handle, gpu.device) }
            .context("another job has filled it, or holds it in exclusive mode")?;
        Ok(Self { driver, gpu, handle })
    }

    fn enter(&self) -> Result<(), Failure> {
        // SAFETY: the context is retained for as long as `self` lives.
        unsafe { self.driver.cuCtxSetCurrent(self.handle) }
    }

    /// The bytes that no process has taken, and all that the card has.
    pub fn free_and_total(&self) -> Result<(usize, usize), Failure> {
        let [mut free, mut total] = [0; 2];
        self.enter()?;
        // SAFETY: both are valid places for the answer.
        unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) }.map(|()| (free, total))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and is not used again.
        let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.gpu.device) };
    }
}

pub(super) struct Card {
    pub context: Context,
    module: Handle,
    cublas: Cublas,
    blas: Handle,
    functions: Vec<(&'static str, Handle)>,
    pub total: usize,
    /// The most that all buffers may take. It follows from the config and `total`, never from what is free.
    pub budget: AtomicUsize,
    pub used: AtomicUsize,
    first_failure: Mutex<Option<(&'static str, Failure)>>,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, which
// every method does first.
unsafe impl Send for Card {}
// SAFETY: as above; the driver and cuBLAS lock what they share, and the handle's settings never change.
unsafe impl Sync for Card {}

fn fitting<T>(name: &str, found: Option<(T, Choice)>) -> Result<T> {
    match found {
        Some((library, Choice { misfit: None, .. })) => Ok(library),
        _ => bail!("no {name} that fits the driver and the card can be loaded; `troupe doctor` says why"),
    }
}

impl Card {
    /// cuBLAS and NVRTC are looked for on the loader's path, and then in `folders`.
    pub fn open(context: Context, folders: &[PathBuf]) -> Result<Self> {
        let (driver, architecture) = (context.driver, context.gpu.architecture);
        let cublas = fitting("cuBLAS", libraries::cublas(architecture, folders))?;
        let cubin = fitting("NVRTC", libraries::nvrtc(architecture, folders))?
            .compile(KERNELS, architecture)
            .with_context(|| format!("NVRTC cannot compile the kernels for sm_{architecture}"))?;
        let [mut module, mut blas] = [null_mut(); 2];
        let mut functions = Vec::new();
        context.enter()?;
        // SAFETY: each handle is used after the call that made it has succeeded, and `cubin` is NVRTC's output.
        unsafe {
            driver.cuModuleLoadData(&mut module, cubin.as_ptr().cast()).context("the driver refuses the kernels")?;
            for name in KERNELS.split("__global__ void ").skip(1).filter_map(|rest| rest.split('(').next()) {
                let mut function = null_mut();
                driver.cuModuleGetFunction(&mut function, module, CString::new(name)?.as_ptr())?;
                functions.push((name, function));
            }
            cublas.cublasCreate_v2(&mut blas).context("cuBLAS does not start")?;
        }
        let total = context.gpu.memory;
        let (budget, used) = (memory::most_of(total).into(), 0.into());
        Ok(Self { context, module, cublas, blas, functions, total, budget, used, first_failure: Mutex::default() })
    }

    /// Runs driver calls in our context, and keeps their error for [`Card::finish`].
    pub fn attempt(&self, what: &'static str, calls: impl FnOnce(&Driver) -> Result<(), Failure>) {
        if let Err(failure) = self.context.enter().and_then(|()| calls(self.context.driver)) {
            self.first_failure.lock().expect("no holder panics").get_or_insert((what, failure));
        }
    }

    /// Waits for all work so far, and gives the first error in it. Any but cuBLAS's lack of memory is for good.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the default stream always exists.
        self.attempt("a kernel", |driver| unsafe { driver.cuStreamSynchronize(DEFAULT_STREAM) });
        let mut first = self.first_failure.lock().expect("no holder panics");
        match *first {
            None => Ok(()),
            Some((_, failure)) if failure.call == "cublasSgemm_v2" && failure.is_out_of_memory() => {
                *first = None;
                Err(OutOfMemory(format!("cuBLAS finds no free memory on the GPU\n  fix: {}", memory::FIX)).into())
            }
            Some((what, failure)) => Err(anyhow!(
                "the GPU failed in {what}: {failure}\n  fix: see what nvidia-smi and dmesg say of the card, or use --device cpu"
            )),
        }
    }

    /// # Safety
    /// `arguments` must point to values of the kernel's parameter types, which describe live buffers.
    pub unsafe fn launch(&self, name: &'static str, threads: usize, arguments: &mut [*mut c_void]) {
        let (_, function) = self.functions.iter().find(|(known, _)| *known == name).expect("a kernel of kernels.cu");
        let (blocks, block) = (threads.div_ceil(THREADS_PER_BLOCK) as u32, THREADS_PER_BLOCK as u32);
        if threads > 0 {
            // SAFETY: the caller vouches for the arguments.
            self.attempt(name, |driver| unsafe {
                let arguments = arguments.as_mut_ptr();
                driver.cuLaunchKernel(*function, blocks, 1, 1, block, 1, 1, 0, DEFAULT_STREAM, arguments, null_mut())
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
        let int = |n: usize| i32::try_from(n).expect("a side of a matrix is below 2^31");
        let [m, n, k, a_step, b_step, c_step] = [m, n, k, a.stride, b.stride, c.stride].map(int);
        let [flip_a, flip_b] = [flip_a, flip_b].map(i32::from);
        let beta = f32::from(accumulate);
        // cuBLAS is column-major, so it is asked for the transpose: cᵀ = bᵀ aᵀ.
        // SAFETY: a `Matrix` is made only from a region that was checked against its buffer.
        self.attempt("a matrix product", |_| unsafe {
            self.cublas.cublasSgemm_v2(
                self.blas, flip_b, flip_a, n, m, k, &1.0, b.start, b_step, a.start, a_step, &beta, c.start, c_step,
            )
        });
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // SAFETY: every buffer holds the card, so none is left, and no handle is used again.
        self.attempt("closing", |driver| unsafe {
            self.cublas.cublasDestroy_v2(self.blas).and(driver.cuModuleUnload(self.module))
        });
    }
}
