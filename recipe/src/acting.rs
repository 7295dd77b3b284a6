//! Declaring how the policy acts and explores.

use std::collections::HashMap;

use anyhow::Result;
use troupe_common::actions::Component;
use troupe_common::{refusal, refuse};
use troupe_graph::Var;
use troupe_policy::distributions::Stochastic;
use troupe_policy::{Decisions, Epsilon, Given, Head};

use crate::{Body, Net, Observation, Part, Recipe, Symbol, noise_in};

impl Recipe {
    fn refuse_actions(&self, takes: &str) -> Result<()> {
        let actions = self.actions();
        let able = match (self.has_one_choice(), actions.are_bounded_reals()) {
            (true, _) => "--algo dqn or ppo",
            (_, true) => "--algo csac, sac, td3 or ppo",
            _ if actions.reals() == actions.width() => {
                "a Box with a finite low and high, or --algo ppo, which takes any"
            }
            _ => "--algo ppo, which takes any",
        };
        let name = self.config.algorithm_name();
        refuse!("{name} takes {takes}, and the action space is {}\n  fix: use {able}", self.network.spaces.action)
    }

    fn has_one_choice(&self) -> bool {
        matches!(self.actions().components[..], [Component::Choice { .. }])
    }

    pub fn require_one_choice(&self) -> Result<()> {
        if self.has_one_choice() { Ok(()) } else { self.refuse_actions("one discrete choice") }
    }

    pub fn require_bounded_reals(&self) -> Result<()> {
        match self.actions() {
            actions if actions.are_bounded_reals() => Ok(()),
            actions if actions.reals() == actions.width() => self.refuse_actions("only actions with finite bounds"),
            _ => self.refuse_actions("only continuous actions"),
        }
    }

    /// The distribution of a policy that was made with [`Head::stochastic`].
    pub fn stochastic(&self, observation: Observation) -> Result<Stochastic> {
        let outputs = self.outputs(Net::POLICY, observation)?;
        Ok(Stochastic::new(self.actions(), outputs, self.log_std(Net::POLICY), self.mask(observation)))
    }

    /// Has actors take random actions as the `explore` settings say. Gives the last ε, which the head is to have.
    pub fn explore_by_epsilon(&mut self) -> Result<f64> {
        let [start, end, fraction] =
            ["explore.start", "explore.end", "explore.fraction"].map(|key| self.setting::<f64>(key));
        let epsilon = Epsilon { start: start?, end: end?, steps: fraction? * self.config.steps as f64 };
        if !(0.0 <= epsilon.end && epsilon.end <= epsilon.start && epsilon.start <= 1.0 && epsilon.steps >= 0.0) {
            refuse!(
                "ε cannot go from {} to {}\n  fix: keep 0 ≤ explore.end ≤ explore.start ≤ 1",
                epsilon.start,
                epsilon.end
            );
        }
        self.behaviour.epsilon = Some(epsilon);
        Ok(epsilon.end)
    }

    /// Says what actors make of the policy network's results for [`Observation::This`]. `log_prob` is of the step's action.
    pub fn act(&mut self, decisions: Decisions<Var>) -> Result<()> {
        let Body::Policy(outline) = self.weights_of(Net::POLICY)?.body else { unreachable!("the policy is the first") };
        let draws = noise_in(&decisions.all());
        let mut fill = |var: Var, _: &[Var]| {
            let given = match var.as_symbol().expect("a recipe has only its own symbols") {
                Symbol::Output { net: Net::POLICY, part, inputs } if inputs == [Some(Observation::This)] => {
                    match part {
                        Part::Member(_) => Some(Given::Outputs),
                        Part::Value | Part::ValueAlone => Some(Given::Value),
                        Part::Features => None,
                    }
                }
                Symbol::Parameter(Net::POLICY) => Some(Given::LogStd),
                Symbol::Mask(Observation::This) => Some(Given::Mask),
                Symbol::Action => Some(Given::Action),
                _ => draws.iter().find(|(draw, ..)| *draw == var).map(|&(.., start)| Given::Noise(start)),
            };
            given.map(|given| given.of_width(var.width())).ok_or_else(|| {
                refusal!(
                    "`act` uses something that actors lack: they have only the policy network's outputs, the mask and noise\n  \
                     fix: give the policy network more outputs, and act on those"
                )
            })
        };
        if troupe_graph::in_order(&decisions.all()).iter().any(|var| var.is_scan()) {
            refuse!("`act` uses `discounted_sum`, and actors see one step at a time\n  fix: leave it out");
        }
        let mut known = HashMap::new();
        let decisions = decisions.map(|formula| formula.filled(&mut known, &mut fill))?;
        let noise = draws.iter().map(|&(var, kind, _)| (kind, var.width())).collect();
        let head = Head { outline, noise, decisions }.store().read(self.actions());
        let space = &self.network.spaces.action;
        self.head = Some(head.map_err(|why| -> anyhow::Error {
            refusal!("what `act` gives cannot be used: {why}\n  fix: make it fit {space}")
        })?);
        Ok(())
    }
}
