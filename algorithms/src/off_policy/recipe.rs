//! What an off-policy algorithm declares one gradient step with.

use std::rc::Rc;

use anyhow::Result;
use troupe_common::config::Config;
use troupe_graph::{Adam, Descent, Parameters, Plan, Rows, Scalar, Task, Var};
use troupe_policy::{Critics, Memory, Network, ObservationColumns, Outputs, Policy};

use super::minibatches::Columns;

/// A step, or several in a row, from the replay buffer.
pub(crate) struct Transition {
    pub observation: ObservationColumns,
    pub action: Var,
    /// The discounted sum over its steps.
    pub reward: Var,
    /// γ to the power of its steps, or 0 where the episode terminated.
    pub discount: Var,
    /// What its last step led to, even where the episode was cut off there.
    pub next: ObservationColumns,
    /// Two draws of a standard normal for each real number of an action.
    pub noise: [Var; 2],
}

/// A network with one set of weights.
#[derive(Clone)]
pub(crate) struct Weighted<N> {
    network: N,
    parameters: Parameters,
}

impl Weighted<&Network> {
    pub fn of(&self, observation: &ObservationColumns) -> Outputs {
        self.network.forward(
            self.parameters,
            observation,
            Rows::listed(),
            Memory { first: 0.0.into(), keep: 0.0.into() },
        )
    }
}

impl Weighted<Rc<Critics<'_>>> {
    pub fn q(&self, observation: &ObservationColumns, action: Var) -> [Var; 2] {
        self.network.values(self.parameters, observation, action)
    }
}

impl Weighted<()> {
    pub fn get(&self) -> Var {
        self.parameters.get(0..1)
    }
}

pub(super) struct WeightSet {
    /// What its parts of a checkpoint start with. Empty for the policy's.
    pub prefix: String,
    pub parameters: Parameters,
    pub initial: Vec<f32>,
    /// With the gradient steps between two of its own.
    pub adam: Option<(Adam, u64)>,
}

/// A part of a gradient step.
pub(super) struct Stage {
    pub task: Task,
    pub reads_rows: bool,
    /// It runs in the last of each so many steps.
    pub every: u64,
    /// Each metric, and its sum over an update.
    pub sums: Vec<(&'static str, Scalar)>,
}

const CRITICS: &str = "critics.";
/// The weight of [`Recipe::restrained`]'s pull at first. It was chosen on Pendulum.
const PULL: f64 = 10.0;

#[derive(Clone, Copy)]
pub(super) struct LearningRates {
    /// A warm-up holds it back. SAC's temperature has it too, as it would run away under a policy that cannot answer.
    pub policy: Scalar,
    pub critics: Scalar,
    /// How much of [`Recipe::restrained`]'s pull is left.
    pub restraint: Scalar,
}

/// Each call to `descend` or `follow` adds a stage, and they run in that order.
pub(crate) struct Recipe<'a> {
    pub(super) plan: Plan,
    config: &'a Config,
    network: &'a Network,
    pub(super) columns: Columns,
    /// The first is the policy's.
    pub(super) sets: Vec<WeightSet>,
    pub(super) stages: Vec<Stage>,
    pub(super) learning_rates: LearningRates,
    every: u64,
}

impl<'a> Recipe<'a> {
    pub(super) fn new(config: &'a Config, policy: &'a Policy) -> Result<Self> {
        let mut plan = Plan::default();
        let parameters = policy.network.add_parameters(&mut plan);
        let own =
            WeightSet { prefix: String::new(), parameters, initial: policy.parameters.get()?.clone(), adam: None };
        let columns = Columns::new(&mut plan, policy);
        let learning_rates = LearningRates { policy: plan.scalar(), critics: plan.scalar(), restraint: plan.scalar() };
        Ok(Self {
            plan,
            config,
            network: &policy.network,
            columns,
            sets: vec![own],
            stages: Vec::new(),
            learning_rates,
            every: 1,
        })
    }

    pub fn transition(&self) -> Transition {
        let Columns { observations: [observation, next], actions, rewards, discounts, noise } = self.columns.clone();
        let rows = Rows::listed();
        let half = noise.width() / 2;
        Transition {
            observation,
            action: rows.get(actions),
            reward: rows.get(rewards),
            discount: rows.get(discounts),
            next,
            noise: [0, half].map(|start| rows.get(noise).columns(start..start + half)),
        }
    }

    /// The network that actors get.
    pub fn policy(&self) -> Weighted<&'a Network> {
        Weighted { network: self.network, parameters: self.sets[0].parameters }
    }

    fn add<N>(&mut self, network: N, prefix: String, parameters: Parameters, initial: Vec<f32>) -> Weighted<N> {
        self.sets.push(WeightSet { prefix, parameters, initial, adam: None });
        Weighted { network, parameters }
    }

    pub fn critics(&mut self) -> Result<Weighted<Rc<Critics<'a>>>> {
        let critics = Critics::new(self.network)?;
        let parameters = critics.add_parameters(&mut self.plan);
        let initial = critics.initial_parameters(self.config.seed);
        Ok(self.add(Rc::new(critics), CRITICS.into(), parameters, initial))
    }

    fn set_of<N>(&mut self, weighted: &Weighted<N>) -> &mut WeightSet {
        self.sets.iter_mut().find(|set| set.parameters == weighted.parameters).expect("this recipe made it")
    }

    /// A copy, for [`Recipe::follow`] to move.
    pub fn target_of<N: Clone>(&mut self, leader: &Weighted<N>) -> Weighted<N> {
        let parameters = self.plan.parameters_like(leader.parameters);
        let WeightSet { prefix, initial, .. } = self.set_of(leader);
        let (prefix, initial) = (format!("{prefix}target."), initial.clone());
        self.add(leader.network.clone(), prefix, parameters, initial)
    }

    /// One number to learn, which starts at 0.
    pub fn number(&mut self, name: &str) -> Weighted<()> {
        let parameters = self.plan.parameters(vec![vec![1]]);
        self.add((), format!("{name}."), parameters, vec![0.0])
    }

    /// All that is declared after this runs only once in `train.target_every` gradient steps.
    pub fn only_when_targets_move(&mut self) {
        self.every = self.config.train.target_every;
    }

    /// After a warm-up, the critics know only what a good policy does, and flatter other actions. So for a while the
    /// policy's loss also pulls `action` towards the buffer's, in proportion to its `value`, as in TD3+BC.
    pub fn restrained(&self, loss: Var, action: Var, value: Var) -> Var {
        if self.config.train.warmup == 0 {
            return loss;
        }
        let distance = (action - self.transition().action).square().sum();
        loss + PULL * self.learning_rates.restraint.get() * (1.0 + value.abs().detach()) * distance
    }

    /// A step of Adam on the mean of `loss`, which changes only `trained`. Gives the minibatch's mean of each metric.
    pub fn descend<N, const M: usize>(
        &mut self,
        trained: &Weighted<N>,
        loss: Var,
        metrics: [(&'static str, Var); M],
    ) -> [Var; M] {
        let adam = Adam::new(&mut self.plan, trained.parameters);
        self.set_of(trained).adam = Some((adam, self.every));
        let is_critics = self.set_of(trained).prefix == CRITICS;
        let mut task = self.plan.task(1);
        let (norm, found) = task.differentiate(loss, trained.parameters, &metrics.map(|(_, value)| value));
        let means: [Var; M] = std::array::from_fn(|position| found[position].mean());
        let is_first = self.stages.is_empty();
        let reported = metrics.iter().map(|(name, _)| *name).zip(means).chain(is_first.then_some(("grad_norm", norm)));
        let reported: Vec<_> = reported.map(|(name, mean)| (name, task.scalar(), mean)).collect();
        let LearningRates { policy, critics, .. } = self.learning_rates;
        let descent = Descent {
            learning_rate: if is_critics { critics } else { policy }.get(),
            norm,
            max_norm: self.config.train.max_grad_norm,
            is_taken: 1.0.into(),
        };
        adam.descend(
            &mut task,
            descent,
            &reported.iter().map(|&(_, sum, mean)| (sum, sum.get() + mean)).collect::<Vec<_>>(),
        );
        let sums = reported.into_iter().map(|(name, sum, _)| (name, sum)).collect();
        self.stages.push(Stage { task: task.finish(), reads_rows: true, every: self.every, sums });
        means
    }

    /// Moves a target `train.tau` of the way to its leader.
    pub fn follow<N>(&mut self, target: &Weighted<N>, leader: &Weighted<N>) {
        let mut task = self.plan.task(1);
        task.follow(target.parameters, leader.parameters, self.config.train.tau as f32);
        self.stages.push(Stage { task: task.finish(), reads_rows: false, every: self.every, sums: Vec::new() });
    }
}
