//! Deep Q-learning (Mnih et al., 2015), with the double estimate of van Hasselt et al. (2016).
//!
//! This is one gradient step, on a minibatch from the replay buffer. A `Var` is a value for each transition.

use anyhow::Result;
use troupe_graph::Var;

use crate::off_policy::Recipe;

pub(crate) fn dqn(recipe: &mut Recipe) -> Result<()> {
    let step = recipe.transition();
    let online = recipe.policy();
    let lagging = recipe.target_of(&online);

    // One network picks the best legal action, and the other values it.
    let next_action = online.of(&step.next).policy.mode();
    let target = (step.reward + step.discount * value_of(next_action, lagging.of(&step.next).head)).detach();
    let q = value_of(step.action, online.of(&step.observation).head);
    let loss = huber(q - target);
    recipe.descend(&online, loss, [("value_mean", q), ("value_loss", loss)]);

    recipe.only_when_targets_move();
    recipe.follow(&lagging, &online);
    Ok(())
}

fn value_of(action: Var, values: Var) -> Var {
    (action.one_hot(values.width()) * values).sum()
}

/// Half the square of an error up to 1, and a straight line from there.
fn huber(error: Var) -> Var {
    let near = error.clamp(-1.0, 1.0);
    near * (error - 0.5 * near)
}
