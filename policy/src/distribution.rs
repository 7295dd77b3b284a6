//! The distribution over actions, for each kind of head.
//!
//! A stochastic head gives a categorical for each choice, and a Gaussian for each real number. It holds each
//! component's logits or mean in turn. A mask has a column for each logit.

use std::ops::Range;

use troupe_common::actions::{ActionLayout, Component};
use troupe_common::seed::Rng;
use troupe_graph::Var;

use crate::Head;

const HALF_LN_TAU: f64 = 0.918_938_533_204_672_7;
/// The logit of an illegal choice. It is finite, so that a probability of 0 times it is 0.
const NEVER: f64 = -1e20;

/// Neighbouring components of one kind.
#[derive(Clone, Copy)]
enum Kind {
    /// Each has `n` values.
    Choices {
        logits: Var,
        n: usize,
    },
    Reals {
        mean: Var,
        log_std: Var,
    },
    Squashed {
        mean: Var,
        log_std: Var,
    },
    Deterministic {
        action: Var,
        noise: f64,
    },
    /// The values of one choice, and the logits of its ε-greedy policy.
    Values {
        values: Var,
        logits: Var,
    },
}

#[derive(Clone)]
struct Part {
    kind: Kind,
    /// Its columns of an action, and of the head.
    in_action: Range<usize>,
    in_head: Range<usize>,
}

#[derive(Clone)]
pub struct Distribution(Vec<Part>);

fn log_softmax(logits: Var, n: usize) -> Var {
    let shifted = logits - logits.detach().maxima(n).detach().repeat(n);
    shifted - shifted.exp().sums(n).ln().repeat(n)
}

impl Distribution {
    pub(crate) fn new(actions: &ActionLayout, head: Var, log_std: Var, mask: Option<Var>) -> Self {
        let values = |component: &Component| if let Component::Choice { n, .. } = *component { Some(n) } else { None };
        let take = |next: &mut usize, count: usize| std::mem::replace(next, *next + count)..*next;
        let [mut in_action, mut in_head, mut in_mask, mut in_log_std] = [0; 4];
        let part = |run: &[Component]| {
            let own = take(&mut in_head, run.len() * values(&run[0]).unwrap_or(1));
            let outputs = head.columns(own.clone());
            let kind = match values(&run[0]) {
                Some(n) => {
                    let legal = mask.map(|mask| mask.columns(take(&mut in_mask, own.len())));
                    Kind::Choices { logits: legal.map_or(outputs, |legal| legal.select(outputs, NEVER)), n }
                }
                None => Kind::Reals { mean: outputs, log_std: log_std.columns(take(&mut in_log_std, run.len())) },
            };
            Part { kind, in_action: take(&mut in_action, run.len()), in_head: own }
        };
        Self(actions.components.chunk_by(|a, b| values(a) == values(b)).map(part).collect())
    }

    pub(crate) fn off_policy(head: Head, outputs: Var, mask: Option<Var>) -> Self {
        let n = outputs.width();
        let (kind, width, noises) = match head {
            Head::Squashed => {
                let log_std = outputs.columns(n / 2..n).clamp(-20.0, 2.0);
                (Kind::Squashed { mean: outputs.columns(0..n / 2), log_std }, n / 2, n / 2)
            }
            Head::Deterministic { noise } => (Kind::Deterministic { action: outputs.tanh(), noise }, n, n),
            Head::Values { epsilon } => {
                let values = mask.map_or(outputs, |legal| legal.select(outputs, NEVER));
                let legal = values.is_above(NEVER);
                let chances = (1.0 - epsilon) * values.argmax(n).one_hot(n) + epsilon * legal / legal.sum();
                let is_possible = chances.is_above(0.0);
                (
                    Kind::Values { values, logits: is_possible.select(is_possible.select(chances, 1.0).ln(), NEVER) },
                    1,
                    n,
                )
            }
            Head::Stochastic => unreachable!("it needs more than its head"),
        };
        Self(vec![Part { kind, in_action: 0..width, in_head: 0..noises }])
    }

    /// That of the best legal action, where the head gives actions' values.
    pub(crate) fn best_value(&self) -> Option<Var> {
        if let Kind::Values { values, .. } = self.0[0].kind { Some(values.maxima(values.width())) } else { None }
    }

    /// A squashed Gaussian's sample for this standard normal noise, with its log-probability. Both carry the gradient.
    pub fn reparameterised(&self, noise: Var) -> (Var, Var) {
        let Kind::Squashed { mean, log_std } = self.0[0].kind else { panic!("only a squashed head has one") };
        let raw = mean + noise * log_std.exp();
        // ln(1 − tanh² x), in a form that does not round to ln 0.
        let log_slope = 2.0 * (std::f64::consts::LN_2 - raw.abs() - (1.0 + (-2.0 * raw.abs()).exp()).ln());
        (raw.tanh(), (-0.5 * noise.square() - log_std - HALF_LN_TAU - log_slope).sum())
    }

    fn summed(&self, term: impl Fn(&Part) -> Var) -> Var {
        self.0.iter().map(|part| term(part).sum()).reduce(|sum, term| sum + term).expect("an action has a component")
    }

    fn joined(&self, columns: impl Fn(&Part) -> Var) -> Var {
        Var::join(&self.0.iter().map(columns).collect::<Vec<_>>())
    }

    /// Of a stochastic head. A real's is that of the sample, before any clipping.
    pub fn log_prob(&self, action: Var) -> Var {
        self.summed(|part| {
            let taken = action.columns(part.in_action.clone());
            match part.kind {
                Kind::Choices { logits, n } => taken.one_hot(n) * log_softmax(logits, n),
                Kind::Reals { mean, log_std } => {
                    -0.5 * ((taken - mean) * (-log_std).exp()).square() - log_std - HALF_LN_TAU
                }
                _ => unreachable!("no other head is trained on the probabilities of old actions"),
            }
        })
    }

    pub fn entropy(&self) -> Var {
        self.summed(|part| match part.kind {
            Kind::Choices { logits, n } => {
                let log_p = log_softmax(logits, n);
                -(log_p.exp() * log_p)
            }
            Kind::Reals { log_std, .. } => log_std + (0.5 + HALF_LN_TAU),
            _ => unreachable!("only a stochastic head's has a formula"),
        })
    }

    /// Of each value of each choice, laid out as a mask is. `None` if there is no choice.
    pub fn probabilities(&self) -> Option<Var> {
        let of_choices = |part: &Part| match part.kind {
            Kind::Choices { logits, n } => Some(log_softmax(logits, n).exp()),
            Kind::Values { logits, .. } => Some(log_softmax(logits, logits.width()).exp()),
            _ => None,
        };
        let all: Vec<Var> = self.0.iter().filter_map(of_choices).collect();
        (!all.is_empty()).then(|| Var::join(&all))
    }

    /// The likeliest action. Of equal logits, the first.
    pub fn mode(&self) -> Var {
        self.joined(|part| match part.kind {
            Kind::Choices { logits, n } => logits.argmax(n),
            Kind::Reals { mean, .. } => mean,
            Kind::Squashed { mean, .. } => mean.tanh(),
            Kind::Deterministic { action, .. } => action,
            Kind::Values { values, .. } => values.argmax(values.width()),
        })
    }

    /// An action, from a row that [`Distribution::draw_noise`] has filled. Choices use the Gumbel-max trick.
    pub fn sample(&self, noise: Var) -> Var {
        self.joined(|part| {
            let noise = noise.columns(part.in_head.clone());
            match part.kind {
                Kind::Choices { logits, n } => (log_softmax(logits, n) - (-noise.ln()).ln()).argmax(n),
                Kind::Reals { mean, log_std } => mean + noise * log_std.exp(),
                Kind::Squashed { .. } => self.reparameterised(noise).0,
                Kind::Deterministic { action, noise: deviation } => (action + deviation * noise).clamp(-1.0, 1.0),
                Kind::Values { logits, .. } => (logits - (-noise.ln()).ln()).argmax(logits.width()),
            }
        })
    }

    /// A uniform number for each logit, and a standard normal one for each mean.
    #[inline]
    pub(crate) fn draw_noise(&self, rng: &mut Rng, noise: &mut [f32]) {
        for part in &self.0 {
            match part.kind {
                Kind::Choices { .. } | Kind::Values { .. } => noise[part.in_head.clone()].fill_with(|| rng.open_unit()),
                _ => noise[part.in_head.clone()].fill_with(|| rng.normal()),
            }
        }
    }
}
