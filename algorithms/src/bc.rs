//! Behaviour cloning (Pomerleau, 1988): the demonstrated actions are made as likely as they can be.

use crate::on_policy::{Estimate, Loss, Objective, Sample, Step};

pub struct Cloning;

impl Objective for Cloning {
    fn estimate(&self, _: &Step) -> Option<Estimate> {
        None
    }

    fn loss(&self, sample: &Sample) -> Loss {
        let loss = -sample.policy.log_prob(sample.action);
        Loss { total: loss, metrics: vec![("policy_loss", loss), ("entropy", sample.policy.entropy())], stop: None }
    }
}
