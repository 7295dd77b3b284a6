//! The kernels on a GPU: those of `source/`, those printed for a graph, and cuBLAS, all loaded at run time.
#![allow(unsafe_code, reason = "FFI")]

mod api;
mod card;
mod compile;
mod convolution;
pub mod discovery;
mod driver;
mod fusing;
mod handles;
mod launch;
pub mod libraries;
mod memory;
mod muon;
mod operations;
mod print;
mod proof;
mod race;
mod timing;
pub(crate) mod transit;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use self::card::Card;
pub use self::card::Context;
pub use self::compile::{Compiled, KERNELS, compile};
pub use self::convolution::can_be_implicit;
use self::handles::Function;
use self::launch::Argument;
pub use self::memory::DeviceBuffer;
pub use self::print::{fused_source, implicit_source, source};
use self::transit::Transit;

/// cuBLAS may not allocate during a capture, so it gets what NVIDIA advises for its largest cards.
const BLAS_WORKSPACE: usize = 32 << 20;
/// Blocks of one kernel that may each leave a tile of partial sums.
const SHARES: usize = 1024;
const PARTIAL_BYTES: usize = SHARES * 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    F32,
    /// cuBLAS may round the factors of its products to 10 bits of mantissa. Small layers stay in f32.
    Tf32,
    /// The same, with 7 bits for the layers that read no observation.
    Bf16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mode {
    pub precision: Precision,
    /// Whether steps are captured as CUDA graphs.
    pub captures: bool,
    /// Whether a graph's small launches are fused, where that proves faster.
    pub fuses: bool,
    /// Whether convolutions read their patches in place. It needs [`Cuda::has_tf32`].
    pub is_implicit: bool,
}

impl Mode {
    pub const PLAIN: Self = Self { precision: Precision::F32, captures: false, fuses: false, is_implicit: false };
}

/// Clones share one card, one set of streams and one budget, so only one thread at a time may compute.
#[derive(Clone)]
pub struct Cuda {
    card: Arc<Card>,
    /// cuBLAS's, the partial sums, the counters, and a fused program's values to summarise.
    workspaces: Arc<[DeviceBuffer; 4]>,
    /// Set during a fused capture.
    queue: Arc<Mutex<Option<fusing::Queue>>>,
    transit: Arc<Transit>,
    /// Each source's kernels, so that the same graph in another mode is not compiled again.
    modules: Arc<Mutex<HashMap<String, HashMap<String, Function>>>>,
    functions: HashMap<String, Function>,
    mode: Mode,
}

impl Cuda {
    /// cuBLAS and NVRTC are looked for on the loader's path, and then in `folders`.
    pub fn open(context: Context, folders: &[PathBuf]) -> Result<Self> {
        let card = Arc::new(Card::open(context, folders)?);
        let workspace = |bytes| DeviceBuffer::workspace(&card, bytes);
        let values = workspace(4 * crate::rows::MOST_SUMMARIES * fusing::MOST_ROWS)?;
        let workspaces = [workspace(BLAS_WORKSPACE)?, workspace(PARTIAL_BYTES)?, workspace(4 * SHARES)?, values];
        // SAFETY: it has that size, and is kept for as long as anything can call cuBLAS.
        unsafe { card.cublas.cublasSetWorkspace_v2(card.blas()?, workspaces[0].start, workspaces[0].bytes) }?;
        Ok(Self {
            workspaces: Arc::new(workspaces),
            transit: Arc::new(Transit::new(&card)?),
            queue: Arc::default(),
            modules: Arc::default(),
            functions: Function::load_all(&card, KERNELS)?,
            mode: Mode::PLAIN,
            card,
        })
    }

    pub fn with(&self, mode: Mode) -> Self {
        Self { mode, ..self.clone() }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// `cap` gets the card's size, and gives the most that all buffers on it may take from now on.
    pub fn limit(&self, cap: impl FnOnce(usize) -> usize) {
        self.card.budget.store(cap(self.card.total).min(memory::most_of(self.card.total)), Relaxed);
    }

    pub fn has_bf16(&self) -> bool {
        self.card.context.gpu.architecture >= 80
    }

    /// Why nothing more is captured, whatever the mode.
    pub fn why_no_graphs(&self) -> Option<&str> {
        self.card.why_no_graphs.get().map(String::as_str)
    }

    /// Leaves the launches so far out of `TROUPE_KERNEL_TIMES`.
    pub fn restart_timing(&self) {
        self.card.timer.iter().for_each(timing::Timer::restart);
    }

    fn workspace(&self) -> Argument {
        Argument::of(&[self.workspaces[1].start, self.workspaces[2].start])
    }
}
