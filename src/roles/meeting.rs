//! The start that `train` and `doctor` share: ranks learn rank 0's request and what each other sees.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use troupe_common::config::{Config, Settings};
use troupe_common::error::Refusal;
use troupe_common::roles::{DeviceSpec, Member};
use troupe_common::{limits, refuse};
use troupe_launch::{Cuda, Hardware, Launcher, PlacementRequest, Unplaced, World, cores};

use crate::roles::{device, probe};

/// Only rank 0 needs the config file, and its choice of Python holds for all.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub settings: String,
    pub python: PathBuf,
    pub actors: Option<usize>,
}

pub struct Meeting {
    pub settings: Settings,
    pub config: Config,
    pub python: PathBuf,
    /// One for each rank or, with no ranks, for the learner and each local actor.
    pub all_hardware: Vec<Hardware>,
    /// Whether one process started them all.
    pub is_alone: bool,
}

impl Meeting {
    /// `request` counts on rank 0. Every rank gets the same meeting or the same refusal.
    pub fn hold(
        world: &World,
        launcher: Option<&Launcher>,
        request: Option<Result<Request, Refusal>>,
        always_probe: bool,
    ) -> Result<Result<Self, Refusal>> {
        let agreed = world.share(0, request, "read the config")?.and_then(|request| {
            let settings = Settings::parse(&request.settings, "rank 0's settings")?;
            if request.actors.is_some_and(|actors| world.size > 1 && actors != world.size - 1) {
                refuse!("--actors is for runs with no launcher, and there are {} ranks\n  fix: leave it out; each rank but one is an actor", world.size);
            }
            if world.size > limits::ACTORS + 1 {
                refuse!("there are {} ranks, and a learner takes {} actors\n  fix: start fewer", world.size, limits::ACTORS);
            }
            Ok((settings.resolve()?, settings, request))
        });
        let (config, settings, Request { python, actors, .. }) = match agreed {
            Ok(agreed) => agreed,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let wants_gpu = config.device != DeviceSpec::Cpu || !config.place.is_empty();
        let bound_within = launcher.and_then(cores::widen);
        let hardware = Hardware::here(
            if wants_gpu || always_probe { probe::look(&python) } else { Cuda::default() },
            bound_within,
        );
        let mut all_hardware = world.exchange(hardware, "look for GPUs")?;
        if let [alone] = &all_hardware[..] {
            all_hardware = vec![alone.clone(); 1 + actors.unwrap_or(alone.cores.min(config.groups().count()))];
        }
        Ok(Ok(Self { settings, config, python, all_hardware, is_alone: world.size == 1 }))
    }

    pub fn placement_request(&self) -> PlacementRequest<'_> {
        let config = &self.config;
        PlacementRequest {
            device: &config.device,
            place: &config.place,
            cpu_only: device::cpu_only(config),
            is_alone: self.is_alone,
        }
    }

    pub fn place(&self) -> Result<Vec<Member>, Unplaced> {
        troupe_launch::place(&self.all_hardware, &self.placement_request())
    }
}

pub fn launcher_name(launcher: Option<&Launcher>) -> String {
    launcher.map_or("none", Launcher::name).into()
}
