//! Proximal policy optimisation (Schulman et al., 2017).
//!
//! An update estimates each step's advantage once. Then, for `train.epochs` passes over the rollout in shuffled
//! minibatches, Adam descends the mean of the loss. A [`Var`] is one number for each step.

use troupe_common::config::Train;
use troupe_graph::Var;

use crate::on_policy::{Estimate, Loss, Objective, Sample, Step, Stop};

pub struct Ppo<'a>(pub &'a Train);

impl Objective for Ppo<'_> {
    fn estimate(&self, step: &Step) -> Option<Estimate> {
        Some(gae(step, self.0.gamma, self.0.lambda))
    }

    fn loss(&self, sample: &Sample) -> Loss {
        let Self(train) = self;
        let clip = sample.scheduled(train.clip, train.clip_schedule);
        let ratio = sample.log_ratio().exp();
        let advantage = sample.advantage;

        let policy_loss = -(ratio * advantage).min(ratio.clamp(1.0 - clip, 1.0 + clip) * advantage);
        actor_critic(train, sample, policy_loss, (ratio - 1.0).abs().is_above(clip))
    }
}

/// Generalised advantage estimates (Schulman et al., 2016):
/// `A[t] = δ[t] + γλ A[t+1]` within an episode, where `δ[t] = r[t] + γ V(s[t+1]) − V(s[t])`.
pub fn gae(step: &Step, gamma: f64, lambda: f64) -> Estimate {
    let delta = step.reward + gamma * step.next_value - step.value;
    let advantage = delta.discounted_sum(gamma * lambda * step.goes_on);
    Estimate { advantage, target: step.value + advantage }
}

/// The whole loss, from the policy's part of it.
pub(crate) fn actor_critic(train: &Train, sample: &Sample, policy_loss: Var, is_clipped: Var) -> Loss {
    let value_loss = value_loss(sample, train.value_clip);
    let entropy = sample.policy.entropy();
    // An estimate of KL(old policy ‖ policy) that is never negative (Schulman, 2020).
    let kl = sample.log_ratio().exp() - 1.0 - sample.log_ratio();
    Loss {
        total: policy_loss + train.value_coef * value_loss - train.entropy * entropy,
        stop: train.target_kl.map(|target| Stop { metric: "approx_kl", above: 1.5 * target }),
        metrics: vec![
            ("policy_loss", policy_loss),
            ("value_loss", value_loss),
            ("entropy", entropy),
            ("approx_kl", kl),
            ("clip_fraction", is_clipped),
        ],
    }
}

/// The squared error. With `clip`, a value that has moved that far towards its target gains nothing by going on.
fn value_loss(sample: &Sample, clip: Option<f64>) -> Var {
    let error = (sample.value - sample.target).square();
    let Some(clip) = clip else { return error };
    let held = sample.old_value + (sample.value - sample.old_value).clamp(-clip, clip);
    error.max((held - sample.target).square())
}
