//! An update as tasks for an engine: values, then advantages, then one step for each minibatch.

use troupe_common::config::Config;
use troupe_graph::{Adam, Column, Descent, Parameters, Plan, Rows, Scalar, Task, Var};
use troupe_policy::{Distribution, Network, Outputs};

use super::{Objective, Sample, Step};
use crate::rewards::REWARD_CLIP;
use crate::store::Store;

/// What the host sets before an update.
pub(super) struct Inputs {
    pub reward_scale: Scalar,
    pub remaining: Scalar,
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
    pub value_steps: Task,
    pub value_ends: Task,
    pub estimate: Task,
    pub descend: Task,
}

/// Rows in one of a minibatch's sequences: whole rollouts for a network with memory, and else single steps.
pub(super) fn sequence_length(config: &Config, network: &Network) -> usize {
    if network.state_width() > 0 { config.rollout.length } else { 1 }
}

struct Builder<'a> {
    plan: &'a mut Plan,
    config: &'a Config,
    objective: &'a dyn Objective,
    store: &'a Store,
    policy: Distribution,
    value: Var,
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
        let inputs = Inputs { reward_scale: plan.scalar(), remaining: plan.scalar() };
        let [value_mean, spread, unexplained, minibatches, steps_taken, has_stopped] = [(); 6].map(|()| plan.scalar());
        let mut findings =
            Findings { value_mean, spread, unexplained, sums: Vec::new(), minibatches, steps_taken, has_stopped };
        let written @ [values, ratios, advantages, targets] = [(); 4].map(|()| plan.column(1));
        let adam = Adam::new(plan, parameters);
        let Outputs { policy, value, .. } = store.forward(network, parameters, Rows::listed());
        let value = value.expect("a stochastic head has a value beside it");
        let length = sequence_length(config, network);
        let mut builder = Builder {
            plan,
            config,
            objective,
            store,
            policy,
            value,
            length,
            inputs,
            values,
            ratios,
            advantages,
            targets,
        };
        let (estimate, needs_ratios) = builder.estimate(&findings);
        Self {
            value_steps: builder.value(length, needs_ratios),
            value_ends: builder.value(1, false),
            descend: builder.descend(&adam, parameters, &mut findings),
            inputs: builder.inputs,
            estimate,
            findings,
            adam,
            written,
        }
    }
}

impl Builder<'_> {
    fn value(&mut self, length: usize, with_ratios: bool) -> Task {
        let rows = Rows::listed();
        let log_ratio = self.policy.log_prob(rows.get(self.store.actions)) - rows.get(self.store.log_probs);
        let writes = [(self.values, self.value), (self.ratios, log_ratio.min(20.0).exp())];
        let mut task = self.plan.task(length);
        task.write(&writes[..1 + usize::from(with_ratios)], &[]);
        task.finish()
    }

    /// With whether it reads the ratios.
    fn estimate(&mut self, findings: &Findings) -> (Task, bool) {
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
        });
        let mut task = self.plan.task(self.config.rollout.length);
        let writes = [(self.advantages, estimate.advantage), (self.targets, estimate.target)];
        let found = task.write(&writes, &[value, estimate.target, estimate.target - value]);
        task.set(&[
            (findings.value_mean, found[0].mean()),
            (findings.spread, found[1].variance()),
            (findings.unexplained, found[2].variance()),
        ]);
        (task.finish(), writes.iter().any(|(_, written)| written.reads(self.ratios)))
    }

    fn descend(&mut self, adam: &Adam, parameters: Parameters, findings: &mut Findings) -> Task {
        let rows = Rows::listed();
        let train = &self.config.train;
        let fewest_rows = (self.config.batch_steps() / self.length / train.minibatches).max(1) * self.length;
        let mut task = self.plan.task(self.length);
        let mut advantage = rows.get(self.advantages);
        if self.config.normalize.advantages && fewest_rows > 1 {
            let all = task.summarise(advantage);
            advantage = (advantage - all.mean()) / (all.variance().sqrt() + 1e-8);
        }
        let sample = Sample {
            policy: self.policy.clone(),
            value: self.value,
            action: rows.get(self.store.actions),
            old_log_prob: rows.get(self.store.log_probs),
            old_value: rows.get(self.values),
            advantage,
            target: rows.get(self.targets),
            remaining: self.inputs.remaining.get(),
        };
        let loss = self.objective.loss(&sample);
        let (names, metrics): (Vec<_>, Vec<_>) = loss.metrics.into_iter().unzip();
        let (norm, found) = task.differentiate(loss.total, parameters, &metrics);
        let means: Vec<(&str, Var)> =
            names.into_iter().zip(found.iter().map(|own| own.mean())).chain([("grad_norm", norm)]).collect();

        let counts = 1.0 - findings.has_stopped.get();
        let mut is_taken = means.iter().fold(counts, |so_far, (_, mean)| so_far * mean.is_finite());
        if let Some(stop) = loss.stop {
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
        for (name, mean) in means {
            let sum = task.scalar();
            findings.sums.push((name, sum));
            scalars.push(added(sum, mean));
        }
        let learning_rate = sample.scheduled(train.lr, train.lr_schedule);
        adam.descend(&mut task, Descent { learning_rate, norm, max_norm: train.max_grad_norm, is_taken }, &scalars);
        task.finish()
    }
}
