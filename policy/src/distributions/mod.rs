//! A type for each distribution over actions, as formulas on a policy's outputs.

mod action_values;
mod continuous;
mod stochastic;

use serde::{Deserialize, Serialize};

pub use self::action_values::ActionValues;
pub use self::continuous::{Deterministic, SquashedGaussian};
pub use self::stochastic::Stochastic;

const HALF_LN_TAU: f64 = 0.918_938_533_204_672_7;
/// The logit or the value of an illegal choice. It is finite, so that a probability of 0 times it is 0.
const NEVER: f64 = -1e20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Noise {
    Normal,
    /// Between 0 and 1, and never either.
    Uniform,
}

/// Gives so many columns of fresh noise.
pub type Draw<'a> = &'a mut dyn FnMut(Noise, usize) -> troupe_graph::Var;
