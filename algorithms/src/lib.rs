//! The built-in algorithms, each as a recipe in a file of its own, and the trainer that runs any recipe.
//!
//! This crate knows nothing of devices, the wire or files.

pub mod appo;
pub mod bc;
pub mod csac;
pub mod dqn;
pub mod impala;
pub mod ppo;
mod replay;
mod rewards;
pub mod sac;
mod store;
pub mod td3;
mod trainer;
pub mod trial;

use std::ops::Range;

use anyhow::Result;
use troupe_common::config::Config;
use troupe_common::trajectory::Trajectory;
use troupe_policy::Scaling;
use troupe_recipe::Recipe;

pub use self::replay::transition_bytes;
pub use self::store::{Packed, Packer};
pub use self::trainer::Trainer;

type Declare = fn(&mut Recipe) -> Result<()>;

/// Each also has a line in `common/src/config/families.rs`.
const BUILT_IN: [(&str, Declare); 8] = [
    ("ppo", ppo::ppo),
    ("appo", appo::appo),
    ("impala", impala::impala),
    ("sac", sac::sac),
    ("csac", csac::csac),
    ("td3", td3::td3),
    ("dqn", dqn::dqn),
    ("bc", bc::bc),
];

pub fn built_in(name: &str) -> Option<Declare> {
    BUILT_IN.into_iter().find(|(known, _)| *known == name).map(|(_, declare)| declare)
}

/// One group's rollout, as an update gets it.
pub struct Rollout<'a> {
    /// Its slots, among all of the policy's.
    pub slots: Range<usize>,
    /// Whether their episodes were started again since their last rollout.
    pub is_restarted: bool,
    /// The normaliser that its actor had.
    pub scaling: &'a Scaling,
    pub trajectory: &'a Trajectory,
    /// What the trainer's [`Packer`] made of it.
    pub packed: &'a Packed,
}

/// The agents that a policy plays, over all environments.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub count: usize,
    /// Whether one may have fewer steps than a rollout's length.
    pub has_gaps: bool,
}

impl Slots {
    /// One for each environment, with a step at every step.
    pub fn plain(config: &Config) -> Self {
        Self { count: config.envs, has_gaps: false }
    }
}

/// How far a run is, before an update.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock {
    pub updates: u64,
    pub steps: u64,
    /// With those of the update's batch.
    pub steps_after: u64,
}
