//! Randomness as a function of the run's seed and a position, never of who asks or when.

/// What a stream of numbers is for, so that no two uses share one.
#[derive(Clone, Copy)]
pub enum Purpose {
    Environment = 1,
    Action = 2,
    Shuffle = 3,
    Weights = 4,
    Check = 5,
    Evaluation = 6,
    /// The seed of `troupe eval`, whose episodes must not be those that picked the best policy.
    FreshEpisodes = 7,
    Exploration = 8,
    /// The transitions of a gradient step, and then its noise.
    Replay = 9,
    Critics = 10,
    /// The seed of each policy after the first.
    Policy = 11,
    /// A game's opponent and seat.
    Opponent = 12,
    Demonstrations = 13,
    Bootstrap = 14,
    /// What a recipe draws for the rows of a rollout.
    Noise = 15,
}

/// A SplitMix64 generator (Steele et al., 2014). Its whole state is one public word.
#[derive(Clone, Copy, Debug)]
pub struct Rng(pub u64);

impl Rng {
    /// The stream at `position`. Neighbouring seeds or positions give unrelated streams.
    #[inline]
    pub fn at(seed: u64, purpose: Purpose, position: &[u64]) -> Self {
        let start = Self(Self(seed).next_u64() ^ purpose as u64).next_u64();
        Self(position.iter().fold(start, |hash, &word| Self(hash ^ word).next_u64()))
    }

    #[inline]
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// Uniform in `[0, 1)`.
    #[inline]
    pub fn unit(&mut self) -> f32 {
        (self.next_u64() >> 40) as f32 / (1u32 << 24) as f32
    }

    /// Uniform in `(0, 1)`, so that its logarithm is neither infinite nor 0.
    #[inline]
    pub fn open_unit(&mut self) -> f32 {
        ((self.next_u64() >> 40) | 1) as f32 / (1u32 << 24) as f32
    }

    /// Uniform in `[low, high)`.
    #[inline]
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * ((self.next_u64() >> 11) as f64 / (1u64 << 53) as f64)
    }

    /// Uniform in `0..n`.
    #[inline]
    pub fn below(&mut self, n: usize) -> usize {
        ((u128::from(self.next_u64()) * n as u128) >> 64) as usize
    }

    /// Two standard normals, by Marsaglia's polar method, for little more than the cost of one logarithm.
    #[inline]
    pub fn normals(&mut self) -> [f32; 2] {
        loop {
            let [x, y] = [2.0 * self.unit() - 1.0, 2.0 * self.unit() - 1.0];
            let square = x * x + y * y;
            if square > 0.0 && square < 1.0 {
                let factor = (-2.0 * square.ln() / square).sqrt();
                return [x * factor, y * factor];
            }
        }
    }

    /// Standard normal, by the Box-Muller transform.
    #[inline]
    pub fn normal(&mut self) -> f32 {
        let radius = (-2.0 * (1.0 - self.unit()).ln()).sqrt();
        radius * (std::f32::consts::TAU * self.unit()).cos()
    }
}

/// The seed of environment `index` when it is made for `rollout`.
///
/// `attempt` counts earlier starts at that rollout, so that a crash is not simply replayed. The
/// result fits 31 bits, which is all that many simulators take.
pub fn environment(seed: u64, index: usize, rollout: u64, attempt: u64) -> u32 {
    (Rng::at(seed, Purpose::Environment, &[index as u64, rollout, attempt]).next_u64() >> 33) as u32
}

/// The seed of the policy at this position. The first has the run's own.
pub fn policy(seed: u64, position: usize) -> u64 {
    if position == 0 { seed } else { Rng::at(seed, Purpose::Policy, &[position as u64]).next_u64() >> 1 }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn neighbouring_runs_share_no_environment() {
        let seeds: HashSet<u32> =
            (0..10).flat_map(|seed| (0..100).map(move |index| environment(seed, index, 0, 0))).collect();
        assert_eq!(seeds.len(), 1000);
    }

    #[test]
    fn the_first_draws_of_neighbouring_streams_are_standard_normal() {
        for draw in [Rng::normal, |rng: &mut Rng| rng.normals().iter().sum::<f32>() / 2f32.sqrt()] {
            let draws: Vec<f64> =
                (0..100_000).map(|step| draw(&mut Rng::at(0, Purpose::Action, &[3, step])).into()).collect();
            let moment = |power| draws.iter().map(|x| x.powi(power)).sum::<f64>() / draws.len() as f64;
            assert!(moment(1).abs() < 0.02 && (moment(2) - 1.0).abs() < 0.02 && (moment(4) - 3.0).abs() < 0.1);
        }
    }
}
