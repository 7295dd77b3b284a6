//! The loss of a minibatch, as a function from the network's outputs to their gradients.

use std::array::from_fn;

use troupe_policy::{Block, Distribution, Scorer, Tally};
use wide::f32x8;

/// What is known of one step before the update.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// Of the action, under the policy that took it.
    pub log_prob: f32,
    pub advantage: f32,
    pub target: f32,
    pub value: f32,
}

#[derive(Clone, Copy, Debug)]
pub enum Objective {
    /// PPO's surrogate (Schulman et al., 2017), with ratios clipped to 1 ± this.
    Clipped(f32),
    /// IMPALA's policy gradient, weighted by the ratio up to 1.
    Truncated,
}

/// `policy + value_coef × value − entropy_coef × entropy`, each a mean over the minibatch.
pub struct Loss<'a> {
    pub distribution: &'a Distribution,
    /// These three have an entry or a row for each step of the batch.
    pub samples: &'a [Sample],
    pub actions: &'a [f32],
    pub masks: &'a [u8],
    pub objective: Objective,
    pub value_coef: f32,
    pub value_clip: Option<f32>,
    pub entropy_coef: f32,
    /// An advantage becomes `(advantage - mean) * scale`.
    pub advantage_mean: f32,
    pub advantage_scale: f32,
    /// Steps in the minibatch.
    pub rows: usize,
}

impl Loss<'_> {
    /// The tally is this block's part of the means: policy loss, value loss, entropy, KL divergence, share clipped.
    pub fn apply(&self, block: Block) -> Tally {
        let (width, share) = (self.distribution.width, (self.rows as f32).recip());
        let (mut scorer, mut sums) = (Scorer::new(self.distribution, self.actions, self.masks), [f32x8::ZERO; 5]);
        let len = Scorer::ROWS * (width + 1);
        let rows = block.outputs.chunks(len).zip(block.gradients.chunks_mut(len));
        for (steps, (outputs, gradients)) in block.rows.chunks(Scorer::ROWS).zip(rows) {
            let lanes: [usize; Scorer::ROWS] = from_fn(|lane| lane.min(steps.len() - 1));
            let samples: [_; Scorer::ROWS] = from_fn(|lane| &self.samples[steps[lanes[lane]] as usize]);
            let field = |pick: fn(&Sample) -> f32| f32x8::from_array(from_fn(|lane| pick(samples[lane])));
            let mut write = |column: usize, gradient: f32x8| {
                let all = (share * gradient).to_array();
                (0..steps.len()).for_each(|row| gradients[row * (width + 1) + column] = all[row]);
            };

            let (log_prob, entropy) = scorer.score(outputs, steps);
            // A ratio past e^20 says no more than one of e^20, and could overflow.
            let log_ratio = (log_prob - field(|sample| sample.log_prob)).clamp(f32x8::splat(-80.0), f32x8::splat(20.0));
            let advantage = (field(|sample| sample.advantage) - self.advantage_mean) * self.advantage_scale;
            let ratio = log_ratio.exp();
            let (policy_loss, slope, is_clipped) = self.policy_terms(log_prob, ratio, advantage);
            for (column, (&of_log_prob, &of_entropy)) in scorer.of_log_prob.iter().zip(&scorer.of_entropy).enumerate() {
                write(column, slope * of_log_prob - self.entropy_coef * of_entropy);
            }

            let value = f32x8::from_array(from_fn(|lane| outputs[lanes[lane] * (width + 1) + width]));
            let (value_loss, slope) =
                self.value_terms(value, field(|sample| sample.value), field(|sample| sample.target));
            write(width, self.value_coef * slope);

            let counts = f32x8::from_array(from_fn(|lane| lane as f32)).simd_lt(f32x8::splat(steps.len() as f32));
            let terms = [policy_loss, value_loss, entropy, ratio - 1.0 - log_ratio, is_clipped & f32x8::ONE];
            sums = from_fn(|i| sums[i] + (counts & terms[i]));
        }
        Tally(sums.map(|sum| f64::from(sum.reduce_add() * share)))
    }

    /// The loss, its derivative by the log-probability, and the lanes that were clipped.
    #[inline(always)]
    fn policy_terms(&self, log_prob: f32x8, ratio: f32x8, advantage: f32x8) -> (f32x8, f32x8, f32x8) {
        match self.objective {
            Objective::Clipped(clip) => {
                let held = ratio.fast_max(f32x8::splat(1.0 - clip)).fast_min(f32x8::splat(1.0 + clip));
                let (plain, clipped) = (-advantage * ratio, -advantage * held);
                let is_flat = clipped.simd_gt(plain);
                (is_flat.select(clipped, plain), !is_flat & plain, (ratio - 1.0).abs().simd_gt(f32x8::splat(clip)))
            }
            Objective::Truncated => {
                let weight = -advantage * ratio.fast_min(f32x8::ONE);
                (weight * log_prob, weight, ratio.simd_gt(f32x8::ONE))
            }
        }
    }

    /// The loss and its derivative.
    #[inline(always)]
    fn value_terms(&self, value: f32x8, before: f32x8, target: f32x8) -> (f32x8, f32x8) {
        let (error, moved) = (value - target, value - before);
        let Some(clip) = self.value_clip.map(f32x8::splat) else { return (error * error, 2.0 * error) };
        // A value that has moved that far towards its target gains nothing by going on.
        let held = before + clip.copysign(moved) - target;
        let is_flat = moved.abs().simd_gt(clip) & held.abs().simd_gt(error.abs());
        (is_flat.select(held * held, error * error), !is_flat & (2.0 * error))
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{D, Device, Result, Tensor, Var};
    use troupe_common::actions::{ActionLayout, Component};
    use troupe_common::seed::Rng;
    use troupe_common::space::{Space, Spaces};

    use super::*;

    fn column(values: impl Iterator<Item = f32>) -> Result<Tensor> {
        Tensor::new(values.collect::<Vec<_>>(), &Device::Cpu)
    }

    /// Each row's log-probability and entropy, from the textbook's formulas.
    fn scores(layout: &ActionLayout, loss: &Loss, outputs: &Tensor) -> Result<(Tensor, Tensor)> {
        let (mut log_prob, mut entropy) =
            (column(loss.samples.iter().map(|_| 0.0))?, column(loss.samples.iter().map(|_| 0.0))?);
        let (mut at, mut mask_at, mut log_std_at) = (0, 0, loss.distribution.head_width);
        for (i, component) in layout.components.iter().enumerate() {
            let action = column(loss.actions.iter().skip(i).step_by(layout.width()).copied())?;
            if let Component::Choice { n, .. } = *component {
                let is_illegal =
                    |row: usize, k: usize| loss.masks.get(row * layout.mask_width + mask_at + k) == Some(&0);
                let penalty = column((0..loss.rows * n).map(|j| -1e4 * f32::from(is_illegal(j / n, j % n))))?
                    .reshape((loss.rows, n))?;
                let logs = candle_nn::ops::log_softmax(&(outputs.narrow(1, at, n)? + penalty)?, D::Minus1)?;
                log_prob = (log_prob
                    + logs.gather(&action.to_dtype(candle_core::DType::U32)?.unsqueeze(1)?, 1)?.squeeze(1)?)?;
                entropy = (entropy - (logs.exp()? * logs)?.sum(1)?)?;
                (at, mask_at) = (at + n, mask_at + n);
            } else {
                let (mean, log_std) = (outputs.get_on_dim(1, at)?, outputs.get_on_dim(1, log_std_at)?);
                let log_scale = (&log_std + 0.5 * std::f64::consts::TAU.ln())?;
                log_prob = (log_prob - ((((action - mean)? / log_std.exp()?)?.sqr()? * 0.5)? + &log_scale)?)?;
                entropy = (entropy + (log_scale + 0.5)?)?;
                (at, log_std_at) = (at + 1, log_std_at + 1);
            }
        }
        Ok((log_prob, entropy))
    }

    /// The policy loss, the value loss and the entropy.
    fn reference(layout: &ActionLayout, loss: &Loss, outputs: &Tensor) -> Result<[Tensor; 3]> {
        let field = |pick: &dyn Fn(&Sample) -> f32| column(loss.samples.iter().map(pick));
        let ((log_prob, entropy), value) =
            (scores(layout, loss, outputs)?, outputs.get_on_dim(1, loss.distribution.width)?);
        let advantage = field(&|sample| (sample.advantage - loss.advantage_mean) * loss.advantage_scale)?;
        let ratio = (&log_prob - field(&|sample| sample.log_prob)?)?.exp()?;
        let gain = match loss.objective {
            Objective::Clipped(clip) => {
                (&ratio * &advantage)?.minimum(&(ratio.clamp(1.0 - clip, 1.0 + clip)? * advantage)?)?
            }
            Objective::Truncated => ((ratio.minimum(1f32)?.detach() * advantage)? * log_prob)?,
        };
        let (old, target) = (field(&|sample| sample.value)?, field(&|sample| sample.target)?);
        let mut error = (&value - &target)?.sqr()?;
        if let Some(clip) = loss.value_clip {
            error = error.maximum(&(((&value - &old)?.clamp(-clip, clip)? + old)? - target)?.sqr()?)?;
        }
        Ok([gain.neg()?.mean_all()?, error.mean_all()?, entropy.mean_all()?])
    }

    #[test]
    fn every_distribution_and_objective_matches_autograd() -> Result<()> {
        for seed in 0..120 {
            let mut rng = Rng(seed);
            let kinds = [
                Space::discrete(1 + rng.below(19)),
                Space::vector(&[-1.0; 3], &[1.0; 3]),
                Space::MultiBinary { shape: vec![2] },
                Space::MultiDiscrete { shape: vec![2], n: vec![3, 5], start: vec![0, -2] },
            ];
            let action = Space::Tuple { items: (0..=rng.below(3)).map(|_| kinds[rng.below(4)].clone()).collect() };
            let spaces = Spaces::new(Space::discrete(1), action);
            let layout = ActionLayout::new(&if rng.unit() < 0.5 { spaces.with_masks() } else { spaces });
            let (distribution, rows) = (Distribution::new(&layout), 1 + rng.below(37));
            let outputs: Vec<f32> = (0..rows * (distribution.width + 1)).map(|_| rng.normal()).collect();
            let (mut masks, mut actions, mut samples) =
                (vec![0; rows * layout.mask_width], vec![0.0; rows * layout.width()], Vec::new());
            for (row, action) in actions.chunks_mut(layout.width()).enumerate() {
                let mask = &mut masks[row * layout.mask_width..][..layout.mask_width];
                while layout.check_mask(mask).is_err() {
                    mask.fill_with(|| u8::from(rng.unit() < 0.7));
                }
                let log_prob = distribution.sample(&outputs[row * (distribution.width + 1)..], mask, &mut rng, action);
                samples.push(Sample {
                    log_prob: log_prob + 0.3 * rng.normal(),
                    advantage: rng.normal(),
                    target: rng.normal(),
                    value: rng.normal(),
                });
            }
            let loss = Loss {
                distribution: &distribution,
                samples: &samples,
                actions: &actions,
                masks: &masks,
                objective: if seed % 3 == 0 { Objective::Truncated } else { Objective::Clipped(0.2) },
                value_coef: 0.7,
                value_clip: (seed % 2 == 0).then_some(0.5),
                entropy_coef: 0.3,
                advantage_mean: 0.1,
                advantage_scale: 1.5,
                rows,
            };
            let mut gradients = vec![9.0; outputs.len()];
            let tally = loss.apply(Block {
                rows: &(0..rows as u32).collect::<Vec<_>>(),
                outputs: &outputs,
                gradients: &mut gradients,
            });

            let variable = Var::from_vec(outputs, (rows, distribution.width + 1), &Device::Cpu)?;
            let terms = reference(&layout, &loss, &variable)?;
            for (term, ours) in terms.iter().zip(tally.0) {
                assert!((f64::from(term.to_scalar::<f32>()?) - ours).abs() < 1e-3, "seed {seed}");
            }
            let total = ((&terms[0] + (&terms[1] * 0.7)?)? - (&terms[2] * 0.3)?)?;
            let expected: Vec<f32> = total.backward()?.get(&variable).unwrap().flatten_all()?.to_vec1()?;
            assert!(gradients.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4 * (1.0 + b.abs())), "seed {seed}");
        }
        Ok(())
    }
}
