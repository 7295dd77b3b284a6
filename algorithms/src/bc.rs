//! Behaviour cloning (Pomerleau, 1988): the demonstrated actions are made as likely as they can be.

use anyhow::Result;
use troupe_policy::Head;
use troupe_recipe::{Descend, Recipe};

pub fn bc(recipe: &mut Recipe) -> Result<()> {
    let network = recipe.policy(Head::stochastic(recipe.actions()))?;
    let step = recipe.step();
    let policy = recipe.stochastic(step.observation)?;
    let loss = -policy.log_prob(step.action);
    recipe.log("policy_loss", loss)?;
    recipe.log("entropy", policy.entropy())?;
    recipe.descend(Descend::on(network, loss))
}
