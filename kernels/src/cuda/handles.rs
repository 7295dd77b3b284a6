//! The driver's events, modules and graphs, as values that free themselves.
#![allow(unsafe_code, reason = "FFI")]

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::api::{Driver, Failure, Handle};
use super::card::{Card, Stream};

const NO_TIMING: u32 = 2;
/// A capture that forbids nothing on other threads.
const THREAD_LOCAL: i32 = 1;

struct Owned {
    card: Arc<Card>,
    handle: Handle,
    destroy: unsafe fn(&Driver, Handle) -> Result<(), Failure>,
}

// SAFETY: a handle may be used from any thread that has made the context current, as `Card::call` does.
unsafe impl Send for Owned {}
// SAFETY: as above; the driver locks what is shared.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is the handle's own destructor, and the driver lets work that uses the handle end first.
        self.card.attempt("closing", |driver| unsafe { (self.destroy)(driver, self.handle) });
    }
}

/// A point in a stream. Until one is marked, it has passed.
pub(super) struct Event(Owned);

impl Event {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid place for the answer.
        card.call(|driver| unsafe { driver.cuEventCreate(&mut handle, NO_TIMING) })?;
        Ok(Self(Owned { card: card.clone(), handle, destroy: Driver::cuEventDestroy_v2 }))
    }

    /// Makes it the end of all that the stream has been given so far.
    pub fn mark(&self, stream: Stream) {
        let Owned { card, handle, .. } = &self.0;
        // SAFETY: both handles are alive.
        card.attempt("an event", |driver| unsafe { driver.cuEventRecord(*handle, card.stream(stream)) });
    }

    /// What the stream is given from now on runs only after this point.
    pub fn hold_back(&self, stream: Stream) {
        let Owned { card, handle, .. } = &self.0;
        // SAFETY: both handles are alive.
        card.attempt("an event", |driver| unsafe { driver.cuStreamWaitEvent(card.stream(stream), *handle, 0) });
    }

    pub fn has_passed(&self) -> bool {
        // SAFETY: the handle is alive.
        self.0.card.call(|driver| unsafe { driver.cuEventQuery(self.0.handle) }).is_ok()
    }

    pub fn wait(&self) -> Result<(), Failure> {
        // SAFETY: the handle is alive.
        self.0.card.call(|driver| unsafe { driver.cuEventSynchronize(self.0.handle) })
    }
}

#[derive(Clone)]
pub(super) struct Function {
    _module: Arc<Owned>,
    address: usize,
}

impl Function {
    /// Compiles and loads every kernel of `source`.
    pub fn load_all(card: &Arc<Card>, source: &str) -> Result<HashMap<String, Self>> {
        let architecture = card.context.gpu.architecture;
        let compiled = card.nvrtc.compile(source, architecture, false);
        let cubin = compiled.with_context(|| format!("NVRTC cannot compile the kernels for sm_{architecture}"))?.cubin;
        let mut handle = null_mut();
        // SAFETY: `cubin` is NVRTC's output.
        card.call(|driver| unsafe { driver.cuModuleLoadData(&mut handle, cubin.as_ptr().cast()) })
            .context("the driver refuses the kernels")?;
        let module = Arc::new(Owned { card: card.clone(), handle, destroy: Driver::cuModuleUnload });
        let load = |name: &str| {
            let (symbol, mut function) = (CString::new(name)?, null_mut());
            // SAFETY: the module is loaded, and `function` is a valid place for the answer.
            card.call(|driver| unsafe { driver.cuModuleGetFunction(&mut function, handle, symbol.as_ptr()) })?;
            Ok((name.into(), Self { _module: module.clone(), address: function.expose_provenance() }))
        };
        source.split("__global__ void ").skip(1).filter_map(|rest| rest.split('(').next()).map(load).collect()
    }

    pub fn handle(&self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

/// Launches that were captured as a CUDA graph, with their arguments as they were then.
pub struct Recording(Owned);

impl Recording {
    pub(super) fn capture(card: &Arc<Card>, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let _alone = card.exclude_capture();
        let stream = card.stream(Stream::Work);
        let [mut graph, mut handle] = [null_mut(); 2];
        // SAFETY: the stream is alive.
        card.call(|driver| unsafe { driver.cuStreamBeginCapture_v2(stream, THREAD_LOCAL) })?;
        let outcome = work().and_then(|()| card.check());
        // SAFETY: `graph` is used only after it is made, and an executable graph does not need it.
        let made = card.call(|driver| unsafe {
            driver.cuStreamEndCapture(stream, &mut graph)?;
            let made = driver.cuGraphInstantiateWithFlags(&mut handle, graph, 0);
            driver.cuGraphDestroy(graph).and(made)
        });
        let recording = made.map(|()| Self(Owned { card: card.clone(), handle, destroy: Driver::cuGraphExecDestroy }));
        outcome.and(recording.context("a CUDA graph cannot be made\n  fix: set train.graphs = false"))
    }

    pub(super) fn launch(&self) {
        let Owned { card, handle, .. } = &self.0;
        // SAFETY: both handles are alive, and `Kernels::replay` asks the same of the graph's buffers.
        card.attempt("a graph", |driver| unsafe { driver.cuGraphLaunch(*handle, card.stream(Stream::Work)) });
    }
}
