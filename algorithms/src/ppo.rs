//! Proximal policy optimisation (Schulman et al., 2017).
//!
//! An update estimates each step's advantage once. Then, for `train.epochs` passes over the rollout in shuffled
//! minibatches, Adam descends the mean of the loss. A [`Var`] is one number for each step.

use anyhow::Result;
use troupe_graph::Var;
use troupe_policy::Head;
use troupe_recipe::library::{Estimate, Valued, gae, log_ratio};
use troupe_recipe::{Descend, Net, Part, Recipe, When};

pub fn ppo(recipe: &mut Recipe) -> Result<()> {
    recipe.policy(Head::stochastic(recipe.actions()))?;
    let estimate = gae(valued(recipe)?, recipe.setting("train.gamma")?, recipe.setting("train.lambda")?);
    let sample = keep(recipe, estimate)?;
    clipped_step(recipe, sample)
}

/// A step in a minibatch.
#[derive(Clone, Copy)]
pub struct Sample {
    pub advantage: Var,
    pub target: Var,
    /// Before the update.
    pub old_value: Var,
    /// These two carry the gradient.
    pub log_prob: Var,
    pub log_ratio: Var,
}

pub fn valued(recipe: &Recipe) -> Result<Valued> {
    let step = recipe.step();
    let next_value = step.terminated.select(0.0, recipe.value(step.next_observation)?);
    Ok(Valued { reward: step.reward, value: recipe.value(step.observation)?, next_value, goes_on: step.goes_on })
}

/// Works the estimate out once a rollout.
pub fn keep(recipe: &mut Recipe, Estimate { advantage, target }: Estimate) -> Result<Sample> {
    let step = recipe.step();
    let kept = [("advantage", advantage), ("value_target", target), ("old_value", recipe.value(step.observation)?)];
    let [advantage, target, old_value] = recipe.keep(&kept)?[..] else { unreachable!("it keeps three") };
    let (spread, unexplained) = (recipe.variance(target)?, recipe.variance(target - old_value)?);
    recipe.when(When::Rollout(1))?;
    recipe.log("value_mean", old_value)?;
    recipe.log("explained_variance", spread.is_above(1e-12).select(1.0 - unexplained / spread, f32::NAN))?;
    recipe.when(When::Minibatch(1))?;
    let log_prob = recipe.stochastic(step.observation)?.log_prob(step.action);
    let log_ratio = log_ratio(log_prob, step.actor_log_prob);
    Ok(Sample { advantage: recipe.normalised(advantage)?, target, old_value, log_prob, log_ratio })
}

pub fn clipped_step(recipe: &mut Recipe, sample: Sample) -> Result<()> {
    let (clip, schedule) = (recipe.setting("train.clip")?, recipe.setting("train.clip_schedule")?);
    let (clip, ratio, advantage) = (recipe.scheduled(clip, schedule), sample.log_ratio.exp(), sample.advantage);
    let policy_loss = -(ratio * advantage).min(ratio.clamp(1.0 - clip, 1.0 + clip) * advantage);
    actor_critic_step(recipe, sample, policy_loss, (ratio - 1.0).abs().is_above(clip))
}

/// Descends the whole loss, from the policy's part of it.
pub fn actor_critic_step(recipe: &mut Recipe, sample: Sample, policy_loss: Var, is_clipped: Var) -> Result<()> {
    let observation = recipe.step().observation;
    let value_loss = value_loss(recipe.value(observation)?, sample, recipe.setting("train.value_clip")?);
    let entropy = recipe.stochastic(observation)?.entropy();
    recipe.log("policy_loss", policy_loss)?;
    recipe.log("value_loss", value_loss)?;
    recipe.log("entropy", entropy)?;
    // An estimate of KL(old policy ‖ policy) that is never negative (Schulman, 2020).
    recipe.log("approx_kl", sample.log_ratio.exp() - 1.0 - sample.log_ratio)?;
    recipe.log("clip_fraction", is_clipped)?;

    let (value_coef, entropy_coef): (f64, f64) =
        (recipe.setting("train.value_coef")?, recipe.setting("train.entropy")?);
    let stop = recipe.setting::<Option<f64>>("train.target_kl")?.map(|target| ("approx_kl".into(), 1.5 * target));
    let critic_alone = value_coef * (recipe.part(Net::POLICY, Part::ValueAlone, observation)? - sample.target).square();
    let warm_up = (recipe.setting::<u64>("train.warmup")? > 0).then_some(critic_alone);
    let loss = policy_loss + value_coef * value_loss - entropy_coef * entropy;
    recipe.descend(Descend { stop, warm_up, ..Descend::on(Net::POLICY, loss) })
}

/// The squared error. With `clip`, a value that has moved that far towards its target gains nothing by going on.
fn value_loss(value: Var, Sample { target, old_value, .. }: Sample, clip: Option<f64>) -> Var {
    let error = (value - target).square();
    let Some(clip) = clip else { return error };
    error.max((old_value + (value - old_value).clamp(-clip, clip) - target).square())
}
