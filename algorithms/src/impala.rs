//! IMPALA (Espeholt et al., 2018): a policy gradient that V-trace corrects for the actors' older weights.

use troupe_common::config::Train;

use crate::on_policy::{Estimate, Loss, Objective, Sample, Step};
use crate::ppo::actor_critic;

pub struct Impala<'a>(pub &'a Train);

impl Objective for Impala<'_> {
    fn estimate(&self, step: &Step) -> Option<Estimate> {
        Some(vtrace(step, self.0.gamma, self.0.lambda))
    }

    fn loss(&self, sample: &Sample) -> Loss {
        let ratio = sample.log_ratio().exp().detach();
        let policy_loss = -ratio.min(1.0) * sample.advantage * sample.policy.log_prob(sample.action);
        actor_critic(self.0, sample, policy_loss, ratio.is_above(1.0))
    }
}

/// V-trace with both thresholds at 1: `A[t] = δ[t] + γλ ρ[t+1] A[t+1]` within an episode, and the target is
/// `V(s[t]) + ρ[t] A[t]`, where `ρ = min(ratio, 1)`.
///
/// An advantage is not yet weighted by its own step's ratio: the loss does that. With ratios of 1 this is GAE.
pub fn vtrace(step: &Step, gamma: f64, lambda: f64) -> Estimate {
    let delta = step.reward + gamma * step.next_value - step.value;
    let advantage = delta.discounted_sum(gamma * lambda * step.goes_on * step.next_ratio.min(1.0));
    Estimate { advantage, target: step.value + step.ratio.min(1.0) * advantage }
}
