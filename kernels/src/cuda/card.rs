//! One open GPU: its context, libraries and streams, and the first error on it.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use anyhow::{Context as _, Result, anyhow, bail};
use cudarc::driver::sys::{self, CUctx_flags};
use cudarc::driver::{CudaContext, CudaStream};

use super::api::{Cublas, Failure, Handle, Nvrtc};
use super::libraries::{self, Choice};
use super::timing::Timer;
use super::{discovery, memory};
use crate::OutOfMemory;

const CUBLAS_ALLOC_FAILED: i32 = 3;

/// Copies have streams of their own, so that they run beside the arithmetic. So do allocations, which any thread may
/// make while the work's stream is being captured.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Work,
    Inbound,
    Outbound,
    Allocations,
}

/// This process's hold on the first visible GPU.
pub struct Context {
    pub(super) driver: Arc<CudaContext>,
    pub(super) gpu: discovery::Gpu,
}

impl Context {
    /// Fails on a card that another job has filled, or holds in exclusive mode.
    pub fn open() -> Result<Self> {
        let gpus = discovery::gpus().map_err(|code| anyhow!("the CUDA driver does not start (error {code})"))?;
        let gpu = gpus.into_iter().next().context("no GPU is visible")?;
        // SAFETY: the device is the driver's own answer. Our own events order all work, so cudarc need not.
        let opened = unsafe {
            // A wait then sleeps, and leaves its core to the actors.
            let flags = CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32;
            let opened =
                sys::cuDevicePrimaryCtxSetFlags_v2(gpu.device, flags).result().and_then(|()| CudaContext::new(0));
            opened.inspect(|context| context.disable_event_tracking())
        };
        let driver =
            opened.map_err(Failure::from).context("another job has filled it, or holds it in exclusive mode")?;
        Ok(Self { driver, gpu })
    }

    /// The bytes that no process has taken, and all that the card has.
    pub fn free_and_total(&self) -> Result<(usize, usize)> {
        Ok(self.driver.mem_get_info().map_err(Failure::from)?)
    }
}

pub(super) struct Card {
    pub context: Context,
    pub nvrtc: Nvrtc,
    pub cublas: Cublas,
    blas: AtomicPtr<c_void>,
    streams: Vec<Arc<CudaStream>>,
    pub total: usize,
    /// The most that all buffers may take. It follows from the config and `total`, never from what is free.
    pub budget: AtomicUsize,
    pub used: AtomicUsize,
    pub timer: Option<Timer>,
    /// Once this is set, nothing more is captured.
    pub why_no_graphs: OnceLock<String>,
    capturing: Mutex<()>,
    first_failure: Mutex<Option<(&'static str, Failure)>>,
}

fn fitting<T>(name: &str, found: Option<(T, Choice)>) -> Result<T> {
    match found {
        Some((library, Choice { misfit: None, .. })) => Ok(library),
        _ => bail!("no {name} that fits the driver and the card can be loaded; `troupe doctor` says why"),
    }
}

impl Card {
    /// cuBLAS and NVRTC are looked for on the loader's path, and then in `folders`.
    pub fn open(context: Context, folders: &[PathBuf]) -> Result<Self> {
        let cublas = fitting("cuBLAS", libraries::cublas(context.gpu.architecture, folders))?;
        let nvrtc = fitting("NVRTC", libraries::nvrtc(context.gpu.architecture, folders))?;
        let streams = (0..=Stream::Allocations as usize).map(|_| context.driver.new_stream().map_err(Failure::from));
        let (streams, mut blas) = (streams.collect::<Result<Vec<_>, _>>()?, std::ptr::null_mut());
        // SAFETY: making the streams has made the context current, and the card keeps them for as long as `blas`.
        unsafe {
            cublas.cublasCreate_v2(&mut blas).context("cuBLAS does not start")?;
            cublas.cublasSetStream_v2(blas, streams[Stream::Work as usize].cu_stream().cast())?;
        }
        let (total, timer) = (context.gpu.memory, Timer::if_asked_for());
        Ok(Self {
            context,
            nvrtc,
            cublas,
            blas: blas.into(),
            streams,
            total,
            budget: memory::most_of(total).into(),
            used: 0.into(),
            why_no_graphs: timer
                .as_ref()
                .map_or_else(OnceLock::new, |_| "its kernels are being timed".to_owned().into()),
            timer,
            capturing: Mutex::default(),
            first_failure: Mutex::default(),
        })
    }

    pub fn stream(&self, stream: Stream) -> &Arc<CudaStream> {
        &self.streams[stream as usize]
    }

    /// cuBLAS's handle, with the context made current for it.
    pub fn blas(&self) -> Result<Handle, Failure> {
        self.context.driver.bind_to_thread()?;
        Ok(self.blas.load(Relaxed))
    }

    /// Held through a capture, and by calls on other threads that would spoil one.
    pub fn exclude_capture(&self) -> MutexGuard<'_, ()> {
        self.capturing.lock().expect("no holder panics")
    }

    /// Keeps a call's error for [`Card::check`].
    pub fn note<T>(&self, what: &'static str, outcome: Result<T, impl Into<Failure>>) {
        if let Err(failure) = outcome {
            self.first_failure.lock().expect("no holder panics").get_or_insert((what, failure.into()));
        }
    }

    /// Waits for all that the stream has been given.
    pub fn finish(&self, stream: Stream) {
        self.note("a kernel", self.stream(stream).synchronize());
    }

    /// Gives the first error since the last call. One that has spoilt the context comes again from the driver.
    pub fn check(&self) -> Result<()> {
        match self.first_failure.lock().expect("no holder panics").take() {
            None => Ok(()),
            Some((_, Failure::Library("cublasSgemm_v2", CUBLAS_ALLOC_FAILED))) => {
                Err(OutOfMemory(format!("cuBLAS finds no free memory on the GPU\n  fix: {}", memory::FIX)).into())
            }
            Some((what, failure)) => Err(anyhow!(
                "the GPU failed in {what}: {failure}\n  fix: see what nvidia-smi and dmesg say of the card, or use --device cpu"
            )),
        }
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        // SAFETY: all that uses cuBLAS holds the card, so the handle is not used again.
        let _ = self.blas().and_then(|blas| unsafe { self.cublas.cublasDestroy_v2(blas) });
    }
}
