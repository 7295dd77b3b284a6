//! How far a run has come.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use troupe_common::calls::Call;
use troupe_common::trajectory::Episode;

use crate::Scores;

/// Episodes that returns are averaged over.
const WINDOW: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub updates: u64,
    pub steps: u64,
    pub episodes: u64,
    #[serde(rename = "adam_steps")]
    pub gradient_steps: u64,
    pub seconds: f64,
    pub restarts: u64,
    pub dropped: u64,
    pub window: VecDeque<Episode>,
    /// Trained steps, by the actor that took them.
    pub actors: BTreeMap<String, u64>,
    #[serde(default)]
    pub calls: Vec<Call>,
    #[serde(default)]
    pub level: Option<Level>,
    /// Those of them that come only now and then.
    #[serde(default)]
    pub scores: Scores,
}

/// Where a curriculum is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Level {
    /// Among `curriculum.levels`.
    pub position: usize,
    /// That of the call which set it, among all of the run's.
    pub call: usize,
    /// By group, the steps that each environment has had on it.
    pub steps: BTreeMap<usize, u64>,
    /// Those that were played wholly on it.
    pub episodes: u64,
    /// The metric's name, and its value in the last of those.
    pub metric: String,
    pub values: VecDeque<f64>,
}

impl Progress {
    /// Counts episodes, in the order that they ended.
    pub fn add_episodes(&mut self, episodes: &[&Episode]) {
        self.episodes += episodes.len() as u64;
        self.window.extend(episodes[episodes.len().saturating_sub(WINDOW)..].iter().copied().cloned());
        self.window.drain(..self.window.len().saturating_sub(WINDOW));
    }

    pub fn mean(&self, of: impl Fn(&Episode) -> f64) -> Option<f64> {
        (!self.window.is_empty()).then(|| self.window.iter().map(of).sum::<f64>() / self.window.len() as f64)
    }

    pub fn reaches(&self, target: f64) -> bool {
        let is_one_level = self.level.as_ref().is_none_or(|level| level.episodes >= WINDOW as u64);
        is_one_level && self.window.len() == WINDOW && self.mean(|episode| episode.score) >= Some(target)
    }
}
