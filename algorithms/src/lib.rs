//! The learning algorithms, each as its formulas, and what they share.
//!
//! This crate knows nothing of devices, the wire or files.

mod appo;
mod bc;
mod dqn;
mod impala;
mod off_policy;
pub mod on_policy;
pub mod ppo;
mod replay;
mod rewards;
mod sac;
mod store;
mod td3;
pub mod trial;

use std::ops::Range;

use anyhow::Result;
use troupe_common::config::{self, Config};
use troupe_common::metrics::Metrics;
use troupe_common::parts::Parts;
use troupe_common::trajectory::Trajectory;
use troupe_policy::{MakeEngine, Policy, Scaling};

use self::off_policy::OffPolicy;
use self::on_policy::OnPolicy;
pub use self::replay::transition_bytes;
pub use self::store::{Packed, Packer};

/// One group's rollout, as an update gets it.
pub struct Rollout<'a> {
    /// Its slots, among all of the policy's.
    pub slots: Range<usize>,
    /// Whether their episodes were started again since their last rollout.
    pub is_restarted: bool,
    /// The normaliser that its actor had.
    pub scaling: &'a Scaling,
    pub trajectory: &'a Trajectory,
    /// What the algorithm's [`Packer`] made of it.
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

/// All that the learner's loop knows of learning.
pub trait Algorithm {
    /// Trajectories can be packed on any thread, as they arrive.
    fn packer(&self) -> Packer;

    /// After an error, [`Algorithm::policy`] is as it was before, and nothing else may be called.
    fn update(&mut self, batch: &[Rollout], at: Clock) -> Result<Metrics>;

    fn policy(&self) -> Policy;

    fn gradient_steps(&self) -> u64;

    /// What a transition takes on average in its replay buffer, once enough are there to tell.
    fn transition_bytes(&self) -> Option<f64> {
        None
    }

    /// Adds all that a resume needs, but for the policy and the count of gradient steps.
    fn save(&self, parts: &mut Parts) -> Result<()>;

    /// For a run that starts from another's policy: takes the critics from that run's checkpoint, if they are apart from it.
    fn inherit(&mut self, _parts: &Parts) -> Result<()> {
        Ok(())
    }

    fn restore(&mut self, parts: &Parts, gradient_steps: u64) -> Result<()>;
}

/// The config's algorithm, starting from this policy.
pub fn make(config: &Config, policy: Policy, slots: Slots, engine: MakeEngine) -> Result<Box<dyn Algorithm>> {
    let train = &config.train;
    Ok(match config.algo {
        config::Algorithm::Ppo => Box::new(OnPolicy::new(&ppo::Ppo(train), config, policy, slots, engine)?),
        config::Algorithm::Appo => Box::new(OnPolicy::new(&appo::Appo(train), config, policy, slots, engine)?),
        config::Algorithm::Impala => Box::new(OnPolicy::new(&impala::Impala(train), config, policy, slots, engine)?),
        config::Algorithm::Sac => Box::new(OffPolicy::new(sac::sac, config, policy, slots, engine)?),
        config::Algorithm::Td3 => Box::new(OffPolicy::new(td3::td3, config, policy, slots, engine)?),
        config::Algorithm::Dqn => Box::new(OffPolicy::new(dqn::dqn, config, policy, slots, engine)?),
        config::Algorithm::Bc => Box::new(OnPolicy::new(&bc::Cloning, config, policy, slots, engine)?),
    })
}
