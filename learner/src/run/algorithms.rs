//! An algorithm for each of a run's policies, which learn side by side from the same rollouts.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use troupe_algorithms::{Algorithm, Clock, Packer, Rollout, Slots};
use troupe_common::config::Config;
use troupe_common::lineup::Lineup;
use troupe_common::metrics::Metrics;
use troupe_common::parts::Parts;
use troupe_common::seed;
use troupe_policy::{MakeEngine, Policies};

use super::state::State;
use crate::dispatch::Delivered;

/// With several policies, each one's count in a checkpoint.
const GRADIENT_STEPS: &str = "gradient_steps";

pub(super) struct Algorithms {
    pub lineup: Arc<Lineup>,
    each: Vec<Box<dyn Algorithm>>,
    /// Those that the run's steps have shown to change actions or observations.
    pub wrappers: BTreeSet<String>,
}

fn prefix(position: usize) -> String {
    format!("policy.{position}.")
}

impl Algorithms {
    pub fn new(config: &Config, Policies { lineup, each }: Policies, engine: MakeEngine) -> Result<Self> {
        let algorithm = |(position, policy)| {
            let has_gaps = lineup.has_gaps(config) && !config.clones();
            let slots = Slots { count: config.envs * lineup.members(position).len(), has_gaps };
            let own = Config { seed: seed::policy(config.seed, position), ..config.clone() };
            troupe_algorithms::make(&own, policy, slots, engine)
        };
        let each = each.into_iter().enumerate().map(algorithm).collect::<Result<_>>()?;
        Ok(Self { lineup, each, wrappers: BTreeSet::new() })
    }

    pub fn policies(&self) -> Policies {
        let mut each: Vec<_> = self.each.iter().map(|own| own.policy()).collect();
        for wrappers in each.iter_mut().filter_map(|policy| policy.origin.details.wrappers.as_mut()) {
            wrappers.extend(self.wrappers.iter().cloned());
        }
        Policies { lineup: self.lineup.clone(), each }
    }

    pub fn packers(&self) -> Vec<Packer> {
        self.each.iter().map(|own| own.packer()).collect()
    }

    pub fn gradient_steps(&self) -> u64 {
        self.each.iter().map(|own| own.gradient_steps()).sum()
    }

    /// Each policy's agents and what one of its transitions takes, once that is known.
    pub fn transition_bytes(&self) -> Option<Vec<(usize, f64)>> {
        let sized = |(policy, own): (usize, &dyn Algorithm)| {
            own.transition_bytes().map(|bytes| (self.lineup.members(policy).len(), bytes))
        };
        self.each.iter().map(AsRef::as_ref).enumerate().map(sized).collect()
    }

    /// Gives each policy's metrics.
    pub fn update(&mut self, delivered: &[Delivered], state: &State, at: Clock) -> Result<Vec<Metrics>> {
        let mut all = Vec::new();
        for (policy, algorithm) in self.each.iter_mut().enumerate() {
            let agents = self.lineup.members(policy).len();
            let mut rollouts = Vec::new();
            for part in delivered {
                rollouts.push(Rollout {
                    slots: part.envs.start * agents..part.envs.end * agents,
                    is_restarted: part.restarts > 0,
                    scaling: &state.version(part.version).scalings[policy],
                    trajectory: part.trajectory.of_policy(policy),
                    packed: &part.packed.get()?[policy],
                });
            }
            let updated = algorithm.update(&rollouts, at);
            let name = || format!("policy `{}`", self.lineup.policies[policy].0);
            all.push(if self.lineup.is_multi_agent() { updated.with_context(name) } else { updated }?);
        }
        Ok(all)
    }

    pub fn save(&self, parts: &mut Parts) -> Result<()> {
        if let [only] = &self.each[..] {
            return only.save(parts);
        }
        for (position, algorithm) in self.each.iter().enumerate() {
            let mut own = Parts::default();
            own.put(GRADIENT_STEPS, algorithm.gradient_steps().to_string());
            algorithm.save(&mut own)?;
            parts.nest(&prefix(position), own);
        }
        Ok(())
    }

    pub fn inherit(&mut self, parts: &Parts) -> Result<()> {
        if let [only] = &mut self.each[..] {
            return only.inherit(parts);
        }
        self.each.iter_mut().enumerate().try_for_each(|(position, own)| own.inherit(&parts.nested(&prefix(position))))
    }

    pub fn restore(&mut self, parts: &Parts, gradient_steps: u64) -> Result<()> {
        if let [only] = &mut self.each[..] {
            return only.restore(parts, gradient_steps);
        }
        self.each.iter_mut().enumerate().try_for_each(|(position, algorithm)| {
            let mut own = parts.nested(&prefix(position));
            let steps = serde_json::from_slice(&own.take(GRADIENT_STEPS)?)?;
            algorithm.restore(&own, steps)
        })
    }
}
