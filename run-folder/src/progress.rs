//! How far a run has come.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use troupe_common::calls::Call;
use troupe_common::trajectory::Episode;

use crate::{Outcome, Scores};

/// Episodes that returns are averaged over.
const WINDOW: usize = 100;
/// Crashes count against the last so many episodes, of which they may be one in twenty.
const CRASH_WINDOW: u64 = 200;
const EPISODES_FOR_A_CRASH: u64 = 20;
/// Fewer crashes than this are taken for chance, and so is their share of fewer episodes, until the run ends.
const FEWEST_CRASHES: u64 = 3;
const FEWEST_EPISODES: u64 = 50;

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
    /// Episodes that a fault of their environment has ended, and the count of whole episodes at each of the latest.
    #[serde(default)]
    pub crashes: u64,
    #[serde(default)]
    pub recent_crashes: VecDeque<u64>,
    /// Whether any episode has had `info["is_success"]`, and whether any has had a return other than 0.
    #[serde(default)]
    pub has_success_key: bool,
    #[serde(default)]
    pub has_nonzero_return: bool,
    #[serde(default)]
    pub owed: Option<Owed>,
    /// Each time that it had ended, and was then extended.
    #[serde(default)]
    pub extended_from: Vec<Ending>,
    /// How its learner has last computed, in words.
    #[serde(default)]
    pub arithmetic: Option<String>,
    /// What its GPU chose by timing, which a resume must not choose again.
    #[serde(default)]
    pub implicit_convolutions: Option<bool>,
}

/// The evaluation and the callback of the last update, where a stop cut them off. A resume begins with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owed {
    pub is_evaluated: bool,
    pub steps_before: u64,
    /// That update's line of metrics, so far.
    pub line: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub status: Outcome,
    pub steps: u64,
    pub return_mean: Option<f64>,
    pub weights_sha256: String,
    /// The file in the run's folder that keeps the policy.
    pub policy: String,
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
        self.has_success_key = self.has_success_key || episodes.iter().any(|own| own.info(Episode::SUCCESS).is_some());
        self.has_nonzero_return = self.has_nonzero_return || episodes.iter().any(|own| own.score.abs() > 1e-9);
        self.window.extend(episodes[episodes.len().saturating_sub(WINDOW)..].iter().copied().cloned());
        self.window.drain(..self.window.len().saturating_sub(WINDOW));
    }

    pub fn add_crashes(&mut self, count: u64) {
        self.crashes += count;
        self.recent_crashes.extend((0..count).map(|_| self.episodes));
        self.recent_crashes.retain(|&at| at + CRASH_WINDOW > self.episodes);
    }

    /// How many of how many recent episodes have crashed, if that is so many that the rest give a false mean.
    pub fn excess_crashes(&self, is_over: bool) -> Option<(u64, u64)> {
        let crashes = self.recent_crashes.len() as u64;
        let all = crashes + self.episodes.min(CRASH_WINDOW);
        let is_telling = crashes >= FEWEST_CRASHES && (is_over || all >= FEWEST_EPISODES);
        (is_telling && crashes * EPISODES_FOR_A_CRASH > all).then_some((crashes, all))
    }

    /// Each key of the window's `info`, with its mean and the share of the episodes that this is over.
    pub fn info(&self) -> BTreeMap<String, (f64, f64)> {
        let no_success =
            (self.has_success_key && !self.window.is_empty()).then(|| (Episode::SUCCESS.into(), (0.0, 1.0)));
        let found = Episode::info_means(self.window.iter()).map(|(name, mean, share)| (name, (mean, share)));
        no_success.into_iter().chain(found).collect()
    }

    pub fn mean(&self, of: impl Fn(&Episode) -> f64) -> Option<f64> {
        (!self.window.is_empty()).then(|| self.window.iter().map(of).sum::<f64>() / self.window.len() as f64)
    }

    pub fn reaches(&self, target: f64) -> bool {
        let is_one_level = self.level.as_ref().is_none_or(|level| level.episodes >= WINDOW as u64);
        is_one_level && self.window.len() == WINDOW && self.mean(|episode| episode.score) >= Some(target)
    }
}
