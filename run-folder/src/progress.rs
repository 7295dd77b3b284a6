//! How far a run has come.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use troupe_common::calls::Call;
use troupe_common::trajectory::Episode;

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
        self.window.len() == WINDOW && self.mean(|episode| episode.score) >= Some(target)
    }
}
