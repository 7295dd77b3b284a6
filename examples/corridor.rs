//! Your own environment in Rust: walk along a corridor to the end that the sign points at.
//!
//!     cargo build --release --example corridor
//!     mpiexec -np 4 target/release/examples/corridor train --env Corridor --env-arg length=8 --stop-at-return 0.9

use troupe::{Env, Observation, Result, Space, Spaces, Step, Troupe};

struct Corridor {
    length: f32,
    position: f32,
    /// -1 or 1.
    goal: f32,
    steps: u32,
}

impl Env for Corridor {
    fn spaces(&self) -> Spaces {
        Spaces::new(Space::vector(&[-1.0; 2], &[1.0; 2]), Space::discrete(2))
    }

    fn reset(&mut self, seed: u64) -> Result<()> {
        (self.position, self.steps) = (0.0, 0);
        self.goal = if seed.is_multiple_of(2) { -1.0 } else { 1.0 };
        Ok(())
    }

    fn step(&mut self, action: &[f32]) -> Result<Step> {
        self.position += 2.0 * action[0] - 1.0;
        self.steps += 1;
        let is_at_end = self.position.abs() >= self.length;
        let reward = if is_at_end { self.position.signum() * self.goal } else { -0.005 };
        Ok(Step::new(reward.into(), is_at_end, self.steps >= 200))
    }

    fn observe(&self, observation: &mut Observation) {
        observation.push(&[self.position / self.length, self.goal]);
    }
}

fn main() -> std::process::ExitCode {
    let make = |instance: &troupe::Instance| {
        let length: u16 = instance.argument("length")?.unwrap_or(5);
        Ok(Corridor { length: length.into(), position: 0.0, goal: 1.0, steps: 0 })
    };
    Troupe::new().env("Corridor", make).main()
}
