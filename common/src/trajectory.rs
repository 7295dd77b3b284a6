//! What one group of environments did in one rollout.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::actions::ActionLayout;
use crate::space::{ObservationCheck, Spaces};

/// The number of updates behind a set of weights.
pub type WeightsVersion = u64;

/// A fixed run of environments, which is leased, stepped and trained on as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub usize);

/// How a run's environments are cut into groups. Only the last may be smaller.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub envs: usize,
    pub size: usize,
}

impl Groups {
    pub fn count(self) -> usize {
        self.envs.div_ceil(self.size)
    }

    /// The indices of a group's environments.
    pub fn members(self, group: GroupId) -> Range<usize> {
        group.0 * self.size..self.envs.min((group.0 + 1) * self.size)
    }
}

/// A finished episode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Episode {
    /// The sum of its raw rewards.
    pub score: f64,
    pub length: u64,
    /// The numbers in its last `info`.
    pub info: Vec<(String, f64)>,
}

/// Where an actor's time went, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ActorTime {
    pub environment: f32,
    pub inference: f32,
}

/// Arrays are time-major: `[step][environment][…]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trajectory {
    /// Raw rows, for each step and then the observation after the last.
    pub observations: Bytes,
    /// The policy's samples, before scaling and clipping.
    pub actions: Vec<f32>,
    pub log_probs: Vec<f32>,
    pub rewards: Vec<f32>,
    pub terminated: Vec<u8>,
    pub truncated: Vec<u8>,
    /// The last observation of each episode that was truncated and not terminated, in step order.
    pub cut_observations: Bytes,
    pub masks: Vec<u8>,
    /// Each environment's memory before the first step.
    pub first_states: Vec<f32>,
    /// The memory that goes with each cut observation.
    pub cut_states: Vec<f32>,
    /// Each environment's memory after the last step.
    pub last_states: Vec<f32>,
    /// One for each step that ended an episode, in step order.
    pub episodes: Vec<Episode>,
    /// All that another actor needs to carry the group on. Empty if its environments cannot be saved.
    pub snapshot: Bytes,
    pub time: ActorTime,
}

impl Trajectory {
    /// Whether the step at flat position `at` was its episode's last.
    #[inline]
    pub fn ends(&self, at: usize) -> bool {
        self.terminated[at] | self.truncated[at] != 0
    }

    /// Whether that episode could have gone on, so that its last observation has a value.
    #[inline]
    pub fn is_cut(&self, at: usize) -> bool {
        self.truncated[at] != 0 && self.terminated[at] == 0
    }
}

/// What every trajectory of a run must look like.
pub struct TrajectoryShape {
    pub length: usize,
    pub row_bytes: usize,
    pub state_width: usize,
    pub actions: ActionLayout,
    observations: ObservationCheck,
}

impl TrajectoryShape {
    /// Room for one episode's record, with its `info` numbers.
    const EPISODE_BYTES: usize = 8 << 10;
    /// Room for one environment's own part of a snapshot.
    pub const SNAPSHOT_BYTES: usize = 1 << 20;

    pub fn new(spaces: &Spaces, length: usize, state_width: usize) -> Self {
        Self {
            length,
            row_bytes: spaces.observation.row_bytes(),
            state_width,
            actions: ActionLayout::new(spaces),
            observations: ObservationCheck::new(&spaces.observation),
        }
    }

    /// The size of a trajectory of `envs` environments in which no episode ends.
    pub fn usual_bytes(&self, envs: usize) -> usize {
        let step = self.row_bytes + 4 * self.actions.width() + self.actions.mask_width + 10;
        envs * ((self.length + 1) * step + 8 * self.state_width)
    }

    /// A size that no honest trajectory of `envs` environments exceeds.
    pub fn most_bytes(&self, envs: usize) -> usize {
        let ending = self.row_bytes + 4 * self.state_width + Self::EPISODE_BYTES;
        self.usual_bytes(envs) + envs * ((self.length + 1) * ending + Self::SNAPSHOT_BYTES)
    }

    /// An error unless the learner can train on `trajectory` with no further check.
    pub fn check(&self, trajectory: &Trajectory, envs: usize) -> Result<()> {
        let (t, steps) = (trajectory, self.length * envs);
        let expect = |field: &str, found: usize, wanted: usize| {
            ensure!(found == wanted, "`{field}` has {found} elements where {wanted} were expected");
            Ok(())
        };
        expect("terminated", t.terminated.len(), steps)?;
        expect("truncated", t.truncated.len(), steps)?;
        let cuts = (0..steps).filter(|&at| t.is_cut(at)).count();
        expect("episodes", t.episodes.len(), (0..steps).filter(|&at| t.ends(at)).count())?;
        expect("observations", t.observations.len(), (steps + envs) * self.row_bytes)?;
        expect("cut_observations", t.cut_observations.len(), cuts * self.row_bytes)?;
        expect("masks", t.masks.len(), steps * self.actions.mask_width)?;
        for (field, values, wanted) in [
            ("actions", &t.actions, steps * self.actions.width()),
            ("log_probs", &t.log_probs, steps),
            ("rewards", &t.rewards, steps),
            ("first_states", &t.first_states, envs * self.state_width),
            ("cut_states", &t.cut_states, cuts * self.state_width),
            ("last_states", &t.last_states, envs * self.state_width),
        ] {
            expect(field, values.len(), wanted)?;
            ensure!(values.iter().all(|x| x.is_finite()), "`{field}` holds a number that is not finite");
        }
        let finite = |episode: &Episode| episode.score.is_finite() && episode.info.iter().all(|(_, x)| x.is_finite());
        ensure!(t.episodes.iter().all(finite), "`episodes` holds a number that is not finite");
        let mask_width = self.actions.mask_width;
        for (at, action) in t.actions.chunks_exact(self.actions.width()).enumerate() {
            let legal = self.actions.allows(action, &t.masks[at * mask_width..][..mask_width]);
            ensure!(legal, "the action at step {} is outside its space or masked", at / envs);
        }
        let mut rows =
            t.observations.chunks_exact(self.row_bytes).chain(t.cut_observations.chunks_exact(self.row_bytes));
        rows.try_for_each(|row| self.observations.check(row)).context("an observation is unusable")
    }
}
