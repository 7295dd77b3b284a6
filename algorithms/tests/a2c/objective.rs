//! Advantage actor-critic (Mnih et al., 2016).

use troupe_algorithms::on_policy::{Estimate, Loss, Objective, Sample, Step};
use troupe_algorithms::ppo::gae;
use troupe_common::config::Train;

pub struct A2c<'a>(pub &'a Train);

impl Objective for A2c<'_> {
    fn estimate(&self, step: &Step) -> Option<Estimate> {
        Some(gae(step, self.0.gamma, self.0.lambda))
    }

    fn loss(&self, sample: &Sample) -> Loss {
        let policy_loss = -sample.policy.log_prob(sample.action) * sample.advantage;
        let value_loss = (sample.value - sample.target).square();
        let entropy = sample.policy.entropy();
        Loss {
            total: policy_loss + self.0.value_coef * value_loss - self.0.entropy * entropy,
            metrics: vec![("policy_loss", policy_loss), ("value_loss", value_loss), ("entropy", entropy)],
            stop: None,
        }
    }
}
