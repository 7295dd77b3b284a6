//! The acting graph: what a policy's last layer is, and the formulas that make actions of it.
//!
//! An algorithm's recipe declares it. Actors and policy files hold it, and so need to know no algorithm.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use troupe_common::actions::ActionLayout;
use troupe_common::limits;
use troupe_graph::{Formulas, Limits, Var, in_order};

use crate::distributions::{ActionValues, Deterministic, Draw, Noise, SquashedGaussian, Stochastic};

/// The layers that a policy's network ends in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub outputs: usize,
    /// Whether it also estimates the state's value. Its weights then start orthogonal, and else as PyTorch's do.
    pub has_value: bool,
    /// Whether it has a log standard deviation for each real number of an action, the same in every state.
    pub has_log_std: bool,
}

/// What the formulas of a head are made from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Given {
    Outputs,
    Value,
    LogStd,
    Mask,
    /// The columns of noise from this one on.
    Noise(usize),
    /// Only `log_prob` reads it.
    Action,
}

impl Given {
    pub fn of_width(self, width: usize) -> Var {
        Var::symbol(&self, &[], width)
    }
}

/// The formulas of a head or, in a file, their positions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decisions<T> {
    pub greedy: T,
    pub sampled: T,
    pub log_prob: Option<T>,
    pub value: Option<T>,
    /// Laid out as a mask is.
    pub probabilities: Option<T>,
}

impl<T: Copy> Decisions<T> {
    pub fn of(greedy: T, sampled: T) -> Self {
        Self { greedy, sampled, log_prob: None, value: None, probabilities: None }
    }

    pub fn all(&self) -> Vec<T> {
        [Some(self.greedy), Some(self.sampled), self.log_prob, self.value, self.probabilities]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn map<U>(&self, mut change: impl FnMut(T) -> Result<U>) -> Result<Decisions<U>> {
        Ok(Decisions {
            greedy: change(self.greedy)?,
            sampled: change(self.sampled)?,
            log_prob: self.log_prob.map(&mut change).transpose()?,
            value: self.value.map(&mut change).transpose()?,
            probabilities: self.probabilities.map(change).transpose()?,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub outline: Outline,
    /// The kind of each run of columns, and its length.
    pub noise: Vec<(Noise, usize)>,
    pub decisions: Decisions<Var>,
}

/// A head as it is stored and sent.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredHead {
    outline: Outline,
    noise: Vec<(Noise, usize)>,
    formulas: Formulas,
    decisions: Decisions<usize>,
}

fn mask(actions: &ActionLayout) -> Option<Var> {
    (actions.mask_width > 0).then(|| Given::Mask.of_width(actions.mask_width))
}

impl Head {
    fn new(outline: Outline, decide: impl FnOnce(Var, Draw) -> Decisions<Var>) -> Self {
        let mut noise: Vec<(Noise, usize)> = Vec::new();
        let mut draw = |kind, width| {
            let start = noise.iter().map(|(_, width)| width).sum();
            noise.push((kind, width));
            Given::Noise(start).of_width(width)
        };
        let decisions = decide(Given::Outputs.of_width(outline.outputs), &mut draw);
        Self { outline, noise, decisions }
    }

    fn plain(outputs: usize) -> Outline {
        Outline { outputs, has_value: false, has_log_std: false }
    }

    /// With the state's value beside it.
    pub fn stochastic(actions: &ActionLayout) -> Self {
        let has_log_std = actions.reals() > 0;
        Self::new(Outline { outputs: actions.head_width(), has_value: true, has_log_std }, |outputs, draw| {
            let log_std = has_log_std.then(|| Given::LogStd.of_width(actions.reals()));
            let policy = Stochastic::new(actions, outputs, log_std, mask(actions));
            Decisions {
                log_prob: Some(policy.log_prob(Given::Action.of_width(actions.width()))),
                value: Some(Given::Value.of_width(1)),
                probabilities: policy.probabilities(),
                ..Decisions::of(policy.mode(), policy.sample(draw))
            }
        })
    }

    pub fn squashed_gaussian(actions: &ActionLayout) -> Self {
        Self::new(Self::plain(2 * actions.width()), |outputs, draw| {
            let policy = SquashedGaussian::new(outputs);
            Decisions::of(policy.mode(), policy.sample(draw).0)
        })
    }

    /// Sampling adds noise with this standard deviation.
    pub fn deterministic(actions: &ActionLayout, deviation: f64) -> Self {
        Self::new(Self::plain(actions.width()), |outputs, draw| {
            let policy = Deterministic { outputs };
            Decisions::of(policy.mode(), policy.sample(deviation, draw))
        })
    }

    /// Sampling takes a random legal action with the chance `epsilon`.
    pub fn action_values(actions: &ActionLayout, epsilon: f64) -> Self {
        Self::new(Self::plain(actions.head_width()), |outputs, draw| {
            let policy = ActionValues::new(outputs, mask(actions));
            Decisions {
                value: Some(policy.best_value()),
                probabilities: Some(policy.probabilities(epsilon)),
                ..Decisions::of(policy.mode(), policy.sample(epsilon, draw))
            }
        })
    }

    pub fn noise_width(&self) -> usize {
        self.noise.iter().map(|(_, width)| width).sum()
    }

    pub fn store(&self) -> StoredHead {
        let (formulas, positions) = Formulas::of(&self.decisions.all());
        let decisions = self.decisions.map(|var| Ok(positions[&var])).expect("each has a position");
        StoredHead { outline: self.outline, noise: self.noise.clone(), formulas, decisions }
    }
}

impl StoredHead {
    /// An error unless every engine can run it for these actions.
    pub fn read(&self, actions: &ActionLayout) -> Result<Head> {
        let Outline { outputs, has_value, has_log_std } = self.outline;
        let noise = self.noise.iter().fold(0usize, |sum, (_, width)| sum.saturating_add(*width));
        ensure!((1..=limits::SPACE_SIZE).contains(&outputs), "it has {outputs} outputs");
        ensure!(!has_log_std || actions.reals() > 0, "it has a standard deviation for no real action");
        let limits = Limits { columns: limits::RECIPE_COLUMNS + 64 * actions.head_width() };
        ensure!(noise <= limits.columns, "it draws {noise} random numbers for each action");
        let has_width = |given: &Given, width: usize| match *given {
            Given::Outputs => width == outputs,
            Given::Value => has_value && width == 1,
            Given::LogStd => has_log_std && width == actions.reals(),
            Given::Mask => width == actions.mask_width,
            Given::Noise(start) => start.checked_add(width).is_some_and(|end| end <= noise),
            Given::Action => width == actions.width(),
        };
        let vars = self.formulas.read(limits, has_width)?;
        let decisions = self.decisions.map(|at| vars.get(at).copied().context("it names a formula that it lacks"))?;
        let reads = |formula: Var, is_it: fn(Given) -> bool| {
            in_order(&[formula]).iter().filter_map(|var| var.as_symbol()).any(is_it)
        };
        let Decisions { greedy, sampled, log_prob, value, probabilities } = decisions;
        for (name, formula, width) in [
            ("greedy action", Some(greedy), actions.width()),
            ("sampled action", Some(sampled), actions.width()),
            ("log-probability", log_prob, 1),
            ("value", value, 1),
            ("list of probabilities", probabilities, actions.choices().sum()),
        ] {
            let Some(formula) = formula else { continue };
            ensure!(formula.width() == width, "its {name} has {} numbers, and must have {width}", formula.width());
            ensure!(
                reads(formula, |given| matches!(given, Given::Outputs | Given::Value)),
                "its {name} does not read the network"
            );
            let is_random = reads(formula, |given| matches!(given, Given::Noise(_)));
            ensure!(name == "sampled action" || !is_random, "its {name} reads noise");
            ensure!(
                name == "log-probability" || !reads(formula, |given| given == Given::Action),
                "its {name} reads an action"
            );
        }
        Ok(Head { outline: self.outline, noise: self.noise.clone(), decisions })
    }
}

#[cfg(test)]
mod tests;
