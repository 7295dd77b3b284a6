//! A categorical for each choice of an action, and a Gaussian for each real number.

use std::ops::Range;

use troupe_common::actions::{ActionLayout, Component};
use troupe_graph::Var;

use super::{Draw, HALF_LN_TAU, NEVER, Noise};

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
pub struct Stochastic {
    /// Each with its columns of an action.
    parts: Vec<(Kind, Range<usize>)>,
}

impl Stochastic {
    /// `outputs` has each component's logits or mean in turn, `log_std` a column for each mean, and `mask` one for each logit.
    pub fn new(actions: &ActionLayout, outputs: Var, log_std: Option<Var>, mask: Option<Var>) -> Self {
        let values = |component: &Component| if let Component::Choice { n, .. } = *component { Some(n) } else { None };
        let take = |next: &mut usize, count: usize| std::mem::replace(next, *next + count)..*next;
        let [mut in_action, mut in_outputs, mut in_mask, mut in_log_std] = [0; 4];
        let part = |run: &[Component]| {
            let outputs = outputs.columns(take(&mut in_outputs, run.len() * values(&run[0]).unwrap_or(1)));
            let kind = match values(&run[0]) {
                Some(n) => {
                    let legal = mask.map(|mask| mask.columns(take(&mut in_mask, outputs.width())));
                    Kind::Choices { logits: legal.map_or(outputs, |legal| legal.select(outputs, NEVER)), n }
                }
                None => {
                    let log_std = log_std.expect("real actions have a spread");
                    Kind::Reals { mean: outputs, log_std: log_std.columns(take(&mut in_log_std, run.len())) }
                }
            };
            (kind, take(&mut in_action, run.len()))
        };
        Self { parts: actions.components.chunk_by(|a, b| values(a) == values(b)).map(part).collect() }
    }

    fn summed(&self, term: impl Fn(Kind, Range<usize>) -> Var) -> Var {
        let terms = self.parts.iter().map(|(kind, columns)| term(*kind, columns.clone()).sum());
        terms.reduce(|sum, term| sum + term).expect("an action has a component")
    }

    fn joined(&self, mut columns: impl FnMut(Kind) -> Var) -> Var {
        Var::join(&self.parts.iter().map(|(kind, _)| columns(*kind)).collect::<Vec<_>>())
    }

    /// A real number's is that of the sample, before any clipping.
    pub fn log_prob(&self, action: Var) -> Var {
        self.summed(|kind, columns| {
            let taken = action.columns(columns);
            match kind {
                Kind::Choices { logits, n } => taken.one_hot(n) * logits.log_softmax(n),
                Kind::Reals { mean, log_std } => {
                    -0.5 * ((taken - mean) * (-log_std).exp()).square() - log_std - HALF_LN_TAU
                }
            }
        })
    }

    pub fn entropy(&self) -> Var {
        self.summed(|kind, _| match kind {
            Kind::Choices { logits, n } => -(logits.log_softmax(n).exp() * logits.log_softmax(n)),
            Kind::Reals { log_std, .. } => log_std + (0.5 + HALF_LN_TAU),
        })
    }

    /// Of each value of each choice, laid out as a mask is. `None` if there is no choice.
    pub fn probabilities(&self) -> Option<Var> {
        let of_choices = |(kind, _): &(Kind, _)| match *kind {
            Kind::Choices { logits, n } => Some(logits.log_softmax(n).exp()),
            Kind::Reals { .. } => None,
        };
        let all: Vec<Var> = self.parts.iter().filter_map(of_choices).collect();
        (!all.is_empty()).then(|| Var::join(&all))
    }

    /// The likeliest action. Of equal logits, the first.
    pub fn mode(&self) -> Var {
        self.joined(|kind| match kind {
            Kind::Choices { logits, n } => logits.argmax(n),
            Kind::Reals { mean, .. } => mean,
        })
    }

    /// Choices use the Gumbel-max trick. A real number carries the gradient.
    pub fn sample(&self, draw: Draw) -> Var {
        self.joined(|kind| match kind {
            Kind::Choices { logits, n } => {
                (logits.log_softmax(n) - (-draw(Noise::Uniform, logits.width()).ln()).ln()).argmax(n)
            }
            Kind::Reals { mean, log_std } => mean + draw(Noise::Normal, mean.width()) * log_std.exp(),
        })
    }
}
