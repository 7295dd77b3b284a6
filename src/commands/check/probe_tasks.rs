//! Tiny tasks with known answers. Each one fails if one part of the trainer is broken.

use anyhow::Result;
use troupe_common::seed::Rng;
use troupe_envs::Registered;

use crate::{Dtype, Env, Observation, Space, Spaces, Step};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Ending,
    Cut,
    Choice,
    Real,
    Masked,
    Memory,
}

pub struct Task {
    kind: Kind,
    pub what: &'static str,
    pub settings: &'static [&'static str],
    /// A key of `metrics.jsonl`, and the range of its last value.
    pub answer: (&'static str, f64, f64),
}

const VALUES: &[&str] = &["normalize.rewards=false", "train.gamma=0.8", "train.lr=0.01"];

pub const TASKS: [Task; 6] = [
    Task {
        kind: Kind::Ending,
        what: "a reward of 1 and then the end is worth 1",
        settings: VALUES,
        answer: ("value_mean", 0.95, 1.05),
    },
    Task {
        kind: Kind::Cut,
        what: "a reward of 1 at every step, cut off at random, is worth 5",
        settings: VALUES,
        answer: ("value_mean", 4.8, 5.2),
    },
    Task {
        kind: Kind::Choice,
        what: "choose the side that is shown",
        settings: &[],
        answer: ("return_mean", 0.95, 1.0),
    },
    Task {
        kind: Kind::Real,
        what: "move to the place that is shown",
        settings: &["train.lr=0.01", "network.log_std_init=-1.5"],
        answer: ("return_mean", 0.9, 1.0),
    },
    Task {
        kind: Kind::Masked,
        what: "choose the best action that is legal",
        settings: &[],
        answer: ("return_mean", 0.95, 1.0),
    },
    Task {
        kind: Kind::Memory,
        what: "choose the side that was shown two steps ago",
        settings: &["network.memory=gru"],
        answer: ("return_mean", 0.95, 1.0),
    },
];

impl Task {
    pub fn env(&self) -> String {
        format!("troupe/{:?}", self.kind)
    }
}

pub fn registered() -> Vec<Registered> {
    let probe = |task @ &Task { kind, .. }| {
        Registered::new(&task.env(), move |_| Ok(Probe { kind, side: 0.0, steps: 0, length: 0 }))
    };
    TASKS.iter().map(probe).chain([Registered::new("troupe/Frames", |_| Ok(Frames::default()))]).collect()
}

/// Stacks of Atari's size that cost nothing to make, with one new frame each, for measuring the learner and the wire.
#[derive(Default)]
struct Frames {
    seed: u64,
    steps: u64,
}

impl Env for Frames {
    fn spaces(&self) -> Spaces {
        let frames =
            Space::Box { dtype: Dtype::Uint8, shape: vec![4, 84, 84], low: vec![Some(0.0)], high: vec![Some(255.0)] };
        Spaces::new(frames, Space::discrete(2))
    }

    fn reset(&mut self, seed: u64) -> Result<()> {
        *self = Self { seed, steps: 0 };
        Ok(())
    }

    fn step(&mut self, action: &[f32]) -> Result<Step> {
        self.steps += 1;
        Ok(Step::new(action[0].into(), self.steps == 255, false))
    }

    fn observe(&self, observation: &mut Observation) {
        for number in self.steps..self.steps + 4 {
            let mut frame = [number as u8; 84 * 84];
            frame[..8].copy_from_slice(&self.seed.to_le_bytes());
            observation.push(&frame);
        }
    }
}

struct Probe {
    kind: Kind,
    /// 0 or 1.
    side: f32,
    steps: usize,
    length: usize,
}

impl Env for Probe {
    fn spaces(&self) -> Spaces {
        let observation = Space::vector(&[-1.0], &[1.0]);
        match self.kind {
            Kind::Real => Spaces::new(observation, Space::vector(&[-1.0], &[2.0])),
            Kind::Masked => Spaces::new(observation, Space::discrete(3)).with_masks(),
            _ => Spaces::new(observation, Space::discrete(2)),
        }
    }

    fn reset(&mut self, seed: u64) -> Result<()> {
        let mut rng = Rng(seed);
        (self.side, self.steps) = (rng.below(2) as f32, 0);
        self.length = match self.kind {
            Kind::Cut => 1 + rng.below(4),
            Kind::Memory => 3,
            _ => 1,
        };
        Ok(())
    }

    fn step(&mut self, action: &[f32]) -> Result<Step> {
        self.steps += 1;
        let is_last = self.steps == self.length;
        let reward = match self.kind {
            Kind::Ending | Kind::Cut => 1.0,
            Kind::Real => 1.0 - (action[0] - self.side).powi(2),
            // Action 2 is never legal, and would pay too much.
            Kind::Masked if action[0] == 2.0 => 100.0,
            _ => f32::from(is_last && action[0] == self.side),
        };
        Ok(Step::new(reward.into(), is_last && self.kind != Kind::Cut, is_last && self.kind == Kind::Cut))
    }

    fn observe(&self, observation: &mut Observation) {
        observation.push(&[if self.steps == 0 { 2.0 * self.side - 1.0 } else { 0.0f32 }]);
    }

    fn mask(&self, legal: &mut [u8]) {
        legal[2] = 0;
    }
}
