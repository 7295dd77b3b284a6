//! The distribution over actions: a categorical for each choice, and a Gaussian for each real number.
//!
//! A policy's head holds each component's logits or mean in turn. A mask has a column for each logit.

use std::ops::Range;

use troupe_common::actions::{ActionLayout, Component};
use troupe_common::seed::Rng;
use troupe_graph::Var;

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

    fn summed(&self, term: impl Fn(&Part) -> Var) -> Var {
        self.0.iter().map(|part| term(part).sum()).reduce(|sum, term| sum + term).expect("an action has a component")
    }

    fn joined(&self, columns: impl Fn(&Part) -> Var) -> Var {
        Var::join(&self.0.iter().map(columns).collect::<Vec<_>>())
    }

    /// A real's is that of the sample, before any clipping.
    pub fn log_prob(&self, action: Var) -> Var {
        self.summed(|part| {
            let taken = action.columns(part.in_action.clone());
            match part.kind {
                Kind::Choices { logits, n } => taken.one_hot(n) * log_softmax(logits, n),
                Kind::Reals { mean, log_std } => {
                    -0.5 * ((taken - mean) * (-log_std).exp()).square() - log_std - HALF_LN_TAU
                }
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
        })
    }

    /// Of each value of each choice, laid out as a mask is. `None` if there is no choice.
    pub fn probabilities(&self) -> Option<Var> {
        let of_choices = |part: &Part| match part.kind {
            Kind::Choices { logits, n } => Some(log_softmax(logits, n).exp()),
            Kind::Reals { .. } => None,
        };
        let all: Vec<Var> = self.0.iter().filter_map(of_choices).collect();
        (!all.is_empty()).then(|| Var::join(&all))
    }

    /// The likeliest action. Of equal logits, the first.
    pub fn mode(&self) -> Var {
        self.joined(|part| match part.kind {
            Kind::Choices { logits, n } => logits.argmax(n),
            Kind::Reals { mean, .. } => mean,
        })
    }

    /// An action, from a row that [`Distribution::draw_noise`] has filled. Choices use the Gumbel-max trick.
    pub fn sample(&self, noise: Var) -> Var {
        self.joined(|part| {
            let noise = noise.columns(part.in_head.clone());
            match part.kind {
                Kind::Choices { logits, n } => (log_softmax(logits, n) - (-noise.ln()).ln()).argmax(n),
                Kind::Reals { mean, log_std } => mean + noise * log_std.exp(),
            }
        })
    }

    /// A uniform number for each logit, and a standard normal one for each mean.
    #[inline]
    pub(crate) fn draw_noise(&self, rng: &mut Rng, noise: &mut [f32]) {
        for part in &self.0 {
            match part.kind {
                Kind::Choices { .. } => noise[part.in_head.clone()].fill_with(|| rng.open_unit()),
                Kind::Reals { .. } => noise[part.in_head.clone()].fill_with(|| rng.normal()),
            }
        }
    }
}
