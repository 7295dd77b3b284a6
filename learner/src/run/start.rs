//! What a run starts from: nothing, another run's policy, or its own checkpoint.

use std::sync::Arc;

use anyhow::Result;
use troupe_common::config::{Config, Schedule};
use troupe_common::lineup::Lineup;
use troupe_common::origin::{self, Details, Origin};
use troupe_common::parts::Parts;
use troupe_common::{say, seed};
use troupe_policy::{Blueprint, Network, Policies, Policy, circumstances};
use troupe_runs::{Checkpoint, open_policy};

use super::algorithms::Algorithms;
use super::state::State;
use crate::dispatch::Expected;
use crate::{Job, Resources, budget};

#[allow(clippy::large_enum_variant, reason = "a learner has one")]
enum Source {
    Nothing,
    Policy(Policies),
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
            Source::Policy(policies) => {
                Origin::under(policies.first().origin.rules, policies.first().origin.details.read_by)
            }
            Source::Checkpoint(checkpoint) => checkpoint.policies.first().origin.clone(),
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
            Source::Checkpoint(checkpoint) => Some((&checkpoint.policies, "the checkpoint")),
        };
        Expected {
            lineup: known.map(|(policies, name)| ((*policies.lineup).clone(), name.into())),
            origin: self.origin.clone(),
        }
    }

    pub fn announce(&self, config: &Config) -> Result<()> {
        if let Some(Checkpoint { policies, progress, .. }) = self.checkpoint() {
            let before = Config::from_toml(&policies.first().config, "the checkpoint's config")?;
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
        config.warnings().iter().for_each(say::warning);
        Ok(())
    }

    /// Once the spaces are known. It also gives what a checkpoint has beside the policies.
    pub fn start(
        self,
        job: &Job,
        resources: &Resources,
        lineup: Lineup,
        mut details: Details,
    ) -> Result<(Algorithms, State, Parts)> {
        let config = &job.config;
        let directory = self.origin.workplace(job.is_service());
        let networks =
            troupe_policy::networks(resources.network, config, &lineup, self.origin.rules, directory.as_deref())?;
        let stored = match &self.source {
            Source::Nothing => &[][..],
            Source::Policy(policies) | Source::Checkpoint(Checkpoint { policies, .. }) => &policies.each,
        };
        for (position, encoder) in networks.iter().enumerate().filter_map(|(at, own)| Some((at, own.encoder.as_ref()?)))
        {
            stored.get(position).map(|policy| encoder.check_against(policy)).transpose()?;
            details.code.extend(encoder.code.clone());
        }
        review(job, &lineup, &networks, &details)?;
        let origin = Origin { details, ..self.origin };
        let policy = |(position, network): (usize, &Arc<Network>)| {
            let untrained = || {
                Policy::untrained(network.clone(), seed::policy(config.seed, position), config.normalize.observations)
            };
            let policy = stored.get(position).map_or_else(untrained, Policy::clone);
            Policy {
                network: network.clone(),
                config: config.to_stored_toml(),
                score: None,
                origin: origin.clone(),
                ..policy
            }
        };
        let policies = Policies { lineup: lineup.into(), each: networks.iter().enumerate().map(policy).collect() };
        if let Source::Checkpoint(Checkpoint { progress, versions, opponents, snapshots, parts, .. }) = self.source {
            let mut algorithms = Algorithms::new(config, policies, resources.engine)?;
            algorithms.restore(&parts, progress.gradient_steps)?;
            return Ok((algorithms, State::resumed(progress, versions, opponents, snapshots), parts));
        }
        let algorithms =
            Algorithms::new(config, policies.map(|own| Policy { step: Some(0), ..own }), resources.engine)?;
        job.folder.set_best_aside()?;
        let state = State::new(&algorithms.policies(), config);
        Ok((algorithms, state, Parts::default()))
    }
}

/// Refuses a run that cannot fit, and says what was assumed and which settings have no effect.
fn review(
    Job { config, placement, .. }: &Job,
    lineup: &Lineup,
    networks: &[Arc<Network>],
    details: &Details,
) -> Result<()> {
    let learner = placement.learner().expect("a placement has a learner");
    let neighbours = placement.ranks.iter().filter(|member| member.host == learner.host).count() - 1;
    budget::check(config, Some((lineup, networks)), neighbours)?;
    for (policy, network) in networks.iter().enumerate() {
        say::note(format_args!("{}{}; {} parameters", lineup.label(policy), network.spaces, network.len()));
        network.notes().iter().for_each(say::note);
    }
    config
        .unused(&circumstances(networks, learner.gpu_uuid.is_some(), !details.is_in_rust))
        .iter()
        .for_each(say::warning);
    Ok(())
}
