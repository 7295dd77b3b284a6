//! One update, for PPO, APPO and IMPALA alike: estimate advantages, then descend on minibatches.

mod batch;
mod loss;
mod returns;

use std::ops::Range;

use anyhow::{Result, ensure};
use troupe_common::config::{Algorithm, Config};
use troupe_common::seed::{Purpose, Rng};
use troupe_policy::{Adam, Backend, Heads, Scorer, Sequence, Sequences, Tally};

use self::batch::Batch;
use self::loss::{Loss, Objective, Sample};
use self::returns::{Discount, Steps, gae, vtrace};
use crate::dispatch::Delivered;
use crate::state::State;

/// Scaled rewards are clipped to this many standard deviations of the return.
const REWARD_CLIP: f32 = 10.0;

/// What an update reports. Losses are means over its minibatches.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Stats {
    pub value_mean: f64,
    pub policy_loss: f64,
    pub value_loss: f64,
    pub entropy: f64,
    pub approx_kl: f64,
    pub clip_fraction: f64,
    /// `None` where the targets do not vary.
    pub explained_variance: Option<f64>,
    pub grad_norm: f64,
    pub lag_mean: f64,
    pub lr: f64,
    /// Left for the caller, where it evaluates after this update.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_return_mean: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_return_std: Option<f64>,
}

/// The backend and the buffers that updates reuse.
pub struct Trainer<'a> {
    config: &'a Config,
    pub backend: Box<dyn Backend>,
    batch: Batch,
    outputs: Vec<f32>,
    samples: Vec<Sample>,
    /// Whole rollouts for a network with memory, and else single steps.
    sequences: Vec<Sequence>,
}

fn mean_and_variance(values: impl ExactSizeIterator<Item = f32>) -> (f64, f64) {
    let count = values.len() as f64;
    let (sum, squares) = values.map(f64::from).fold((0.0, 0.0), |(sum, squares), x| (sum + x, squares + x * x));
    (sum / count, (squares / count - (sum / count).powi(2)).max(0.0))
}

impl<'a> Trainer<'a> {
    pub fn new(config: &'a Config, backend: Box<dyn Backend>) -> Self {
        Self {
            config,
            backend,
            batch: Batch::default(),
            outputs: Vec::new(),
            samples: Vec::new(),
            sequences: Vec::new(),
        }
    }

    /// Trains on one batch and moves `state` to the next update's edge. After an error its policy is unchanged.
    pub fn update(&mut self, state: &mut State, delivered: &[Delivered]) -> Result<Stats> {
        let mut moments = state.policy.observations.clone();
        let layout = (&*state.policy.network, self.config.groups(), self.config.rollout.length);
        self.batch.fill(delivered, layout, |version| &state.version(version).scaling, moments.as_mut());
        self.backend.upload(&self.batch.inputs)?;
        self.scale_rewards(state);
        self.estimate_advantages(state)?;
        let mut stats = self.descend(state)?;

        let (_, spread) = mean_and_variance(self.samples.iter().map(|sample| sample.target));
        let (_, unexplained) = mean_and_variance(self.samples.iter().map(|sample| sample.target - sample.value));
        stats.explained_variance = (spread > 1e-12).then(|| 1.0 - unexplained / spread);
        stats.value_mean = mean_and_variance(self.samples.iter().map(|sample| sample.value)).0;
        stats.lag_mean =
            mean_and_variance(delivered.iter().map(|part| (state.progress.updates - part.version) as f32)).0;
        (state.policy.parameters, state.policy.observations) = (self.backend.parameters()?, moments);
        state.advance(self.config, delivered, std::mem::take(&mut self.batch.episodes));
        Ok(stats)
    }

    /// Rewards are divided by the standard deviation of discounted returns, and never centred.
    fn scale_rewards(&mut self, state: &mut State) {
        let (batch, train) = (&mut self.batch, &self.config.train);
        if let Some(clip) = train.reward_clip {
            batch.rewards.iter_mut().for_each(|reward| *reward = reward.clamp(-clip as f32, clip as f32));
        }
        if !self.config.normalize.rewards {
            return;
        }
        let mut steps = batch.rewards.iter().zip(&batch.inputs.keep);
        self.outputs.clear();
        for &(index, restarted) in &batch.envs {
            let running = &mut state.running_returns[index];
            *running *= f32::from(!restarted);
            for (reward, keep) in steps.by_ref().take(self.config.rollout.length) {
                let discounted = (*running * train.gamma as f32 + reward).clamp(f32::MIN, f32::MAX);
                self.outputs.push(discounted);
                *running = discounted * keep;
            }
        }
        state.policy.returns.update(&self.outputs);
        let scale = state.policy.returns.scale(0, state.policy.origin.rules);
        batch.rewards.iter_mut().for_each(|reward| *reward = (*reward * scale).clamp(-REWARD_CLIP, REWARD_CLIP));
    }

    fn sequence_length(&self, state: &State) -> usize {
        if state.policy.network.state_width() > 0 { self.config.rollout.length } else { 1 }
    }

    fn estimate_advantages(&mut self, state: &State) -> Result<()> {
        let (network, batch, train) = (&state.policy.network, &self.batch, &self.config.train);
        let (steps, width, length) = (batch.steps(), network.output_width(), self.sequence_length(state));
        self.sequences.clear();
        self.sequences.extend((0..(steps / length) as u32).map(|i| Sequence { row: i * length as u32, state: i }));
        self.outputs.resize((steps + batch.ends.len()) * width, 0.0);
        let (of_steps, of_ends) = self.outputs.split_at_mut(steps * width);
        let heads = if self.config.algo == Algorithm::Ppo { Heads::Value } else { Heads::Both };
        self.backend.forward(Sequences { starts: &self.sequences, length }, heads, of_steps, &mut [])?;
        self.backend.forward(Sequences { starts: &batch.ends, length: 1 }, Heads::Value, of_ends, &mut [])?;

        let value = |row: usize| self.outputs[row * width + width - 1];
        let mut scorer = Scorer::new(&network.distribution, &batch.actions, &batch.masks);
        let mut ratios = |rows: Range<usize>| -> Vec<f32> {
            let steps: Vec<u32> = (rows.start as u32..rows.end as u32).collect();
            let score = |steps: &[u32]| scorer.score(&self.outputs[steps[0] as usize * width..], steps).0.to_array();
            let log_probs = steps.chunks(Scorer::ROWS).flat_map(score);
            log_probs.zip(&batch.log_probs[rows]).map(|(now, then)| (now - then).exp()).collect()
        };
        let (length, discount) =
            (self.config.rollout.length, Discount { gamma: train.gamma as f32, lambda: train.lambda as f32 });
        let [mut values, mut next_values, mut advantages, mut targets] = [(); 4].map(|()| vec![0.0; length]);
        self.samples.clear();
        for rows in (0..steps).step_by(length).map(|first| first..first + length) {
            for (t, row) in rows.clone().enumerate() {
                (values[t], next_values[t]) =
                    (value(row), batch.next_rows[row].map_or(0.0, |next| value(next as usize)));
            }
            let own = Steps {
                rewards: &batch.rewards[rows.clone()],
                values: &values,
                next_values: &next_values,
                keep: &batch.inputs.keep[rows.clone()],
            };
            match self.config.algo {
                Algorithm::Ppo => gae(&own, discount, &mut advantages, &mut targets),
                _ => vtrace(&own, &ratios(rows.clone()), discount, &mut advantages, &mut targets),
            }
            let sample = |(t, row): (usize, usize)| Sample {
                log_prob: batch.log_probs[row],
                advantage: advantages[t],
                target: targets[t],
                value: values[t],
            };
            self.samples.extend(rows.enumerate().map(sample));
        }
        Ok(())
    }

    fn descend(&mut self, state: &mut State) -> Result<Stats> {
        let (config, train, update) = (self.config, &self.config.train, state.progress.updates);
        let (length, done) = (self.sequence_length(state), state.progress.steps as f64 / config.steps as f64);
        let (rate, clip) = (train.lr_schedule.at(train.lr, done), train.clip_schedule.at(train.clip, done));
        let (count, minibatches) = (self.sequences.len(), train.minibatches.min(self.sequences.len()));
        let (mut adam, mut total, mut norms, mut passes) =
            (Adam { steps: state.progress.adam_steps }, Tally::default(), 0.0, 0.0);
        'epochs: for epoch in 0..train.epochs {
            Rng::at(config.seed, Purpose::Shuffle, &[update, epoch as u64]).shuffle(&mut self.sequences);
            for i in 0..minibatches {
                let minibatch = Sequences {
                    starts: &self.sequences[i * count / minibatches..(i + 1) * count / minibatches],
                    length,
                };
                let (advantage_mean, advantage_scale) = self.advantage_scaling(minibatch);
                let loss = Loss {
                    distribution: &state.policy.network.distribution,
                    samples: &self.samples,
                    actions: &self.batch.actions,
                    masks: &self.batch.masks,
                    objective: if config.algo == Algorithm::Impala {
                        Objective::Truncated
                    } else {
                        Objective::Clipped(clip)
                    },
                    value_coef: train.value_coef as f32,
                    value_clip: train.value_clip.map(|clip| clip as f32),
                    entropy_coef: train.entropy as f32,
                    advantage_mean,
                    advantage_scale,
                    rows: minibatch.rows(),
                };
                let (tally, norm) = self.backend.backward(minibatch, &|block| loss.apply(block))?;
                let [policy_loss, value_loss, _, kl, _] = tally.0;
                ensure!(
                    norm.is_finite() && tally.0.iter().all(|x| x.is_finite()),
                    "the loss is not finite in update {} (policy {policy_loss:.3e}, value {value_loss:.3e}, gradient norm {norm:.3e}); \
                     the policy is kept as it was before\n  fix: lower train.lr, or turn on normalize.rewards and normalize.observations",
                    update + 1
                );
                total += tally;
                (norms, passes) = (norms + norm, passes + 1.0);
                // The first step is always taken: with a lag, the divergence is not 0 before it.
                if passes > 1.0 && train.target_kl.is_some_and(|target| kl > 1.5 * target) {
                    break 'epochs;
                }
                self.backend.step(adam.next(rate, norm, train.max_grad_norm))?;
            }
        }
        state.progress.adam_steps = adam.steps;
        let [policy_loss, value_loss, entropy, approx_kl, clip_fraction] = total.0.map(|sum| sum / passes);
        Ok(Stats {
            policy_loss,
            value_loss,
            entropy,
            approx_kl,
            clip_fraction,
            grad_norm: norms / passes,
            lr: rate.into(),
            ..Stats::default()
        })
    }

    /// The mean of a minibatch's advantages, and one over their standard deviation.
    fn advantage_scaling(&self, minibatch: Sequences) -> (f32, f32) {
        if !self.config.normalize.advantages || minibatch.rows() < 2 {
            return (0.0, 1.0);
        }
        let (mut sum, mut squares, count) = (0.0, 0.0, minibatch.rows() as f64);
        for start in minibatch.starts {
            for sample in &self.samples[start.row as usize..][..minibatch.length] {
                (sum, squares) = (sum + f64::from(sample.advantage), squares + f64::from(sample.advantage).powi(2));
            }
        }
        let deviation = (squares / count - (sum / count).powi(2)).max(0.0).sqrt();
        ((sum / count) as f32, (deviation + 1e-8).recip() as f32)
    }
}
