//! All that a run is at the edge between two updates, but for the optimiser's moments.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use troupe_common::config::{Config, Lag};
use troupe_common::trajectory::{Episode, WeightsVersion};
use troupe_policy::{Policy, Scaling};
use troupe_proto::Weights;

use crate::dispatch::Delivered;

/// Episodes that returns are averaged over.
const WINDOW: usize = 100;

/// One version of the weights, encoded once for all actors.
pub struct Version {
    pub number: WeightsVersion,
    pub scaling: Scaling,
    /// Empty once no actor can be asked to use it.
    pub encoded: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub updates: u64,
    pub steps: u64,
    pub episodes: u64,
    pub adam_steps: u64,
    pub seconds: f64,
    pub restarts: u64,
    pub dropped: u64,
    pub window: VecDeque<Episode>,
    /// Trained steps, by the actor that took them.
    pub actors: BTreeMap<String, u64>,
}

impl Progress {
    pub fn mean(&self, of: impl Fn(&Episode) -> f64) -> Option<f64> {
        (!self.window.is_empty()).then(|| self.window.iter().map(of).sum::<f64>() / self.window.len() as f64)
    }

    pub fn reaches(&self, target: f64) -> bool {
        self.window.len() == WINDOW && self.mean(|episode| episode.score) >= Some(target)
    }
}

#[derive(Clone)]
pub struct State {
    pub policy: Policy,
    pub progress: Progress,
    /// The versions that a trajectory may still name, oldest first.
    pub versions: VecDeque<Arc<Version>>,
    /// Each environment's discounted return so far.
    pub running_returns: Vec<f32>,
    /// Each group's snapshot after the last batch.
    pub snapshots: Vec<Bytes>,
}

impl State {
    pub fn new(policy: Policy, config: &Config) -> Self {
        let (running_returns, snapshots) = (vec![0.0; config.envs], vec![Bytes::new(); config.groups().count()]);
        let mut state =
            Self { policy, progress: Progress::default(), versions: VecDeque::new(), running_returns, snapshots };
        state.add_version(config);
        state
    }

    pub fn version(&self, number: WeightsVersion) -> &Version {
        &self.versions[(number - self.versions[0].number) as usize]
    }

    /// Counts a batch that `policy` has just been trained on.
    pub fn advance(&mut self, config: &Config, delivered: &[Delivered], episodes: Vec<Episode>) {
        let progress = &mut self.progress;
        for part in delivered {
            let steps = part.trajectory.rewards.len() as u64;
            *progress.actors.entry(part.actor.to_string()).or_default() += steps;
            progress.steps += steps;
            progress.restarts += part.restarts;
            self.snapshots[part.group.0] = part.trajectory.snapshot.clone();
        }
        progress.updates += 1;
        self.policy.step = Some(progress.steps);
        progress.episodes += episodes.len() as u64;
        let surplus = episodes.len().saturating_sub(WINDOW);
        progress.window.extend(episodes.into_iter().skip(surplus));
        progress.window.drain(..progress.window.len().saturating_sub(WINDOW));
        self.add_version(config);
    }

    fn add_version(&mut self, config: &Config) {
        let (number, scaling) = (self.progress.updates, self.policy.scaling());
        let kept = match config.lag {
            Lag::Fixed(lag) => lag,
            Lag::Free => {
                if let Some(last) = self.versions.back_mut() {
                    *last =
                        Arc::new(Version { number: last.number, scaling: last.scaling.clone(), encoded: Bytes::new() });
                }
                config.max_lag
            }
        };
        self.versions.drain(..self.versions.len().saturating_sub(kept as usize));
        let encoded = Weights::encode(number, &self.policy.parameters, &scaling.mean, &scaling.scale);
        self.versions.push_back(Arc::new(Version { number, scaling, encoded }));
    }
}
