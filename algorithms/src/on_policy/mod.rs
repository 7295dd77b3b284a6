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
use crate::store::{Filled, Store};
use crate::{Algorithm, Clock, Packer, Rollout, Slots};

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

/// To five binary digits, so that a GPU, which captures each size of minibatch anew, meets few. The shuffle runs on
/// from one epoch into the next, so no row is favoured.
fn rounded(size: usize) -> usize {
    let unit = 1 << size.ilog2().saturating_sub(4);
    (size + unit / 2) / unit * unit
}

impl OnPolicy {
    pub fn new(
        objective: &dyn Objective,
        config: &Config,
        policy: Policy,
        slots: Slots,
        make: MakeEngine,
    ) -> Result<Self> {
        let network = &*policy.network;
        let mut plan = Plan::default();
        let parameters = network.add_parameters(&mut plan);
        let store = Store::new(&mut plan, config, &policy, slots);
        let tasks = Tasks::new(&mut plan, objective, config, (network, parameters), &store);
        let mut engine = make(&plan, network)?;
        engine.load(parameters, Vector::Values, policy.parameters.get()?)?;
        Ok(Self {
            config: config.clone(),
            zeros: plan.scalars(),
            running_returns: RunningReturns(vec![0.0; slots.count]),
            gradient_steps: 0,
            policy,
            engine,
            parameters,
            store,
            tasks,
        })
    }

    /// The share of the learning rate to use. Adam knows nothing of the policy's gradients when a warm-up ends.
    fn ramp(&self, at: Clock) -> f32 {
        let warmup = self.config.train.warmup;
        let is_rising = self.tasks.warm_up.is_some() && at.steps >= warmup;
        if is_rising { ((at.steps_after - warmup) as f32 / warmup as f32).min(1.0) } else { 1.0 }
    }

    /// Gives the engine all of the update, and waits for none of it.
    fn launch(&mut self, Filled { ends, sequences }: Filled, at: Clock) -> Result<()> {
        let Self { config, engine, tasks, store, .. } = self;
        let rows = store.capacity();
        let most = rows / tasks::sequence_length(config, &self.policy.network);
        let key = Rng::at(config.seed, Purpose::Shuffle, &[at.updates]).next_u64();
        if !engine.keeps_rows_apart() {
            // It also seeds what an encoder draws while it is valued.
            engine.shuffle(key, sequences);
        }
        if let Some([value_steps, value_ends, estimate]) = tasks.estimate {
            tasks.written.iter().try_for_each(|&column| engine.reserve(column, rows + ends))?;
            engine.run(value_steps, Selection::first(most))?;
            engine.run(value_ends, Selection::Range { first: rows, count: ends })?;
            engine.run(estimate, Selection::first(rows / config.rollout.length))?;
        }
        engine.shuffle(key, sequences);
        let task = tasks.warm_up.filter(|_| at.steps < config.train.warmup).unwrap_or(tasks.descend);
        let minibatches = config.train.minibatches.min(sequences);
        for i in (0..config.train.epochs).flat_map(|_| 0..minibatches) {
            if engine.peek(tasks.findings.has_stopped) == Some(1.0) {
                break;
            }
            let size = (i + 1) * sequences / minibatches - i * sequences / minibatches;
            engine.run(task, Selection::Shuffled(if sequences == most { size } else { rounded(size) }))?;
        }
        Ok(())
    }

    fn metrics(&self, scalars: &Scalars, at: Clock) -> Result<Metrics> {
        let found = &self.tasks.findings;
        let get = |scalar| f64::from(scalars[scalar]);
        let mut metrics = Metrics::default();
        self.tasks.estimate.inspect(|_| metrics.add("value_mean", get(found.value_mean)));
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
        self.tasks.estimate.inspect(|_| metrics.add("explained_variance", 1.0 - get(found.unexplained) / spread));
        let train = &self.config.train;
        let learning_rate = train.lr_schedule.at(train.lr, at.steps as f64 / self.config.steps as f64);
        metrics.add("lr", (learning_rate * self.ramp(at)).into());
        Ok(metrics)
    }
}

impl Algorithm for OnPolicy {
    fn packer(&self) -> Packer {
        self.store.packer(self.engine.courier())
    }

    fn update(&mut self, batch: &[Rollout], at: Clock) -> Result<Metrics> {
        let mut next = self.policy.clone();
        let filled = self.store.fill(&mut *self.engine, batch)?;
        if filled.sequences == 0 {
            self.policy.step = Some(at.steps_after);
            return Ok(Metrics::default());
        }
        if self.config.normalize.rewards {
            next.returns.add(&self.running_returns.follow(batch, &self.config.train));
        }
        let mut scalars = self.zeros.clone();
        scalars[self.tasks.inputs.reward_scale] = next.returns.scale(0, next.origin.rules);
        scalars[self.tasks.inputs.remaining] = (1.0 - at.steps as f64 / self.config.steps as f64).max(0.0) as f32;
        scalars[self.tasks.inputs.ramp] = self.ramp(at);
        scalars[self.tasks.adam.steps] = self.gradient_steps as f32;
        self.engine.write_scalars(&scalars);
        self.launch(filled, at)?;
        next.parameters = self.engine.fetch(self.parameters, Vector::Values)?;
        if let Some(moments) = next.observations.as_mut().filter(|_| !self.config.normalize.frozen) {
            batch.iter().filter_map(|rollout| rollout.packed.moments.as_ref()).for_each(|own| moments.add(own));
        }
        next.step = Some(at.steps_after);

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
        self.running_returns = RunningReturns(parts.floats(RUNNING_RETURNS, self.running_returns.0.len())?);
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
