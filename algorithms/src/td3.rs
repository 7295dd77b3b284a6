//! Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018).
//!
//! This is one gradient step, on a minibatch from the replay buffer. A `Var` is a value for each transition.

use anyhow::Result;

use crate::off_policy::Recipe;

/// The standard deviation of the noise that smooths the target's action, and what that is clipped to.
const SMOOTHING: f64 = 0.2;
const MOST_SMOOTHING: f64 = 0.5;

pub(crate) fn td3(recipe: &mut Recipe) -> Result<()> {
    let step = recipe.transition();
    let actor = recipe.policy();
    let critics = recipe.critics()?;
    let target_actor = recipe.target_of(&actor);
    let targets = recipe.target_of(&critics);

    let noise = (SMOOTHING * step.noise[0]).clamp(-MOST_SMOOTHING, MOST_SMOOTHING);
    let next_action = (target_actor.of(&step.next).policy.mode() + noise).clamp(-1.0, 1.0);
    let [next_q1, next_q2] = targets.q(&step.next, next_action);
    let target = (step.reward + step.discount * next_q1.min(next_q2)).detach();
    let [q1, q2] = critics.q(&step.observation, step.action);
    let value_loss = (q1 - target).square() + (q2 - target).square();
    recipe.descend(&critics, value_loss, [("value_mean", 0.5 * (q1 + q2)), ("value_loss", value_loss)]);

    recipe.only_when_targets_move();
    let action = actor.of(&step.observation).policy.mode();
    let [q1, _] = critics.q(&step.observation, action);
    recipe.descend(&actor, recipe.restrained(-q1, action, q1), [("policy_loss", -q1)]);
    recipe.follow(&target_actor, &actor);
    recipe.follow(&targets, &critics);
    Ok(())
}
