//! What actors do in training, beyond playing the policy. A policy file has none of it.

use serde::{Deserialize, Serialize};
use troupe_common::trajectory::Extras;

use crate::StoredHead;

/// A chance of a random action that falls from `start` to `end` over so many steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epsilon {
    pub start: f64,
    pub end: f64,
    pub steps: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Behaviour {
    /// The run's first so many steps are random.
    pub random_steps: u64,
    /// The head's own sampling has its `end`.
    pub epsilon: Option<Epsilon>,
    pub extras: Extras,
}

impl Behaviour {
    /// At this step of the run.
    pub fn epsilon(&self, step: u64) -> Option<f64> {
        let Epsilon { start, end, steps } = self.epsilon?;
        Some(if step < self.random_steps { 1.0 } else { start + (end - start) * (step as f64 / steps).min(1.0) })
    }

    /// The chance of a random action at this step of the run, beyond the head's own sampling.
    pub fn chance_to_explore(&self, step: u64) -> f64 {
        match self.epsilon.zip(self.epsilon(step)) {
            _ if step < self.random_steps => 1.0,
            Some((Epsilon { end, .. }, now)) => (now - end) / (1.0 - end),
            None => 0.0,
        }
    }
}

/// What an actor is sent for each policy, before any weights.
pub type Briefing = Vec<(StoredHead, Behaviour)>;
