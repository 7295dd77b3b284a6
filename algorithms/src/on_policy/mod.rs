//! The update that all on-policy algorithms share: estimate advantages, then descend on shuffled minibatches.

mod objective;
mod tasks;

use anyhow::{Result, ensure};
use troupe_common::config::Config;
use troupe_common::metrics::Metrics;
use troupe_common::parts::Parts;
use troupe_common::seed::{Purpose, Rng};
use troupe_graph::{Engine, Parameters, Plan, Scalars, Selection, Vector};
use troupe_policy::{MakeEngine, Policy};

pub use self::objective::{Estimate, Loss, Objective, Sample, Step, Stop};
use self::tasks::Tasks;
use crate::rewards::{RUNNING_RETURNS, RunningReturns};
use crate::store::Store;
use crate::{Algorithm, Clock, Packer, Rollout};

const MOMENTS: [&str; 2] = ["adam.0", "adam.1"];

pub struct OnPolicy {
    config: Config,
    policy: Policy,
    engine: Box<dyn Engine>,
    parameters: Parameters,
    store: Store,
    tasks: Tasks,
    zeros: Scalars,
    running_returns: RunningReturns,
    gradient_steps: u64,
}

impl OnPolicy {
    pub fn new(objective: &dyn Objective, config: &Config, policy: Policy, make: MakeEngine) -> Result<Self> {
        let network = &*policy.network;
        let mut plan = Plan::default();
        let parameters = network.add_parameters(&mut plan);
        let store = Store::new(&mut plan, config, &policy);
        let tasks = Tasks::new(&mut plan, objective, config, (network, parameters), &store);
        let mut engine = make(&plan, network)?;
        engine.load(parameters, Vector::Values, policy.parameters.get()?)?;
        Ok(Self {
            config: config.clone(),
            zeros: plan.scalars(),
            running_returns: RunningReturns(vec![0.0; config.envs]),
            gradient_steps: 0,
            policy,
            engine,
            parameters,
            store,
            tasks,
        })
    }

    /// Gives the engine all of the update, and waits for none of it. The store has so many rows after its steps.
    fn launch(&mut self, ends: usize, at: Clock) -> Result<()> {
        let Self { config, engine, tasks, .. } = self;
        let steps = config.batch_steps();
        let sequences = steps / tasks::sequence_length(config, &self.policy.network);
        tasks.written.iter().try_for_each(|&column| engine.reserve(column, steps + ends))?;
        engine.run(tasks.value_steps, Selection::first(sequences))?;
        engine.run(tasks.value_ends, Selection::Range { first: steps, count: ends })?;
        engine.run(tasks.estimate, Selection::first(config.envs))?;

        engine.shuffle(Rng::at(config.seed, Purpose::Shuffle, &[at.updates]).next_u64(), sequences);
        let minibatches = config.train.minibatches.min(sequences);
        for i in (0..config.train.epochs).flat_map(|_| 0..minibatches) {
            if engine.peek(tasks.findings.has_stopped) == Some(1.0) {
                break;
            }
            engine.run(
                tasks.descend,
                Selection::Shuffled((i + 1) * sequences / minibatches - i * sequences / minibatches),
            )?;
        }
        Ok(())
    }

    fn metrics(&self, scalars: &Scalars, at: Clock) -> Result<Metrics> {
        let found = &self.tasks.findings;
        let get = |scalar| f64::from(scalars[scalar]);
        let mut metrics = Metrics(vec![("value_mean", get(found.value_mean))]);
        for &(name, sum) in &found.sums {
            ensure!(
                get(sum).is_finite(),
                "the loss is not finite in update {} ({name} is {}); the policy is kept as it was before\n  \
                 fix: lower train.lr, or turn on normalize.rewards and normalize.observations",
                at.updates + 1,
                get(sum)
            );
            metrics.add(name, get(sum) / get(found.minibatches));
        }
        let spread = if get(found.spread) > 1e-12 { get(found.spread) } else { f64::NAN };
        metrics.add("explained_variance", 1.0 - get(found.unexplained) / spread);
        let train = &self.config.train;
        metrics.add("lr", train.lr_schedule.at(train.lr, at.steps as f64 / self.config.steps as f64).into());
        Ok(metrics)
    }
}

impl Algorithm for OnPolicy {
    fn packer(&self) -> Packer {
        self.store.packer(self.engine.courier())
    }

    fn update(&mut self, batch: &[Rollout], at: Clock) -> Result<Metrics> {
        let mut next = self.policy.clone();
        let ends = self.store.fill(&mut *self.engine, batch)?;
        if self.config.normalize.rewards {
            next.returns.add(&self.running_returns.follow(batch, &self.config.train));
        }
        let mut scalars = self.zeros.clone();
        scalars[self.tasks.inputs.reward_scale] = next.returns.scale(0, next.origin.rules);
        scalars[self.tasks.inputs.remaining] = (1.0 - at.steps as f64 / self.config.steps as f64).max(0.0) as f32;
        scalars[self.tasks.adam.steps] = self.gradient_steps as f32;
        self.engine.write_scalars(&scalars);
        self.launch(ends, at)?;
        next.parameters = self.engine.fetch(self.parameters, Vector::Values)?;
        if let Some(moments) = &mut next.observations {
            batch.iter().filter_map(|rollout| rollout.packed.moments.as_ref()).for_each(|own| moments.add(own));
        }
        next.step = Some(at.steps + self.config.batch_steps() as u64);

        self.engine.read_scalars(&mut scalars)?;
        let metrics = self.metrics(&scalars, at)?;
        self.gradient_steps += scalars[self.tasks.findings.steps_taken] as u64;
        self.policy = next;
        Ok(metrics)
    }

    fn policy(&self) -> Policy {
        self.policy.clone()
    }

    fn gradient_steps(&self) -> u64 {
        self.gradient_steps
    }

    fn save(&self, parts: &mut Parts) -> Result<()> {
        parts.put_floats(RUNNING_RETURNS, &self.running_returns.0);
        for (which, name) in MOMENTS.into_iter().enumerate() {
            parts.put_floats(name, self.engine.fetch(self.parameters, Vector::Moment(which))?.get()?);
        }
        Ok(())
    }

    fn restore(&mut self, parts: &Parts, gradient_steps: u64) -> Result<()> {
        self.gradient_steps = gradient_steps;
        self.running_returns = RunningReturns(parts.floats(RUNNING_RETURNS, self.config.envs)?);
        for (which, name) in MOMENTS.into_iter().enumerate() {
            self.engine.load(
                self.parameters,
                Vector::Moment(which),
                &parts.floats(name, self.policy.network.len())?,
            )?;
        }
        Ok(())
    }
}
