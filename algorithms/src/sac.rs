//! Soft actor-critic, with a learned temperature (Haarnoja et al., 2018).
//!
//! This is one gradient step, on a minibatch from the replay buffer. A `Var` is a value for each transition.

use anyhow::Result;

use crate::off_policy::Recipe;

pub(crate) fn sac(recipe: &mut Recipe) -> Result<()> {
    let step = recipe.transition();
    let actor = recipe.policy();
    let critics = recipe.critics()?;
    let targets = recipe.target_of(&critics);
    let log_temperature = recipe.number("log_temperature");
    let temperature = log_temperature.get().exp();

    let (next_action, next_log_prob) = actor.of(&step.next).policy.reparameterised(step.noise[0]);
    let [next_q1, next_q2] = targets.q(&step.next, next_action);
    let target = (step.reward + step.discount * (next_q1.min(next_q2) - temperature * next_log_prob)).detach();
    let [q1, q2] = critics.q(&step.observation, step.action);
    let value_loss = 0.5 * ((q1 - target).square() + (q2 - target).square());
    recipe.descend(&critics, value_loss, [("value_mean", 0.5 * (q1 + q2)), ("value_loss", value_loss)]);

    // The gradient reaches the actor through the action.
    let policy = actor.of(&step.observation).policy;
    let (action, log_prob) = policy.reparameterised(step.noise[1]);
    let [q1, q2] = critics.q(&step.observation, action);
    let policy_loss = temperature * log_prob - q1.min(q2);
    let loss = recipe.restrained(policy_loss, policy.mode(), q1);
    let [_, entropy] = recipe.descend(&actor, loss, [("policy_loss", policy_loss), ("entropy", -log_prob)]);

    let target_entropy = -(action.width() as f64);
    recipe.descend(
        &log_temperature,
        log_temperature.get() * (entropy - target_entropy),
        [("temperature", temperature)],
    );

    recipe.only_when_targets_move();
    recipe.follow(&targets, &critics);
    Ok(())
}
