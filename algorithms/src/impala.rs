//! IMPALA (Espeholt et al., 2018): a policy gradient that V-trace corrects for the actors' older weights.

use anyhow::Result;
use troupe_policy::Head;
use troupe_recipe::Recipe;
use troupe_recipe::library::{Ratio, vtrace};

use crate::ppo::{Sample, actor_critic_step, keep, valued};

pub fn impala(recipe: &mut Recipe) -> Result<()> {
    let sample = corrected_sample(recipe)?;
    let (ratio, most): (_, f64) = (sample.log_ratio.exp().detach(), recipe.setting("train.rho_clip")?);
    actor_critic_step(recipe, sample, -ratio.min(most) * sample.advantage * sample.log_prob, ratio.is_above(most))
}

/// Declares the policy, and V-trace's estimates.
pub fn corrected_sample(recipe: &mut Recipe) -> Result<Sample> {
    recipe.policy(Head::stochastic(recipe.actions()))?;
    let step = recipe.step();
    let ratio = (recipe.stochastic(step.observation)?.log_prob(step.action) - step.actor_log_prob).min(20.0).exp();
    let ratio = Ratio { ratio, rho_clip: recipe.setting("train.rho_clip")?, c_clip: recipe.setting("train.c_clip")? };
    let estimate = vtrace(valued(recipe)?, ratio, recipe.setting("train.gamma")?, recipe.setting("train.lambda")?);
    keep(recipe, estimate)
}
