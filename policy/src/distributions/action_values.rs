//! The value of each action of one choice, and the ε-greedy policy on those.

use troupe_graph::Var;

use super::{Draw, NEVER, Noise};

#[derive(Clone, Copy)]
pub struct ActionValues {
    /// Those of illegal actions are below all others.
    values: Var,
}

impl ActionValues {
    pub fn new(values: Var, mask: Option<Var>) -> Self {
        Self { values: mask.map_or(values, |legal| legal.select(values, NEVER)) }
    }

    /// The best legal action.
    pub fn mode(self) -> Var {
        self.values.argmax(self.values.width())
    }

    /// That action's value.
    pub fn best_value(self) -> Var {
        self.values.maxima(self.values.width())
    }

    fn logits(self, epsilon: f64) -> Var {
        let legal = self.values.is_above(NEVER);
        let chances = (1.0 - epsilon) * self.mode().one_hot(self.values.width()) + epsilon * legal / legal.sum();
        let is_possible = chances.is_above(0.0);
        is_possible.select(is_possible.select(chances, 1.0).ln(), NEVER)
    }

    pub fn probabilities(self, epsilon: f64) -> Var {
        self.logits(epsilon).log_softmax(self.values.width()).exp()
    }

    pub fn sample(self, epsilon: f64, draw: Draw) -> Var {
        let n = self.values.width();
        (self.logits(epsilon) - (-draw(Noise::Uniform, n).ln()).ln()).argmax(n)
    }
}
