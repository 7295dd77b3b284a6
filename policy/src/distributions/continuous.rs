//! Actions between −1 and 1, which stand for the bounds of a Box.

use troupe_graph::Var;

use super::{Draw, HALF_LN_TAU, Noise};

/// Gaussians whose samples go through tanh.
#[derive(Clone, Copy)]
pub struct SquashedGaussian {
    mean: Var,
    log_std: Var,
}

impl SquashedGaussian {
    /// `outputs` has the means, and then the log standard deviations.
    pub fn new(outputs: Var) -> Self {
        let n = outputs.width();
        Self { mean: outputs.columns(0..n / 2), log_std: outputs.columns(n / 2..n).clamp(-20.0, 2.0) }
    }

    pub fn mode(self) -> Var {
        self.mean.tanh()
    }

    /// With its log-probability. Both carry the gradient.
    pub fn sample(self, draw: Draw) -> (Var, Var) {
        let noise = draw(Noise::Normal, self.mean.width());
        let raw = self.mean + noise * self.log_std.exp();
        // ln(1 − tanh² x), in a form that does not round to ln 0.
        let log_slope = 2.0 * (std::f64::consts::LN_2 - raw.abs() - (1.0 + (-2.0 * raw.abs()).exp()).ln());
        (raw.tanh(), (-0.5 * noise.square() - self.log_std - HALF_LN_TAU - log_slope).sum())
    }

    /// An action on a bound counts as just inside it.
    pub fn log_prob(self, action: Var) -> Var {
        let action = action.clamp(-0.999_999, 0.999_999);
        let noise = (0.5 * ((1.0 + action) / (1.0 - action)).ln() - self.mean) * (-self.log_std).exp();
        (-0.5 * noise.square() - self.log_std - HALF_LN_TAU - ((1.0 + action) * (1.0 - action)).ln()).sum()
    }
}

/// The tanh of the outputs. Sampling adds Gaussian noise.
#[derive(Clone, Copy)]
pub struct Deterministic {
    pub outputs: Var,
}

impl Deterministic {
    pub fn mode(self) -> Var {
        self.outputs.tanh()
    }

    pub fn sample(self, deviation: f64, draw: Draw) -> Var {
        (self.mode() + deviation * draw(Noise::Normal, self.outputs.width())).clamp(-1.0, 1.0)
    }
}
