//! Functions that are made of a few operations, and so need no kernel and no derivative of their own.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, TAU};

use crate::Var;

impl Var {
    pub fn relu(self) -> Self {
        self.is_above(0.0).select(self, 0.0)
    }

    pub fn sigmoid(self) -> Self {
        0.5 * (0.5 * self).tanh() + 0.5
    }

    /// `ln(1 + eˣ)`, in a form that cannot overflow.
    pub fn softplus(self) -> Self {
        self.max(0.0) + (1.0 + (-self.abs()).exp()).ln()
    }

    pub fn elu(self) -> Self {
        self.is_above(0.0).select(self, self.min(0.0).exp() - 1.0)
    }

    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    pub fn gelu(self) -> Self {
        self * (0.5 * (self * FRAC_1_SQRT_2).erf() + 0.5)
    }

    /// To within 2e-7 (Abramowitz and Stegun, 7.1.26).
    pub fn erf(self) -> Self {
        let t = 1.0 / (1.0 + 0.327_591_1 * self.abs());
        let factors = [-1.453_152_027, 1.421_413_741, -0.284_496_736, 0.254_829_592];
        let series = factors.iter().fold(1.061_405_429 * t, |sum, &factor| (sum + factor) * t);
        let size = 1.0 - series * (-self.square()).exp();
        self.is_below(0.0).select(-size, size)
    }

    /// To the nearest whole number, and from a half to the even one. It has no gradient.
    pub fn round(self) -> Self {
        // From this size on, an `f32` has no fraction.
        const WHOLE: f64 = 8_388_608.0;
        let size = self.abs();
        let rounded = size.is_below(WHOLE).select(size + WHOLE - WHOLE, size);
        self.is_below(0.0).select(-rounded, rounded).detach()
    }

    pub fn floor(self) -> Self {
        self.round() - self.round().is_above(self)
    }

    /// By its Taylor series, once the argument is within a quarter turn of 0.
    pub fn sin(self) -> Self {
        let turned = self - TAU * (self / TAU).round();
        let x = turned.min(2.0 * FRAC_PI_2 - turned).max(-2.0 * FRAC_PI_2 - turned);
        let term = |sum: Self, k: u32| 1.0 - sum * x.square() * f64::from(2 * k * (2 * k + 1)).recip();
        x * (1..=6).rev().fold(1.0.into(), term)
    }

    pub fn cos(self) -> Self {
        (self + FRAC_PI_2).sin()
    }

    /// The mean of its columns.
    pub fn mean(self) -> Self {
        self.sum() / self.width() as f64
    }

    /// Within each group of so many consecutive columns.
    pub fn log_softmax(self, group: usize) -> Self {
        let shifted = self - self.detach().maxima(group).detach().repeat(group);
        shifted - shifted.exp().sums(group).ln().repeat(group)
    }

    /// Over all columns.
    pub fn softmax(self) -> Self {
        let weights = (self - self.detach().maxima(self.width()).detach()).exp();
        weights * (1.0 / weights.sum())
    }

    /// Every pair of columns within each group, as `[group][i][j]`: the `i`th, and the `j`th.
    fn pairs(self, group: usize) -> [Self; 2] {
        [self.repeat(group), self.repeat(group).transposed(group, group)]
    }

    /// The position that each column would have if its group were sorted. Equal ones keep their order.
    pub fn ranks(self, group: usize) -> Self {
        let [this, other] = self.pairs(group);
        let [position, other_position] = Self::counting(group).tile(self.width() / group).pairs(group);
        (other.is_below(this) + other.equals(this) * other_position.is_below(position)).sums(group)
    }

    /// Moves each column to the position in its group that `positions` names. The work grows with the group's square.
    pub fn scattered(self, positions: Self, group: usize) -> Self {
        positions.one_hot(group).select(self.repeat(group), 0.0).transposed(group, group).sums(group)
    }

    /// Each group from its least column to its largest.
    pub fn sorted(self, group: usize) -> Self {
        self.scattered(self.ranks(group), group)
    }
}
