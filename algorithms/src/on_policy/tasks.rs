//! An update as tasks for an engine: values, then advantages, then one step for each minibatch.

use troupe_common::config::Config;
use troupe_graph::{Adam, Column, Descent, Parameters, Plan, Rows, Scalar, Summary, Task, Var};
use troupe_policy::{Network, Outputs};

use super::{Objective, Sample, Step};
use crate::rewards::REWARD_CLIP;
use crate::store::Store;

/// What the host sets before an update.
pub(super) struct Inputs {
    pub reward_scale: Scalar,
    pub remaining: Scalar,
    /// The share of the learning rate that is in use, which is less than 1 just after a warm-up.
    pub ramp: Scalar,
}

/// What an update leaves for the host. All are 0 before it.
pub(super) struct Findings {
    pub value_mean: Scalar,
    /// The variance of the targets, and of what the values miss of them.
    pub spread: Scalar,
    pub unexplained: Scalar,
    /// Sums over the minibatches: of the objective's metrics, and last of the gradient's norm.
    pub sums: Vec<(&'static str, Scalar)>,
    pub minibatches: Scalar,
    pub steps_taken: Scalar,
    /// Once it is 1, a minibatch changes nothing.
    pub has_stopped: Scalar,
}

pub(super) struct Tasks {
    pub inputs: Inputs,
    pub findings: Findings,
    pub adam: Adam,
    /// The columns that the tasks write.
    pub written: [Column; 4],
    /// Values of the steps, values of the ends, and advantages, unless the loss needs none.
    pub estimate: Option<[Task; 3]>,
    pub descend: Task,
    /// A step that moves only the critic, where there is a warm-up.
    pub warm_up: Option<Task>,
}

/// Rows in one of a minibatch's sequences: whole rollouts for a network with memory, and else single steps.
pub(super) fn sequence_length(config: &Config, network: &Network) -> usize {
    if network.state_width() > 0 { config.rollout.length } else { 1 }
}

/// Statistics over the rows that are steps, in a pass that may also have blanks.
#[derive(Clone, Copy)]
struct Steps {
    /// 1 for a step and 0 for a blank, unless there can be no blanks.
    weight: Option<Var>,
}

impl Steps {
    fn weigh(self, value: Var) -> Var {
        self.weight.map_or(value, |weight| weight.select(value, 0.0))
    }

    /// What to summarise for these values. The last is the weight, if there is one.
    fn summaries(self, values: &[Var]) -> Vec<Var> {
        values.iter().map(|&value| self.weigh(value)).chain(self.weight).collect()
    }

    /// The share of the rows that are steps.
    fn share(self, found: &[Summary]) -> Option<Var> {
        self.weight.and(found.last()).map(|weights| weights.mean())
    }

    fn mean(self, found: &[Summary], position: usize) -> Var {
        self.share(found).map_or(found[position].mean(), |share| found[position].mean() / share)
    }

    fn variance(self, found: &[Summary], position: usize) -> Var {
        let Some(share) = self.share(found) else { return found[position].variance() };
        (found[position].variance() / share - self.mean(found, position).square() * (1.0 - share)).max(0.0)
    }
}

struct Builder<'a> {
    plan: &'a mut Plan,
    config: &'a Config,
    objective: &'a dyn Objective,
    store: &'a Store,
    network: &'a Network,
    parameters: Parameters,
    adam: Adam,
    length: usize,
    inputs: Inputs,
    values: Column,
    ratios: Column,
    advantages: Column,
    targets: Column,
}

impl Tasks {
    pub fn new(
        plan: &mut Plan,
        objective: &dyn Objective,
        config: &Config,
        (network, parameters): (&Network, Parameters),
        store: &Store,
    ) -> Self {
        let inputs = Inputs { reward_scale: plan.scalar(), remaining: plan.scalar(), ramp: plan.scalar() };
        let [value_mean, spread, unexplained, minibatches, steps_taken, has_stopped] = [(); 6].map(|()| plan.scalar());
        let mut findings =
            Findings { value_mean, spread, unexplained, sums: Vec::new(), minibatches, steps_taken, has_stopped };
        let written @ [values, ratios, advantages, targets] = [(); 4].map(|()| plan.column(1));
        let adam = Adam::new(plan, parameters);
        let length = sequence_length(config, network);
        let mut builder = Builder {
            plan,
            config,
            objective,
            store,
            network,
            parameters,
            adam,
            length,
            inputs,
            values,
            ratios,
            advantages,
            targets,
        };
        let estimate = builder
            .estimate(&findings)
            .map(|(estimate, needs_ratios)| [builder.value(length, needs_ratios), builder.value(1, false), estimate]);
        let has_values = estimate.is_some();
        Self {
            descend: builder.descend(has_values, false, &mut findings),
            warm_up: (has_values && config.train.warmup > 0).then(|| builder.descend(true, true, &mut findings)),
            inputs: builder.inputs,
            estimate,
            findings,
            adam,
            written,
        }
    }
}

const HAS_VALUE: &str = "a stochastic head has a value beside it";

impl Builder<'_> {
    fn value(&mut self, length: usize, with_ratios: bool) -> Task {
        let rows = Rows::listed();
        let Outputs { policy, value, .. } = self.store.forward(self.network, self.parameters, rows);
        let log_ratio = policy.log_prob(rows.get(self.store.actions)) - rows.get(self.store.log_probs);
        let writes = [(self.values, value.expect(HAS_VALUE)), (self.ratios, log_ratio.min(20.0).exp())];
        let mut task = self.plan.task(length);
        task.write(&writes[..1 + usize::from(with_ratios)], &[]);
        task.finish()
    }

    /// With whether it reads the ratios.
    fn estimate(&mut self, findings: &Findings) -> Option<(Task, bool)> {
        let rows = Rows::listed();
        let next = rows.follow(self.store.next);
        let mut reward = rows.get(self.store.rewards);
        if let Some(clip) = self.config.train.reward_clip {
            reward = reward.clamp(-clip, clip);
        }
        if self.config.normalize.rewards {
            reward = (reward * self.inputs.reward_scale.get()).clamp(-REWARD_CLIP, REWARD_CLIP);
        }
        let value = rows.get(self.values);
        let estimate = self.objective.estimate(&Step {
            reward,
            value,
            next_value: rows.get(self.store.terminated).select(0.0, next.get(self.values)),
            goes_on: rows.get(self.store.goes_on),
            ratio: rows.get(self.ratios),
            next_ratio: next.get(self.ratios),
        })?;
        let steps = Steps { weight: self.store.gaps.map(|gaps| rows.get(gaps.is_step)) };
        let mut task = self.plan.task(self.config.rollout.length);
        let writes = [(self.advantages, estimate.advantage), (self.targets, estimate.target)];
        let found = task.write(&writes, &steps.summaries(&[value, estimate.target, estimate.target - value]));
        task.set(&[
            (findings.value_mean, steps.mean(&found, 0)),
            (findings.spread, steps.variance(&found, 1)),
            (findings.unexplained, steps.variance(&found, 2)),
        ]);
        Some((task.finish(), writes.iter().any(|(_, written)| written.reads(self.ratios))))
    }

    fn descend(&mut self, has_values: bool, is_warm_up: bool, findings: &mut Findings) -> Task {
        let rows = self.store.gaps.map_or(Rows::listed(), |gaps| Rows::listed().follow(gaps.listed));
        // Only a whole sequence can bring blanks into a minibatch.
        let steps = Steps { weight: self.store.gaps.filter(|_| self.length > 1).map(|gaps| rows.get(gaps.is_step)) };
        let outputs = self.store.forward(self.network, self.parameters, rows);
        let train = &self.config.train;
        let fewest_rows = (self.store.capacity() / self.length / train.minibatches).max(1) * self.length;
        let mut task = self.plan.task(self.length);
        let mut advantage = rows.get(self.advantages);
        let normalises = has_values && self.config.normalize.advantages && fewest_rows > 1;
        let summaries = steps.summaries(&[advantage][..normalises.into()]);
        let before = if summaries.is_empty() { Vec::new() } else { task.write(&[], &summaries) };
        if normalises {
            advantage = (advantage - steps.mean(&before, 0)) / (steps.variance(&before, 0).sqrt() + 1e-8);
        }
        let sample = Sample {
            policy: outputs.policy,
            value: if is_warm_up { outputs.value_alone } else { outputs.value }.expect(HAS_VALUE),
            action: rows.get(self.store.actions),
            old_log_prob: rows.get(self.store.log_probs),
            old_value: rows.get(self.values),
            advantage,
            target: rows.get(self.targets),
            remaining: self.inputs.remaining.get(),
        };
        let loss = self.objective.loss(&sample);
        let total = if is_warm_up { train.value_coef * (sample.value - sample.target).square() } else { loss.total };
        let total = steps.share(&before).map_or(total, |share| steps.weigh(total) / share);
        let (names, metrics): (Vec<_>, Vec<_>) = loss.metrics.into_iter().unzip();
        let (norm, found) = task.differentiate(total, self.parameters, &steps.summaries(&metrics));
        let means = names.into_iter().enumerate().map(|(position, name)| (name, steps.mean(&found, position)));
        let means: Vec<(&str, Var)> = means.chain([("grad_norm", norm)]).collect();

        let counts = 1.0 - findings.has_stopped.get();
        let mut is_taken = means.iter().fold(counts, |so_far, (_, mean)| so_far * mean.is_finite());
        if let Some(stop) = loss.stop.filter(|_| !is_warm_up) {
            let (_, mean) =
                means.iter().find(|(name, _)| *name == stop.metric).expect("a stop names one of the metrics");
            is_taken = is_taken * (1.0 - mean.is_above(stop.above) * findings.minibatches.get().is_above(0.0));
        }
        let added = |sum: Scalar, term: Var| (sum, sum.get() + counts.select(term, 0.0));
        let mut scalars = vec![
            added(findings.minibatches, counts),
            added(findings.steps_taken, is_taken),
            (findings.has_stopped, 1.0 - is_taken),
        ];
        if findings.sums.is_empty() {
            findings.sums.extend(means.iter().map(|(name, _)| (*name, task.scalar())));
        }
        scalars.extend(findings.sums.iter().zip(means).map(|(&(_, sum), (_, mean))| added(sum, mean)));
        let learning_rate = sample.scheduled(train.lr, train.lr_schedule) * self.inputs.ramp.get();
        let descent = Descent { learning_rate, norm, max_norm: train.max_grad_norm, is_taken };
        self.adam.descend(&mut task, descent, &scalars);
        task.finish()
    }
}
