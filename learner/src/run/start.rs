//! What a run starts from: nothing, another run's policy, or its own checkpoint.

use std::sync::Arc;

use anyhow::Result;
use troupe_algorithms::Algorithm;
use troupe_common::config::{Circumstances, Config, Schedule};
use troupe_common::origin::{self, Details, Origin};
use troupe_common::say;
use troupe_common::space::Spaces;
use troupe_policy::{Blueprint, Network, Policy};
use troupe_runs::{Checkpoint, open_policy};

use super::state::State;
use crate::dispatch::Expected;
use crate::{Job, Resources, budget};

#[allow(clippy::large_enum_variant, reason = "a learner has one")]
enum Source {
    Nothing,
    Policy(Policy),
    Checkpoint(Checkpoint),
}

pub(super) struct Beginning {
    source: Source,
    origin: Origin,
}

impl Beginning {
    pub fn find(job: &Job, blueprints: &[Blueprint]) -> Result<Self> {
        let source = match (Checkpoint::resume(&job.folder, blueprints, job.config.replay.save)?, &job.config.init_from)
        {
            (Some(checkpoint), _) => Source::Checkpoint(checkpoint),
            (None, Some(path)) => Source::Policy(open_policy(path, blueprints)?.0),
            (None, None) => Source::Nothing,
        };
        let mut origin = match &source {
            Source::Nothing => Origin::new(),
            Source::Policy(Policy { origin, .. }) => Origin::under(origin.rules, origin.details.read_by),
            Source::Checkpoint(checkpoint) => checkpoint.policy.origin.clone(),
        };
        origin.settle(&job.folder.0);
        if let Some(directory) = origin.workplace(false).filter(|_| !job.is_service()) {
            origin::announce_workplace(&directory);
        }
        Ok(Self { source, origin })
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        if let Source::Checkpoint(checkpoint) = &self.source { Some(checkpoint) } else { None }
    }

    pub fn expected(&self) -> Expected {
        let known = match &self.source {
            Source::Nothing => None,
            Source::Policy(policy) => Some((policy, "the policy of --init-from")),
            Source::Checkpoint(checkpoint) => Some((&checkpoint.policy, "the checkpoint")),
        };
        Expected {
            spaces: known.map(|(policy, name)| (policy.network.spaces.clone(), name.into())),
            origin: self.origin.clone(),
        }
    }

    pub fn announce(&self, config: &Config) -> Result<()> {
        if let Some(Checkpoint { policy, progress, .. }) = self.checkpoint() {
            let before = Config::from_toml(&policy.config, "the checkpoint's config")?;
            say::note(format_args!("resuming from update {}, step {}", progress.updates, progress.steps));
            for (_, text) in before.differences(config).iter().filter(|(key, _)| key != "out") {
                say::note(format_args!("  changed {text}"));
            }
            if config.steps > before.steps && config.train.lr_schedule == Schedule::Linear {
                say::note(
                    "  the learning rate now decays to 0 at the new `steps`, so it rises again from where it was",
                );
            }
        }
        if config.eval.every > config.updates() * config.batch_steps() as u64 {
            say::warning("eval.every is more than the run's steps, so there will be no evaluation");
        }
        config.replay_warnings().iter().for_each(say::warning);
        Ok(())
    }

    /// Once the first actor has made its environments.
    pub fn start(
        self,
        job: &Job,
        resources: &Resources,
        spaces: &Spaces,
        mut details: Details,
    ) -> Result<(Box<dyn Algorithm>, State)> {
        let config = &job.config;
        let directory = self.origin.workplace(job.is_service());
        let network = Arc::new((resources.network)(config, spaces, self.origin.rules, directory.as_deref())?);
        if let Some(encoder) = &network.encoder {
            if let Source::Policy(policy) | Source::Checkpoint(Checkpoint { policy, .. }) = &self.source {
                encoder.check_against(policy)?;
            }
            details.code.extend(encoder.code.clone());
        }
        review(job, &network, &details)?;
        let origin = Origin { details, ..self.origin };
        let ours = |policy| Policy {
            network: network.clone(),
            config: config.to_stored_toml(),
            score: None,
            origin,
            ..policy
        };
        let policy = match self.source {
            Source::Nothing => Policy::untrained(network.clone(), config.seed, config.normalize.observations),
            Source::Policy(policy) => Policy { step: Some(0), ..policy },
            Source::Checkpoint(Checkpoint { policy, progress, versions, snapshots, parts }) => {
                let mut algorithm = troupe_algorithms::make(config, ours(policy), resources.engine)?;
                algorithm.restore(&parts, progress.gradient_steps)?;
                return Ok((algorithm, State { progress, versions, snapshots }));
            }
        };
        let algorithm = troupe_algorithms::make(config, ours(policy), resources.engine)?;
        job.folder.set_best_aside()?;
        let state = State::new(&algorithm.policy(), config);
        Ok((algorithm, state))
    }
}

/// Refuses a run that cannot fit, and says what was assumed and which settings have no effect.
fn review(Job { config, placement, .. }: &Job, network: &Network, details: &Details) -> Result<()> {
    let learner = placement.learner().expect("a placement has a learner");
    let neighbours = placement.ranks.iter().filter(|member| member.host == learner.host).count() - 1;
    budget::check(config, Some(network), neighbours)?;
    say::note(format_args!("{}; {} parameters", network.spaces, network.len()));
    network.notes().iter().for_each(say::note);
    let circumstances = Circumstances {
        has_images: network.inputs.images().next().is_some(),
        has_real_actions: network.actions.reals() > 0,
        is_on_gpu: learner.gpu_uuid.is_some(),
        is_python: !details.is_in_rust,
    };
    config.unused(&circumstances).iter().for_each(say::warning);
    Ok(())
}
