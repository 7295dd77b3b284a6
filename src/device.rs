//! The backend that a role computes with. Its process sees at most one GPU, so there is nothing to pick from.

use std::sync::Arc;

use anyhow::{Context, Result};
use troupe_common::config::{self, Config};
use troupe_common::error::Refusal;
use troupe_common::roles::Member;
use troupe_common::{refusal, refuse};
use troupe_kernels::cpu::Cpu;
use troupe_kernels::cuda::Cuda;
use troupe_policy::autograd::Autograd;
use troupe_policy::{Backend, Native, Network, Use, parity};

/// A minibatch is cut into no more lanes than this.
const MOST_THREADS: usize = 16;

pub fn learner_threads(config: &Config) -> usize {
    config.train.threads.unwrap_or(troupe_launch::cores::usable().min(MOST_THREADS))
}

/// Why this config's network cannot run on a GPU, with the fix.
pub fn cpu_only(config: &Config) -> Option<&'static str> {
    let needs_candle = config.network.custom.is_some() || config.train.backend == config::Backend::Candle;
    (needs_candle && !cfg!(feature = "candle-cuda"))
        .then_some("this build runs candle networks only on the CPU\n  fix: use --device cpu, or build with the feature `candle-cuda`")
}

pub fn backend(config: &Config, member: &Member, network: &Arc<Network>, purpose: Use) -> Result<Box<dyn Backend>> {
    let (on_gpu, learns, network) = (member.gpu_uuid.is_some(), purpose == Use::Learning, network.clone());
    if config.network.custom.is_some() || learns && config.train.backend == config::Backend::Candle {
        let device = match cpu_only(config) {
            Some(reason) if on_gpu => refuse!("{reason}"),
            _ if on_gpu => candle_core::Device::new_cuda(0)?,
            _ => candle_core::Device::Cpu,
        };
        return Ok(Box::new(Autograd::new(network, device)?));
    }
    if on_gpu {
        let cap = config.train.gpu_memory.filter(|_| learns);
        return Ok(Box::new(Native::new(
            Cuda::open(|total| cap.map_or(total, |cap| cap.of(total)))?,
            network,
            purpose,
        )?));
    }
    Ok(Box::new(Native::new(Cpu::new(if learns { learner_threads(config) } else { 1 })?, network, purpose)?))
}

/// Holds the GPU, if the role has one, to the CPU on networks with every kind of layer.
pub fn self_check(member: &Member) -> Result<(), Refusal> {
    let Some(uuid) = &member.gpu_uuid else { return Ok(()) };
    let check = || {
        // Holding one open keeps the context, and with it the time to make one, between the networks.
        let _context = Cuda::open(|total| total)?;
        parity::self_check(
            &|network, purpose| Ok(Box::new(Native::new(Cuda::open(|total| total)?, network.clone(), purpose)?)),
            &|network, purpose| Ok(Box::new(Native::new(Cpu::new(1)?, network.clone(), purpose)?)),
        )
        .context(
            "it does not compute what the CPU does\n  fix: try another card or driver, or use --device cpu\n  found",
        )
    };
    check().map_err(|error| refusal!("{} ({uuid}) fails its self-check: {error:#}", member.device))
}
