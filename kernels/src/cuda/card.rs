//! One open GPU: its context, libraries and streams, and the first error on it.
#![allow(unsafe_code, reason = "FFI")]

use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context as _, Result, anyhow, bail};

use super::api::{Cublas, Driver, Failure, Handle, Nvrtc};
use super::libraries::{self, Choice};
use super::{discovery, memory};
use crate::OutOfMemory;

/// A stream that does not wait for the legacy one.
const NON_BLOCKING: u32 = 1;

/// Copies have streams of their own, so that they run beside the arithmetic.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Work,
    Inbound,
    Outbound,
}

/// This process's hold on the first visible GPU.
pub struct Context {
    pub(super) driver: &'static Driver,
    pub(super) gpu: discovery::Gpu,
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
    pub nvrtc: Nvrtc,
    pub cublas: Cublas,
    pub blas: Handle,
    streams: [Handle; 3],
    pub total: usize,
    /// The most that all buffers may take. It follows from the config and `total`, never from what is free.
    pub budget: AtomicUsize,
    pub used: AtomicUsize,
    capturing: Mutex<()>,
    first_failure: Mutex<Option<(&'static str, Failure)>>,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current, which
// every method does first.
unsafe impl Send for Card {}
// SAFETY: as above; the driver and cuBLAS lock what they share.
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
        let cublas = fitting("cuBLAS", libraries::cublas(context.gpu.architecture, folders))?;
        let nvrtc = fitting("NVRTC", libraries::nvrtc(context.gpu.architecture, folders))?;
        let (mut blas, mut streams) = (null_mut(), [null_mut(); 3]);
        context.enter()?;
        // SAFETY: each handle is used after the call that made it has succeeded.
        unsafe {
            streams.iter_mut().try_for_each(|stream| context.driver.cuStreamCreate(stream, NON_BLOCKING))?;
            cublas.cublasCreate_v2(&mut blas).context("cuBLAS does not start")?;
            cublas.cublasSetStream_v2(blas, streams[Stream::Work as usize])?;
        }
        let total = context.gpu.memory;
        Ok(Self {
            context,
            nvrtc,
            cublas,
            blas,
            streams,
            total,
            budget: memory::most_of(total).into(),
            used: 0.into(),
            capturing: Mutex::default(),
            first_failure: Mutex::default(),
        })
    }

    pub fn stream(&self, stream: Stream) -> Handle {
        self.streams[stream as usize]
    }

    /// Held through a capture, and by calls on other threads that would spoil one.
    pub fn exclude_capture(&self) -> MutexGuard<'_, ()> {
        self.capturing.lock().expect("no holder panics")
    }

    /// Runs driver calls in our context.
    pub fn call<T>(&self, calls: impl FnOnce(&Driver) -> Result<T, Failure>) -> Result<T, Failure> {
        self.context.enter().and_then(|()| calls(self.context.driver))
    }

    /// Runs driver calls in our context, and keeps their error for [`Card::check`].
    pub fn attempt(&self, what: &'static str, calls: impl FnOnce(&Driver) -> Result<(), Failure>) {
        if let Err(failure) = self.call(calls) {
            self.first_failure.lock().expect("no holder panics").get_or_insert((what, failure));
        }
    }

    /// Waits for all that the stream has been given.
    pub fn finish(&self, stream: Stream) {
        // SAFETY: the stream lives as long as the card.
        self.attempt("a kernel", |driver| unsafe { driver.cuStreamSynchronize(self.stream(stream)) });
    }

    /// Gives the first error since the last call. One that has spoilt the context comes again from the driver.
    pub fn check(&self) -> Result<()> {
        match self.first_failure.lock().expect("no holder panics").take() {
            None => Ok(()),
            Some((_, failure)) if failure.call == "cublasSgemm_v2" && failure.is_out_of_memory() => {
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
        // SAFETY: all that uses the card holds it, so no handle is used again.
        self.attempt("closing", |driver| unsafe {
            self.cublas.cublasDestroy_v2(self.blas)?;
            self.streams.iter().try_for_each(|&stream| driver.cuStreamDestroy_v2(stream))
        });
    }
}
