//! The four classic control tasks, with Gymnasium's constants, time limits and precision.

mod draw;

use std::f64::consts::{PI, TAU};
use std::marker::PhantomData;

use anyhow::{Result, anyhow};
use troupe_common::seed::Rng;
use troupe_common::space::{Space, Spaces};

use crate::{Env, Observation, Picture, Registered, Step};

type State = [f64; 4];

trait Task: 'static {
    const TIME_LIMIT: u64;
    const DRAW: fn(&State) -> Picture;

    fn spaces() -> Spaces;

    fn start(rng: &mut Rng) -> State;

    /// The reward, and whether the episode is over.
    fn advance(state: &mut State, action: f32) -> (f64, bool);

    fn observe(state: &State, observation: &mut Observation);
}

struct Classic<T> {
    state: State,
    steps: u64,
    task: PhantomData<T>,
}

impl<T: Task> Env for Classic<T> {
    fn spaces(&self) -> Spaces {
        T::spaces()
    }

    fn reset(&mut self, seed: u64) -> Result<()> {
        (self.state, self.steps) = (T::start(&mut Rng(seed)), 0);
        Ok(())
    }

    #[inline]
    fn step(&mut self, action: &[f32]) -> Result<Step> {
        let (reward, terminated) = T::advance(&mut self.state, action[0]);
        self.steps += 1;
        Ok(Step::new(reward, terminated, self.steps >= T::TIME_LIMIT))
    }

    #[inline]
    fn observe(&self, observation: &mut Observation) {
        T::observe(&self.state, observation);
    }

    fn render(&self) -> Option<Picture> {
        Some(T::DRAW(&self.state))
    }

    fn save(&self) -> Option<Vec<u8>> {
        Some([bytemuck::bytes_of(&self.state), &self.steps.to_le_bytes()].concat())
    }

    fn restore(&mut self, saved: &[u8]) -> Result<()> {
        let [state @ .., steps]: [u64; 5] =
            bytemuck::try_pod_read_unaligned(saved).map_err(|_| anyhow!("its snapshot has the wrong size"))?;
        (self.state, self.steps) = (state.map(f64::from_bits), steps);
        Ok(())
    }
}

pub(crate) fn all() -> [Registered; 4] {
    fn built_in<T: Task>(name: &str) -> Registered {
        let mut registered =
            Registered::new(name, |_| Ok(Classic::<T> { state: [0.0; 4], steps: 0, task: PhantomData }));
        registered.takes_arguments = false;
        registered
    }
    [
        built_in::<CartPole>("CartPole-v1"),
        built_in::<Acrobot>("Acrobot-v1"),
        built_in::<MountainCar>("MountainCar-v0"),
        built_in::<Pendulum>("Pendulum-v1"),
    ]
}

fn symmetric<const N: usize>(high: [f64; N]) -> Space {
    Space::vector(&high.map(|x| -x as f32), &high.map(|x| x as f32))
}

/// An angle in -π..π.
fn wrapped(angle: f64) -> f64 {
    (angle + PI).rem_euclid(TAU) - PI
}

/// Barto, Sutton and Anderson (1983), by Euler's method. The state is x, ẋ, θ, θ̇.
struct CartPole;

impl CartPole {
    const TRACK: f64 = 2.4;
    const TILT: f64 = 12.0 * TAU / 360.0;
}

impl Task for CartPole {
    const TIME_LIMIT: u64 = 500;
    const DRAW: fn(&State) -> Picture = draw::cart_pole;

    fn spaces() -> Spaces {
        Spaces::new(symmetric([2.0 * Self::TRACK, f64::INFINITY, 2.0 * Self::TILT, f64::INFINITY]), Space::discrete(2))
    }

    fn start(rng: &mut Rng) -> State {
        [(); 4].map(|()| rng.between(-0.05, 0.05))
    }

    #[inline]
    fn advance(state: &mut State, action: f32) -> (f64, bool) {
        let (gravity, pole_mass, all_mass, half_length, dt) = (9.8, 0.1, 1.1, 0.5, 0.02);
        let ([x, speed, angle, spin], force) = (*state, if action == 1.0 { 10.0 } else { -10.0 });
        let (sin, cos) = angle.sin_cos();
        let push = (force + pole_mass * half_length * spin * spin * sin) / all_mass;
        let turning = (gravity * sin - cos * push) / (half_length * (4.0 / 3.0 - pole_mass * cos * cos / all_mass));
        let speeding = push - pole_mass * half_length * turning * cos / all_mass;
        *state = [x + dt * speed, speed + dt * speeding, angle + dt * spin, spin + dt * turning];
        (1.0, state[0].abs() > Self::TRACK || state[2].abs() > Self::TILT)
    }

    #[inline]
    fn observe(state: &State, observation: &mut Observation) {
        observation.push(&state.map(|x| x as f32));
    }
}

/// Sutton and Barto's (1998) two links of unit mass, length and inertia. The state is θ₁, θ₂, θ̇₁, θ̇₂.
struct Acrobot;

impl Acrobot {
    const FASTEST: [f64; 2] = [4.0 * PI, 9.0 * PI];

    fn rates([upper, lower, upper_spin, lower_spin]: State, torque: f64) -> State {
        let (sin, cos) = lower.sin_cos();
        let (inertia, coupling) = (3.5 + cos, 1.25 + 0.5 * cos);
        let on_lower = 0.5 * 9.8 * (upper + lower).sin();
        let on_upper = -0.5 * lower_spin * (lower_spin + 2.0 * upper_spin) * sin + 1.5 * 9.8 * upper.sin() + on_lower;
        let lower_turning = (torque + coupling / inertia * on_upper - 0.5 * upper_spin * upper_spin * sin - on_lower)
            / (1.25 - coupling * coupling / inertia);
        [upper_spin, lower_spin, -(coupling * lower_turning + on_upper) / inertia, lower_turning]
    }
}

impl Task for Acrobot {
    const TIME_LIMIT: u64 = 500;
    const DRAW: fn(&State) -> Picture = draw::acrobot;

    fn spaces() -> Spaces {
        Spaces::new(symmetric([1.0, 1.0, 1.0, 1.0, Self::FASTEST[0], Self::FASTEST[1]]), Space::discrete(3))
    }

    fn start(rng: &mut Rng) -> State {
        [(); 4].map(|()| rng.between(-0.1, 0.1))
    }

    /// One fourth-order Runge-Kutta step.
    fn advance(state: &mut State, action: f32) -> (f64, bool) {
        let (dt, torque) = (0.2, f64::from(action) - 1.0);
        let after = |time: f64, rates: State| -> State { std::array::from_fn(|i| state[i] + time * rates[i]) };
        let k1 = Self::rates(*state, torque);
        let k2 = Self::rates(after(dt / 2.0, k1), torque);
        let k3 = Self::rates(after(dt / 2.0, k2), torque);
        let k4 = Self::rates(after(dt, k3), torque);
        let next = after(dt / 6.0, std::array::from_fn(|i| k1[i] + 2.0 * k2[i] + 2.0 * k3[i] + k4[i]));
        let spin = |link: usize| next[2 + link].clamp(-Self::FASTEST[link], Self::FASTEST[link]);
        *state = [wrapped(next[0]), wrapped(next[1]), spin(0), spin(1)];
        let is_up = -state[0].cos() - (state[0] + state[1]).cos() > 1.0;
        (if is_up { 0.0 } else { -1.0 }, is_up)
    }

    fn observe(&[upper, lower, upper_spin, lower_spin]: &State, observation: &mut Observation) {
        observation
            .push(&[upper.cos(), upper.sin(), lower.cos(), lower.sin(), upper_spin, lower_spin].map(|x| x as f32));
    }
}

/// Moore (1990). The state is position and speed.
struct MountainCar;

impl Task for MountainCar {
    const TIME_LIMIT: u64 = 200;
    const DRAW: fn(&State) -> Picture = draw::mountain_car;

    fn spaces() -> Spaces {
        Spaces::new(Space::vector(&[-1.2, -0.07], &[0.6, 0.07]), Space::discrete(3))
    }

    fn start(rng: &mut Rng) -> State {
        [rng.between(-0.6, -0.4), 0.0, 0.0, 0.0]
    }

    fn advance([position, speed, ..]: &mut State, action: f32) -> (f64, bool) {
        *speed = (*speed + ((f64::from(action) - 1.0) * 0.001 - (3.0 * *position).cos() * 0.0025)).clamp(-0.07, 0.07);
        *position = (*position + *speed).clamp(-1.2, 0.6);
        if *position == -1.2 {
            *speed = speed.max(0.0);
        }
        (-1.0, *position >= 0.5 && *speed >= 0.0)
    }

    fn observe(state: &State, observation: &mut Observation) {
        observation.push(&[state[0] as f32, state[1] as f32]);
    }
}

/// A rod of unit mass and length under a gravity of 10. The state is θ, from upright, and θ̇.
struct Pendulum;

impl Task for Pendulum {
    const TIME_LIMIT: u64 = 200;
    const DRAW: fn(&State) -> Picture = draw::pendulum;

    fn spaces() -> Spaces {
        Spaces::new(symmetric([1.0, 1.0, 8.0]), symmetric([2.0]))
    }

    fn start(rng: &mut Rng) -> State {
        [rng.between(-PI, PI), rng.between(-1.0, 1.0), 0.0, 0.0]
    }

    /// NumPy keeps the terms of the torque in f32, and so does this.
    fn advance([angle, spin, ..]: &mut State, torque: f32) -> (f64, bool) {
        let cost = wrapped(*angle).powi(2) + 0.1 * spin.powi(2) + f64::from(0.001 * torque.powi(2));
        *spin = (*spin + (15.0 * angle.sin() + f64::from(3.0 * torque)) * 0.05).clamp(-8.0, 8.0);
        *angle += *spin * 0.05;
        (-cost, false)
    }

    fn observe(state: &State, observation: &mut Observation) {
        observation.push(&[state[0].cos(), state[0].sin(), state[1]].map(|x| x as f32));
    }
}

#[cfg(test)]
mod tests;
