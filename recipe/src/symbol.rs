//! What a recipe's formulas are made from. Whoever has the rows fills these in.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use troupe_common::config::Schedule;
use troupe_graph::{Var, in_order};
use troupe_policy::distributions::Noise;

use crate::{Net, Observation};

/// One of a network's results.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The outputs of the ensemble's member at this position. A policy has one.
    Member(usize),
    /// The rest are a policy's.
    Value,
    /// The same value, whose gradient reaches no layer that the policy uses.
    ValueAlone,
    Features,
}

/// A number that follows from how far the run is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timed {
    Scheduled(f64, Schedule),
    /// The share of its learning rate that the policy gets, which is less than 1 during and just after a warm-up.
    Ramp,
    /// 1 until twice `train.warmup`, and 0 from twice that on.
    Restraint,
}

impl Timed {
    pub fn get(self) -> Var {
        Symbol::Timed(self).of_width(1)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Symbol {
    /// Its normalised features.
    Numbers(Observation),
    Mask(Observation),
    Action,
    Reward,
    Terminated,
    Discount,
    GoesOn,
    ActorLogProb,
    Info(usize),
    /// With the position of its draw.
    Noise(usize, Noise),
    /// Each of `inputs` is an observation or, where it is `None`, the symbol's next input.
    Output {
        net: Net,
        part: Part,
        inputs: Vec<Option<Observation>>,
    },
    /// A learnt number or, of a policy, the log standard deviations.
    Parameter(Net),
    Kept(usize),
    /// The next three are of the symbol's input.
    Following,
    Mean,
    Variance,
    /// The mean that a stage has logged under this name.
    Logged(String),
    Variable(usize),
    Timed(Timed),
}

impl Symbol {
    pub fn of_width(&self, width: usize) -> Var {
        Var::symbol(self, &[], width)
    }

    pub fn all_in(formulas: &[Var]) -> impl Iterator<Item = (Self, Var)> + use<> {
        in_order(formulas).into_iter().filter_map(|var| Some((var.as_symbol()?, var)))
    }

    /// Whether it reads the observation that a step led to.
    pub fn reads_next(&self) -> bool {
        match self {
            Self::Output { inputs, .. } => inputs.contains(&Some(Observation::Next)),
            other => *other == Self::Numbers(Observation::Next),
        }
    }
}

/// Whether it is the same for every row.
pub(crate) fn is_scalar(formula: Var) -> bool {
    let mut scalars = HashSet::new();
    for var in in_order(&[formula]) {
        let is_scalar = match var.as_symbol() {
            Some(Symbol::Mean | Symbol::Variance | Symbol::Parameter(_)) => true,
            Some(symbol) => matches!(symbol, Symbol::Logged(_) | Symbol::Variable(_) | Symbol::Timed(_)),
            None => !var.is_scan() && var.inputs().iter().all(|input| scalars.contains(input)),
        };
        scalars.extend(is_scalar.then_some(var));
    }
    scalars.contains(&formula)
}

/// The draws that these formulas read, in the order that they were made in, each with its first column among all.
pub fn noise_in(formulas: &[Var]) -> Vec<(Var, Noise, usize)> {
    let draw =
        |(symbol, var)| if let Symbol::Noise(position, kind) = symbol { Some((position, var, kind)) } else { None };
    let mut draws: Vec<_> = Symbol::all_in(formulas).filter_map(draw).collect();
    draws.sort_by_key(|(position, ..)| *position);
    let mut end = 0;
    let place = |(_, var, kind): (usize, Var, Noise)| {
        end += var.width();
        (var, kind, end - var.width())
    };
    draws.into_iter().map(place).collect()
}
