//! The backend that a role computes with. Its process sees at most one GPU, so there is nothing to pick from.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use troupe_common::config::{self, Config};
use troupe_common::error::Refusal;
use troupe_common::roles::Member;
use troupe_common::{refuse, say};
use troupe_kernels::cpu::Cpu;
use troupe_kernels::cuda::{Context, Cuda};
use troupe_policy::autograd::Autograd;
use troupe_policy::{Backend, Native, Network, Use, parity};

/// A minibatch is cut into no more lanes than this.
const MOST_THREADS: usize = 16;
/// A card is taken for full with less than this free, and less than half.
const LEAST_FREE: usize = 2 << 30;

pub fn learner_threads(config: &Config) -> usize {
    config.train.threads.unwrap_or(troupe_launch::cores::usable().min(MOST_THREADS))
}

/// Why this config's network cannot run on a GPU, with the fix.
pub fn cpu_only(config: &Config) -> Option<&'static str> {
    let needs_candle = config.network.custom.is_some() || config.train.backend == config::Backend::Candle;
    (needs_candle && !cfg!(feature = "candle-cuda"))
        .then_some("this build runs candle networks only on the CPU\n  fix: use --device cpu, or build with the feature `candle-cuda`")
}

/// The native backend, or candle's for a custom network.
pub fn on_cpu(network: &Arc<Network>, purpose: Use, threads: usize) -> Result<Box<dyn Backend>> {
    Ok(match network.settings.custom {
        Some(_) => Box::new(Autograd::new(network.clone(), candle_core::Device::Cpu)?),
        None => Box::new(Native::new(Cpu::new(threads)?, network.clone(), purpose)?),
    })
}

pub struct Device<'a> {
    member: &'a Member,
    /// Where cuBLAS and NVRTC are looked for, after the loader's path.
    folders: &'a [PathBuf],
    /// From [`Device::claim`], until the GPU is opened.
    context: Cell<Option<Context>>,
    /// Opened and checked at its first use.
    gpu: OnceCell<Cuda>,
}

impl<'a> Device<'a> {
    pub fn of(member: &'a Member, folders: &'a [PathBuf]) -> Self {
        Self { member, folders, context: Cell::new(None), gpu: OnceCell::new() }
    }

    /// Takes hold of the role's GPU, unless another job has filled it or keeps it to itself.
    pub fn claim(&self) -> Result<()> {
        let context = Context::open()?;
        let (free, total) = context.free_and_total()?;
        let [shown_free, shown_total] = [free, total].map(|bytes| say::bytes(bytes as u64));
        anyhow::ensure!(
            free >= LEAST_FREE.min(total / 2),
            "another job has filled it: {shown_free} of {shown_total} are free"
        );
        self.context.set(Some(context));
        Ok(())
    }

    /// The role's GPU, if it has one, once that has matched the CPU on networks with every kind of layer.
    pub fn gpu(&self) -> Result<Option<&Cuda>, Refusal> {
        if let (Some(uuid), None) = (&self.member.gpu_uuid, self.gpu.get()) {
            let (device, fix) =
                (&self.member.device, "fix: see what nvidia-smi says of the card; use another, or --device cpu");
            let cuda = (self
                .context
                .take()
                .map_or_else(Context::open, Ok)
                .and_then(|context| Cuda::open(context, self.folders)))
            .map_err(|error| Refusal(format!("{device} ({uuid}) cannot be used: {error:#}\n  {fix}")))?;
            parity::self_check(
                &|network, purpose| Ok(Box::new(Native::new(cuda.try_clone()?, network.clone(), purpose)?)),
                &|network, purpose| on_cpu(network, purpose, 1),
            )
            .map_err(|error| {
                Refusal(format!("{device} ({uuid}) fails its self-check against the CPU: {error:#}\n  {fix}"))
            })?;
            self.gpu.get_or_init(|| cuda);
        }
        Ok(self.gpu.get())
    }

    pub fn backend(&self, config: &Config, network: &Arc<Network>, purpose: Use) -> Result<Box<dyn Backend>> {
        let (learns, network) = (purpose == Use::Learning, network.clone());
        let by_candle = config.network.custom.is_some() || learns && config.train.backend == config::Backend::Candle;
        Ok(match (self.gpu()?, by_candle, cpu_only(config)) {
            (Some(_), true, Some(reason)) => refuse!("{reason}"),
            (Some(_), true, None) => Box::new(Autograd::new(network, candle_core::Device::new_cuda(0)?)?),
            (None, true, _) => Box::new(Autograd::new(network, candle_core::Device::Cpu)?),
            (Some(cuda), false, _) => {
                config.train.gpu_memory.filter(|_| learns).inspect(|cap| cuda.limit(|total| cap.of(total)));
                Box::new(Native::new(cuda.try_clone()?, network, purpose)?)
            }
            (None, false, _) => on_cpu(&network, purpose, if learns { learner_threads(config) } else { 1 })?,
        })
    }
}
