//! What the learner itself keeps of a run between two updates. The algorithm has the rest.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use troupe_common::config::{Config, Lag};
use troupe_common::trajectory::{Episode, WeightsVersion};
use troupe_graph::Later;
use troupe_policy::{Policy, Scaling};
use troupe_proto::Weights;
use troupe_runs::{Progress, Version};

use crate::dispatch::Delivered;

pub struct State {
    pub progress: Progress,
    /// The versions that a trajectory may still name, oldest first.
    pub versions: VecDeque<Arc<Version>>,
    /// Each group's snapshot after the last batch.
    pub snapshots: Vec<Bytes>,
}

/// By step and then by environment, so that the order does not depend on the groups.
fn episodes<'a>(config: &Config, delivered: &'a [Delivered]) -> Vec<&'a Episode> {
    let mut all = Vec::new();
    for Delivered { group, trajectory: t, .. } in delivered {
        let envs = config.groups().members(*group).len();
        all.extend((0..t.rewards.len()).filter(|&at| t.ends(at)).map(|at| at / envs).zip(&t.episodes));
    }
    all.sort_by_key(|(step, _)| *step);
    all.into_iter().map(|(_, episode)| episode).collect()
}

impl State {
    pub fn new(policy: &Policy, config: &Config) -> Self {
        let snapshots = vec![Bytes::new(); config.groups().count()];
        let mut state = Self { progress: Progress::default(), versions: VecDeque::new(), snapshots };
        state.add_version(config, policy);
        state
    }

    pub fn scaling(&self, number: WeightsVersion) -> &Scaling {
        &self.versions[(number.0 - self.versions[0].number.0) as usize].scaling
    }

    pub fn newest(&self) -> Arc<Version> {
        self.versions.back().expect("there is always one").clone()
    }

    /// Counts a batch that `policy` has just been trained on.
    pub fn advance(&mut self, config: &Config, delivered: &[Delivered], policy: &Policy) {
        let progress = &mut self.progress;
        for part in delivered {
            let steps = part.trajectory.rewards.len() as u64;
            *progress.actors.entry(part.actor.to_string()).or_default() += steps;
            progress.steps += steps;
            progress.restarts += part.restarts;
            self.snapshots[part.group.0] = part.trajectory.snapshot.clone();
        }
        progress.updates += 1;
        progress.add_episodes(&episodes(config, delivered));
        self.add_version(config, policy);
    }

    /// It is encoded once for all actors, by the first thread that wants it.
    fn add_version(&mut self, config: &Config, policy: &Policy) {
        let kept = match config.lag {
            Lag::Fixed(lag) => lag,
            Lag::Free => {
                if let Some(last) = self.versions.back_mut() {
                    *last = Arc::new(Version { number: last.number, scaling: last.scaling.clone(), encoded: None });
                }
                config.max_lag
            }
        };
        self.versions.drain(..self.versions.len().saturating_sub(kept as usize));
        let number = WeightsVersion(self.progress.updates);
        let scaling = policy.scaling();
        let Scaling { mean, scale } = scaling.clone();
        let parameters = policy.parameters.clone();
        let encoded = Later::new(move || Ok(Weights::encode(number, parameters.get()?, &mean, &scale)));
        self.versions.push_back(Arc::new(Version { number, scaling, encoded: Some(encoded) }));
    }
}
