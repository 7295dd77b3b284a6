//! What one on-policy algorithm has that another has not.

use troupe_common::config::Schedule;
use troupe_graph::Var;
use troupe_policy::Distribution;

/// Both methods are called once, when the run starts. Their formulas then run on every device.
pub trait Objective {
    /// `None` if the loss needs no values.
    fn estimate(&self, step: &Step) -> Option<Estimate>;

    fn loss(&self, sample: &Sample) -> Loss;
}

/// A step of a rollout, under the weights that the update starts from.
pub struct Step {
    pub reward: Var,
    pub value: Var,
    /// Of the observation that the step led to, even where the episode was cut off there. 0 where it terminated.
    pub next_value: Var,
    /// 0 where the step ended its episode, and else 1.
    pub goes_on: Var,
    /// The learner's probability of the action, over the actor's.
    pub ratio: Var,
    /// The same for the next step, where there is one.
    pub next_ratio: Var,
}

pub struct Estimate {
    pub advantage: Var,
    /// What the value is to learn.
    pub target: Var,
}

/// A step in a minibatch.
pub struct Sample {
    /// These two are the network's outputs now, and carry the gradient.
    pub policy: Distribution,
    pub value: Var,
    pub action: Var,
    /// Under the policy that took the action.
    pub old_log_prob: Var,
    /// Before the update.
    pub old_value: Var,
    /// With `normalize.advantages`, its minibatch's have a mean of 0 and a standard deviation of 1.
    pub advantage: Var,
    pub target: Var,
    /// The share of the run's steps that are yet to come.
    pub remaining: Var,
}

impl Sample {
    /// `ln(π(a|s) / π_old(a|s))`. A ratio past e²⁰ says no more than one of e²⁰, and could overflow.
    pub fn log_ratio(&self) -> Var {
        (self.policy.log_prob(self.action) - self.old_log_prob).clamp(-60.0, 20.0)
    }

    /// A setting that began the run as `initial`.
    pub fn scheduled(&self, initial: f64, schedule: Schedule) -> Var {
        match schedule {
            Schedule::Constant => initial.into(),
            Schedule::Linear => initial * self.remaining,
        }
    }
}

pub struct Loss {
    /// Its mean over a minibatch is what Adam descends.
    pub total: Var,
    /// Each one's mean over the update is reported under its name.
    pub metrics: Vec<(&'static str, Var)>,
    pub stop: Option<Stop>,
}

/// Ends an update at the minibatch whose mean of a metric is above this. The first step is always taken, since
/// with a lag the policies differ before it.
pub struct Stop {
    pub metric: &'static str,
    pub above: f64,
}
