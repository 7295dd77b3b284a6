//! Advantages and value targets, for one environment's steps.

/// Each slice has an entry for each step.
pub struct Steps<'a> {
    pub rewards: &'a [f32],
    pub values: &'a [f32],
    /// The value of the observation that the step led to, even where the episode was cut off
    /// there, and 0 where it terminated.
    pub next_values: &'a [f32],
    /// 0 where the step ended its episode, and else 1.
    pub keep: &'a [f32],
}

#[derive(Clone, Copy)]
pub struct Discount {
    pub gamma: f32,
    pub lambda: f32,
}

/// Generalised advantage estimates (Schulman et al., 2016), and the λ-returns that go with them.
pub fn gae(steps: &Steps, Discount { gamma, lambda }: Discount, advantages: &mut [f32], targets: &mut [f32]) {
    let mut later = 0.0;
    for t in (0..steps.rewards.len()).rev() {
        let surprise = steps.rewards[t] + gamma * steps.next_values[t] - steps.values[t];
        later = surprise + gamma * lambda * steps.keep[t] * later;
        (advantages[t], targets[t]) = (later, steps.values[t] + later);
    }
}

/// V-trace (Espeholt et al., 2018) with both thresholds at 1. `ratios` are the learner's
/// probabilities of the actions over the actor's.
///
/// An advantage is not yet weighted by its own step's ratio: the loss does that. With ratios of 1
/// this is [`gae`].
pub fn vtrace(
    steps: &Steps,
    ratios: &[f32],
    Discount { gamma, lambda }: Discount,
    advantages: &mut [f32],
    targets: &mut [f32],
) {
    let mut correction = 0.0;
    for t in (0..steps.rewards.len()).rev() {
        let surprise = steps.rewards[t] + gamma * steps.next_values[t] - steps.values[t];
        advantages[t] = surprise + gamma * lambda * steps.keep[t] * correction;
        correction = ratios[t].min(1.0) * advantages[t];
        targets[t] = steps.values[t] + correction;
    }
}

#[cfg(test)]
mod tests {
    use troupe_common::seed::Rng;

    use super::*;

    /// Rewards, values, next values, keep and ratios.
    fn random(rng: &mut Rng) -> ([Vec<f32>; 5], Discount) {
        let length = 1 + rng.below(20);
        let [rewards, values, ratios] =
            [length, length + 1, length].map(|n| (0..n).map(|_| rng.normal()).collect::<Vec<_>>());
        let keep: Vec<f32> = (0..length).map(|_| f32::from(rng.unit() < 0.8)).collect();
        let next = (0..length).map(|t| if keep[t] == 1.0 { values[t + 1] } else { rng.normal().max(0.0) }).collect();
        (
            [rewards, values, next, keep, ratios.iter().map(|x| x.exp()).collect()],
            Discount { gamma: rng.unit(), lambda: rng.unit() },
        )
    }

    /// The steps from `t` to the end of its episode or of the rollout.
    fn rest(keep: &[f32], t: usize) -> std::ops::RangeInclusive<usize> {
        t..=(t..keep.len()).find(|&k| keep[k] == 0.0).unwrap_or(keep.len() - 1)
    }

    #[test]
    fn gae_is_the_weighted_mean_of_all_n_step_returns() {
        for seed in 0..300 {
            let ([rewards, values, next_values, keep, _], discount @ Discount { gamma, lambda }) =
                random(&mut Rng(seed));
            let (mut advantages, mut targets) = (rewards.clone(), rewards.clone());
            gae(
                &Steps { rewards: &rewards, values: &values, next_values: &next_values, keep: &keep },
                discount,
                &mut advantages,
                &mut targets,
            );
            for t in 0..rewards.len() {
                let n_step = |last: usize| {
                    (t..=last).map(|k| gamma.powi((k - t) as i32) * rewards[k]).sum::<f32>()
                        + gamma.powi((last + 1 - t) as i32) * next_values[last]
                };
                let weight = |last: usize| {
                    lambda.powi((last - t) as i32) * if last == *rest(&keep, t).end() { 1.0 } else { 1.0 - lambda }
                };
                let expected: f32 = rest(&keep, t).map(|last| weight(last) * n_step(last)).sum();
                assert!(
                    (targets[t] - expected).abs() < 1e-4 && (advantages[t] - (expected - values[t])).abs() < 1e-4,
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn vtrace_is_the_sum_in_the_paper() {
        for seed in 0..300 {
            let ([rewards, values, next_values, keep, ratios], discount @ Discount { gamma, lambda }) =
                random(&mut Rng(seed));
            let (mut advantages, mut targets) = (rewards.clone(), rewards.clone());
            let steps = Steps { rewards: &rewards, values: &values, next_values: &next_values, keep: &keep };
            vtrace(&steps, &ratios, discount, &mut advantages, &mut targets);
            let target = |s: usize| {
                let trace = |t: usize| (s..t).map(|i| gamma * lambda * ratios[i].min(1.0)).product::<f32>();
                let delta = |t: usize| ratios[t].min(1.0) * (rewards[t] + gamma * next_values[t] - values[t]);
                values[s] + rest(&keep, s).map(|t| trace(t) * delta(t)).sum::<f32>()
            };
            for s in 0..rewards.len() {
                let goes_on = *rest(&keep, s).end() > s;
                let next =
                    if goes_on { lambda * target(s + 1) + (1.0 - lambda) * values[s + 1] } else { next_values[s] };
                assert!((targets[s] - target(s)).abs() < 1e-4, "seed {seed}");
                assert!((advantages[s] - (rewards[s] + gamma * next - values[s])).abs() < 1e-4, "seed {seed}");
            }
        }
    }
}
