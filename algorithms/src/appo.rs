//! Asynchronous PPO, as in Sample Factory (Petrenko et al., 2020): PPO's loss on V-trace's advantages.

use anyhow::Result;
use troupe_recipe::Recipe;

use crate::{impala, ppo};

pub fn appo(recipe: &mut Recipe) -> Result<()> {
    let sample = impala::corrected_sample(recipe)?;
    ppo::clipped_step(recipe, sample)
}
