//! An algorithm in Rust: advantage actor-critic (Mnih et al., 2016).
//!
//! ```sh
//! cargo run --release --example a2c -- train --algo a2c --set rollout.length=8 --set train.epochs=1 --set train.minibatches=1
//! ```

use troupe::recipe::library::{Valued, gae};
use troupe::recipe::{Descend, Recipe};
use troupe::{Head, Result, Troupe};

fn a2c(recipe: &mut Recipe) -> Result<()> {
    let network = recipe.policy(Head::stochastic(recipe.actions()))?;
    let step = recipe.step();
    let (value, next_value) = (recipe.value(step.observation)?, recipe.value(step.next_observation)?);
    let valued = Valued {
        reward: step.reward,
        value,
        next_value: step.terminated.select(0.0, next_value),
        goes_on: step.goes_on,
    };
    let estimate = gae(valued, recipe.setting("train.gamma")?, 1.0);
    let kept = recipe.keep(&[("advantage", estimate.advantage), ("target", estimate.target)])?;

    let policy_loss = -recipe.stochastic(step.observation)?.log_prob(step.action) * kept[0];
    let value_loss = (value - kept[1]).square();
    recipe.log("value_loss", value_loss)?;
    recipe.descend(Descend::on(network, policy_loss + 0.5 * value_loss))
}

fn main() -> std::process::ExitCode {
    Troupe::new().algorithm("a2c", "rollouts", a2c).main()
}
