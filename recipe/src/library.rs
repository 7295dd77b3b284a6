//! Returns and losses that several methods share. Every `Var` has one column unless its function says otherwise.

use troupe_graph::Var;

use crate::Symbol;

/// A step of a rollout, with the values of the weights that the update starts from.
#[derive(Clone, Copy)]
pub struct Valued {
    pub reward: Var,
    pub value: Var,
    /// Of the observation that the step led to, even where the episode was cut off there. 0 where it terminated.
    pub next_value: Var,
    /// 0 where the step ended its episode, and else 1.
    pub goes_on: Var,
}

pub struct Estimate {
    pub advantage: Var,
    /// What the value is to learn.
    pub target: Var,
}

/// Generalised advantage estimates (Schulman et al., 2016):
/// `A[t] = δ[t] + γλ A[t+1]` within an episode, where `δ[t] = r[t] + γ V(s[t+1]) − V(s[t])`.
pub fn gae(step: Valued, gamma: f64, lambda: f64) -> Estimate {
    let delta = step.reward + gamma * step.next_value - step.value;
    let advantage = delta.discounted_sum(gamma * lambda * step.goes_on);
    Estimate { advantage, target: step.value + advantage }
}

/// The learner's probability of an action over the actor's, and the thresholds ρ̄ and c̄ that V-trace cuts it at.
#[derive(Clone, Copy)]
pub struct Ratio {
    pub ratio: Var,
    pub rho_clip: f64,
    pub c_clip: f64,
}

/// V-trace (Espeholt et al., 2018): the target is `V(s[t]) + ρ[t] δ[t] + γλ c[t] (target[t+1] − V(s[t+1]))` within an episode.
///
/// The advantage is `δ[t] + γλ (target[t+1] − V(s[t+1]))`, which the loss weighs by its step's own ratio. With ratios of 1 this is GAE.
pub fn vtrace(step: Valued, Ratio { ratio, rho_clip, c_clip }: Ratio, gamma: f64, lambda: f64) -> Estimate {
    let delta = step.reward + gamma * step.next_value - step.value;
    let (rho, trace) = (ratio.min(rho_clip), gamma * lambda * step.goes_on);
    if rho_clip == c_clip {
        // One sum then gives both.
        let advantage = delta.discounted_sum(trace * following(ratio).min(c_clip));
        return Estimate { advantage, target: step.value + rho * advantage };
    }
    let correction = (rho * delta).discounted_sum(trace * ratio.min(c_clip));
    Estimate { advantage: delta + trace * following(correction), target: step.value + correction }
}

/// The value at the next step of the same episode and rollout. Where there is none, it is 0.
pub fn following(value: Var) -> Var {
    Var::symbol(&Symbol::Following, &[value], value.width())
}

/// `ln(π(a|s) / π_old(a|s))`. A ratio past e²⁰ says no more than one of e²⁰, and could overflow.
pub fn log_ratio(log_prob: Var, old_log_prob: Var) -> Var {
    (log_prob - old_log_prob).clamp(-60.0, 20.0)
}

/// Of each column: half the square of an error up to `threshold`, and a straight line from there.
pub fn huber(error: Var, threshold: f64) -> Var {
    let near = error.clamp(-threshold, threshold);
    near * (error - 0.5 * near)
}

/// Of an ensemble's estimates.
pub fn least(values: impl IntoIterator<Item = Var>) -> Var {
    values.into_iter().reduce(Var::min).expect("an ensemble has a member")
}

pub fn total(values: impl IntoIterator<Item = Var>) -> Var {
    values.into_iter().reduce(|sum, value| sum + value).expect("an ensemble has a member")
}

/// Of the columns of `values`, the one that `choice` names.
pub fn chosen(choice: Var, values: Var) -> Var {
    (choice.one_hot(values.width()) * values).sum()
}

/// The quantile Huber loss (Dabney et al., 2018), as a mean over each pair of a quantile and a target.
///
/// The `i`th of `n` columns of `quantiles` is to have the share `(i + ½) ÷ n` of the targets below it.
pub fn quantile_loss(quantiles: Var, targets: Var, threshold: f64) -> Var {
    let (n, m) = (quantiles.width(), targets.width());
    let error = targets.tile(n) - quantiles.repeat(m);
    let share = ((Var::counting(n) + 0.5) / n as f64).repeat(m);
    ((share - error.is_below(0.0)).abs() * huber(error, threshold)).mean() / threshold
}

/// So many evenly spaced values from `low` to `high`.
pub fn atoms(low: f64, high: f64, count: usize) -> Var {
    low + Var::counting(count) * ((high - low) / (count - 1) as f64)
}

/// Shares the probability of each of `values` between its two neighbours among the [`atoms`] (Bellemare et al., 2017).
pub fn projection(values: Var, probabilities: Var, low: f64, high: f64, count: usize) -> Var {
    let places = (values.clamp(low, high) - low) * ((count - 1) as f64 / (high - low));
    let nearness = (1.0 - (places.tile(count) - Var::counting(count).repeat(values.width())).abs()).max(0.0);
    (nearness * probabilities.tile(count)).sums(values.width())
}

/// A probability for each of the [`atoms`], as a narrow Gaussian around `value` (Farebrother et al., 2024).
///
/// Away from both ends, its mean is `value`. Unlike a [`projection`], its cost grows only as `count` does.
pub fn smoothed(value: Var, low: f64, high: f64, count: usize) -> Var {
    /// In gaps between atoms.
    const DEVIATION: f64 = 0.75;
    let place = (value.clamp(low, high) - low) * ((count - 1) as f64 / (high - low));
    let weights = ((Var::counting(count) - place).square() * (-0.5 / DEVIATION.powi(2))).exp();
    weights * (1.0 / weights.sum())
}
