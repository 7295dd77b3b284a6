//! cudarc's events, functions and graphs, with their errors kept on the card.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaFunction, CudaGraph};
use cudarc::nvrtc::Ptx;

use super::api::Failure;
use super::card::{Card, Stream};

/// A point in a stream. Until one is marked, it has passed.
pub(super) struct Event {
    event: CudaEvent,
    card: Arc<Card>,
}

impl Event {
    pub fn new(card: &Arc<Card>) -> Result<Self, Failure> {
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC;
        Ok(Self { event: card.context.driver.new_event(Some(flags))?, card: card.clone() })
    }

    /// Makes it the end of all that the stream has been given so far.
    pub fn mark(&self, stream: Stream) {
        self.card.note("an event", self.event.record(self.card.stream(stream)));
    }

    /// What the stream is given from now on runs only after this point.
    pub fn hold_back(&self, stream: Stream) {
        self.card.note("an event", self.card.stream(stream).wait(&self.event));
    }

    pub fn has_passed(&self) -> bool {
        self.card.note("an event", self.card.context.driver.bind_to_thread());
        self.event.is_complete()
    }

    pub fn wait(&self) -> Result<(), Failure> {
        Ok(self.event.synchronize()?)
    }
}

#[derive(Clone)]
pub(super) struct Function {
    pub name: Arc<str>,
    pub loaded: CudaFunction,
}

impl Function {
    /// Compiles and loads every kernel of `source`.
    pub fn load_all(card: &Card, source: &str) -> Result<HashMap<String, Self>> {
        let architecture = card.context.gpu.architecture;
        let compiled = card.nvrtc.compile(source, architecture, false);
        let cubin = compiled.with_context(|| format!("NVRTC cannot compile the kernels for sm_{architecture}"))?.cubin;
        let module = card.context.driver.load_module(Ptx::from_binary(cubin));
        let module = module.map_err(Failure::from).context("the driver refuses the kernels")?;
        let load = |name: &str| {
            Ok((name.into(), Self { name: name.into(), loaded: module.load_function(name).map_err(Failure::from)? }))
        };
        source.split("__global__ void ").skip(1).filter_map(|rest| rest.split('(').next()).map(load).collect()
    }
}

/// Launches that were captured as a CUDA graph, with their arguments as they were then.
pub struct Recording {
    graph: CudaGraph,
    card: Arc<Card>,
}

// SAFETY: a graph may move between threads, so long as only one uses it at a time. It is not `Sync`.
#[allow(unsafe_code, reason = "FFI")]
unsafe impl Send for Recording {}

impl Recording {
    /// After an error none of the work has run, and the card is as it was.
    pub(super) fn capture(card: &Arc<Card>, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let _alone = card.exclude_capture();
        let stream = card.stream(Stream::Work);
        // This mode forbids nothing on other threads.
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).map_err(Failure::from)?;
        let outcome = work().and(card.check());
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).map_err(Failure::from);
        outcome?;
        Ok(Self { graph: graph?.context("the driver gave no graph")?, card: card.clone() })
    }

    pub(super) fn launch(&self) {
        self.card.note("a graph", self.graph.launch());
    }

    /// Gives the events before and after it, unless the driver has none to give.
    pub(super) fn launch_timed(&self) -> Option<[CudaEvent; 2]> {
        let mark = || self.card.stream(Stream::Work).record_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC)).ok();
        let (before, (), after) = (mark(), self.launch(), mark());
        Some([before?, after?])
    }
}
