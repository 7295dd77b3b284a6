//! The update that SAC, TD3 and DQN share: add the rollouts to the replay buffer, then take gradient steps on it.

mod minibatches;
mod recipe;

use std::ops::Range;

use anyhow::{Result, ensure};
use troupe_common::config::{self, Config};
use troupe_common::metrics::Metrics;
use troupe_common::parts::Parts;
use troupe_common::say;
use troupe_common::seed::{Purpose, Rng};
use troupe_graph::{Engine, Plan, Scalars, Selection, Vector};
use troupe_policy::{MakeEngine, Policy};

use self::minibatches::Columns;
pub(crate) use self::recipe::Recipe;
use self::recipe::{LearningRates, Stage, WeightSet};
use crate::replay::Replay;
use crate::rewards::{RUNNING_RETURNS, RunningReturns};
use crate::{Algorithm, Clock, Packer, Rollout, Slots};

pub(crate) struct OffPolicy {
    config: Config,
    policy: Policy,
    plan: Plan,
    engine: Box<dyn Engine>,
    columns: Columns,
    /// Minibatches that the columns hold at once.
    room: usize,
    sets: Vec<WeightSet>,
    stages: Vec<Stage>,
    learning_rates: LearningRates,
    replay: Replay,
    running_returns: RunningReturns,
    gradient_steps: u64,
}

impl OffPolicy {
    pub fn new(
        declare: fn(&mut Recipe) -> Result<()>,
        config: &Config,
        policy: Policy,
        slots: Slots,
        make: MakeEngine,
    ) -> Result<Self> {
        let mut recipe = Recipe::new(config, &policy)?;
        declare(&mut recipe)?;
        let Recipe { plan, columns, mut sets, stages, learning_rates, .. } = recipe;
        let mut engine = make(&plan, &policy.network)?;
        for set in &mut sets {
            engine.load(set.parameters, Vector::Values, &std::mem::take(&mut set.initial))?;
        }
        Ok(Self {
            config: config.clone(),
            room: columns.reserve(&mut *engine, config.replay.batch)?,
            replay: Replay::new(config, &policy.network, slots.count),
            running_returns: RunningReturns(vec![0.0; slots.count]),
            gradient_steps: 0,
            policy,
            plan,
            engine,
            columns,
            sets,
            stages,
            learning_rates,
        })
    }

    /// The gradient steps that are owed once the run has gone from `at` through another batch.
    fn steps_due(&self, at: Clock) -> Range<u64> {
        let config::Replay { start, ratio, size, .. } = self.config.replay;
        let owed = |steps: u64| (steps.saturating_sub(start) as f64 * ratio) as u64;
        // A run that was resumed without its replay buffer fills it first.
        let is_ready = self.replay.len() > 0 && self.replay.steps() >= start.min(size);
        let count = if is_ready { owed(at.steps_after) - owed(at.steps) } else { 0 };
        self.gradient_steps..self.gradient_steps + count
    }

    /// The steps since learning started, in units of `train.warmup`.
    fn warmups(&self, at: Clock) -> f32 {
        let (learnt, warmup) = (at.steps.saturating_sub(self.config.replay.start), self.config.train.warmup);
        if warmup == 0 { f32::INFINITY } else { learnt as f32 / warmup as f32 }
    }

    /// The share of the learning rate that the policy gets. Once learning starts, that is 0 for `train.warmup` steps, and
    /// then rises over as many again. DQN has no other network, so its rate rises at once.
    fn ramp(&self, at: Clock) -> f32 {
        let has_critics = self.sets[1..].iter().any(|set| set.adam.is_some());
        (self.warmups(at) - f32::from(has_critics)).clamp(0.0, 1.0)
    }

    /// Gives the engine all of these steps, and waits for none of them.
    fn launch(&mut self, steps: Range<u64>, policy: &Policy, learning_rate: f32, at: Clock) -> Result<()> {
        let policy_rate = learning_rate * self.ramp(at);
        let restraint = (2.0 - self.warmups(at) / 2.0).clamp(0.0, 1.0).powi(2);
        let Self { config, engine, columns, .. } = self;
        let mut scalars = self.plan.scalars();
        scalars[self.learning_rates.restraint] = restraint;
        scalars[self.learning_rates.policy] = policy_rate;
        scalars[self.learning_rates.critics] = learning_rate;
        for (adam, every) in self.sets.iter().filter_map(|set| set.adam) {
            scalars[adam.steps] = (steps.start / every) as f32;
        }
        engine.write_scalars(&scalars);
        columns.normalise(&mut **engine, policy.scaling())?;
        // No rows are shuffled, but this also seeds an encoder's dropout.
        engine.shuffle(Rng::at(config.seed, Purpose::Shuffle, &[steps.start]).next_u64(), 1);
        let reward_scale = config.normalize.rewards.then(|| policy.returns.scale(0, policy.origin.rules));
        let count = config.replay.batch;
        for first in steps.clone().step_by(self.room) {
            let together = first..steps.end.min(first + self.room as u64);
            columns.fill(&mut **engine, &self.replay, config, reward_scale, together.clone())?;
            for (place, step) in together.enumerate() {
                for stage in self.stages.iter().filter(|stage| (step + 1).is_multiple_of(stage.every)) {
                    let rows = if stage.reads_rows {
                        Selection::Range { first: place * count, count }
                    } else {
                        Selection::first(1)
                    };
                    engine.run(stage.task, rows)?;
                }
            }
        }
        Ok(())
    }

    /// A stage that did not run reports NaN for its metrics.
    fn metrics(&self, scalars: &Scalars, steps: &Range<u64>, at: Clock) -> Result<Metrics> {
        let mut metrics = Metrics::default();
        for Stage { every, sums, .. } in &self.stages {
            for &(name, sum) in sums {
                ensure!(
                    scalars[sum].is_finite(),
                    "the loss is not finite in update {} ({name} is {}); the policy is kept as it was before\n  \
                     fix: lower train.lr, or turn on normalize.rewards and network.layer_norm",
                    at.updates + 1,
                    scalars[sum]
                );
                metrics.add(name, f64::from(scalars[sum]) / (steps.end / every - steps.start / every) as f64);
            }
        }
        Ok(metrics)
    }

    /// Each vector that a checkpoint holds beside the policy, with its name there.
    fn saved(&self) -> impl Iterator<Item = (String, &WeightSet, Vector)> {
        self.sets.iter().flat_map(|set| {
            let values = (!set.prefix.is_empty()).then_some(("weights", Vector::Values));
            let moments = set.adam.map(|_| [("adam.0", Vector::Moment(0)), ("adam.1", Vector::Moment(1))]);
            let all = values.into_iter().chain(moments.into_iter().flatten());
            all.map(move |(name, vector)| (format!("{}{name}", set.prefix), set, vector))
        })
    }
}

impl Algorithm for OffPolicy {
    fn packer(&self) -> Packer {
        Packer::default()
    }

    fn update(&mut self, batch: &[Rollout], at: Clock) -> Result<Metrics> {
        let mut next = self.policy.clone();
        for rollout in batch {
            self.replay.add(rollout);
            if let Some(moments) = next.observations.as_mut().filter(|_| !self.config.normalize.frozen) {
                moments.add(&self.replay.moments_of(rollout.trajectory));
            }
        }
        if self.config.normalize.rewards {
            next.returns.add(&self.running_returns.follow(batch, &self.config.train));
        }
        let steps = self.steps_due(at);
        let train = &self.config.train;
        let learning_rate = train.lr_schedule.at(train.lr, at.steps as f64 / self.config.steps as f64);
        let mut scalars = self.plan.scalars();
        if !steps.is_empty() {
            self.launch(steps.clone(), &next, learning_rate, at)?;
            next.parameters = self.engine.fetch(self.sets[0].parameters, Vector::Values)?;
            self.engine.read_scalars(&mut scalars)?;
        }
        let mut metrics = self.metrics(&scalars, &steps, at)?;
        metrics.add("lr", learning_rate.into());
        if self.config.algo == config::Algorithm::Dqn {
            metrics.add("epsilon", self.config.epsilon(at.steps));
        }
        next.step = Some(at.steps_after);
        self.gradient_steps = steps.end;
        self.policy = next;
        Ok(metrics)
    }

    fn policy(&self) -> Policy {
        self.policy.clone()
    }

    fn gradient_steps(&self) -> u64 {
        self.gradient_steps
    }

    fn transition_bytes(&self) -> Option<f64> {
        (self.replay.len() >= 1000).then(|| self.replay.transition_bytes())
    }

    fn save(&self, parts: &mut Parts) -> Result<()> {
        parts.put_floats(RUNNING_RETURNS, &self.running_returns.0);
        for (name, set, vector) in self.saved() {
            parts.put_floats(name, self.engine.fetch(set.parameters, vector)?.get()?);
        }
        if self.config.replay.save { self.replay.save(parts) } else { Ok(()) }
    }

    fn inherit(&mut self, parts: &Parts) -> Result<()> {
        let weights = self.saved().filter(|(.., vector)| matches!(vector, Vector::Values));
        for (name, parameters) in weights.map(|(name, set, _)| (name, set.parameters)).collect::<Vec<_>>() {
            self.engine.load(parameters, Vector::Values, &parts.floats(&name, self.plan.len(parameters))?)?;
        }
        Ok(())
    }

    fn restore(&mut self, parts: &Parts, gradient_steps: u64) -> Result<()> {
        self.gradient_steps = gradient_steps;
        self.running_returns = RunningReturns(parts.floats(RUNNING_RETURNS, self.running_returns.0.len())?);
        for (name, parameters, vector) in
            self.saved().map(|(name, set, vector)| (name, set.parameters, vector)).collect::<Vec<_>>()
        {
            self.engine.load(parameters, vector, &parts.floats(&name, self.plan.len(parameters))?)?;
        }
        if parts.blocks.is_empty() {
            say::note("  the replay buffer starts empty (replay.save), and learning goes on after replay.start steps");
            return Ok(());
        }
        self.replay.restore(parts)
    }
}
