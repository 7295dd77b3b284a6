//! Asynchronous PPO, as in Sample Factory (Petrenko et al., 2020): PPO's loss on V-trace's advantages.

use troupe_common::config::Train;

use crate::impala::vtrace;
use crate::on_policy::{Estimate, Loss, Objective, Sample, Step};
use crate::ppo::Ppo;

pub struct Appo<'a>(pub &'a Train);

impl Objective for Appo<'_> {
    fn estimate(&self, step: &Step) -> Option<Estimate> {
        Some(vtrace(step, self.0.gamma, self.0.lambda))
    }

    fn loss(&self, sample: &Sample) -> Loss {
        Ppo(self.0).loss(sample)
    }
}
