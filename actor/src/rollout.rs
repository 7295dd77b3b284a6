//! Running the policy in groups of environments, and writing down what happens.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use troupe_common::actions::ActionLayout;
use troupe_common::config::{Algorithm, Config};
use troupe_common::seed::{Purpose, Rng};
use troupe_common::trajectory::{ActorTime, Trajectory};
use troupe_envs::{Environments, Group};
use troupe_policy::{Acting, Decision, Manner};

/// A leased group, with the policy's memory of it.
pub struct Held {
    pub lease: u64,
    pub group: Group,
    states: Vec<f32>,
    trajectory: Trajectory,
    observations: Vec<u8>,
    cut_observations: Vec<u8>,
    cut_masks: Vec<u8>,
}

/// A snapshot is the environments' own, then the memory, then the number of bytes in that as a u64.
pub(crate) fn take_states(snapshot: &mut Vec<u8>) -> Result<Vec<f32>> {
    let Some((rest, length)) = snapshot.split_last_chunk() else { return Ok(Vec::new()) };
    let start =
        rest.len().checked_sub(u64::from_le_bytes(*length) as usize).context("a lease's snapshot is damaged")?;
    let states = bytemuck::pod_collect_to_vec(&rest[start..]);
    snapshot.truncate(start);
    Ok(states)
}

impl Held {
    pub fn new(lease: u64, group: Group, states: Vec<f32>) -> Self {
        Self {
            lease,
            group,
            states,
            trajectory: Trajectory::default(),
            observations: Vec::new(),
            cut_observations: Vec::new(),
            cut_masks: Vec::new(),
        }
    }

    fn begin(&mut self, state_width: usize, length: usize) {
        let steps = length * self.group.indices.len();
        self.states.resize(self.group.indices.len() * state_width, 0.0);
        self.observations.reserve_exact((length + 1) * self.group.observations.len());
        self.trajectory = Trajectory {
            actions: Vec::with_capacity(length * self.group.samples.len()),
            log_probs: Vec::with_capacity(steps),
            rewards: Vec::with_capacity(steps),
            terminated: Vec::with_capacity(steps),
            truncated: Vec::with_capacity(steps),
            first_states: self.states.clone(),
            ..Trajectory::default()
        };
    }

    /// Takes the next of `decisions` for each environment.
    fn accept<'a>(&mut self, decisions: &mut impl Iterator<Item = Decision<'a>>) -> Result<()> {
        let Self { group, trajectory: t, states, .. } = self;
        group.samples.clear();
        states.clear();
        for (index, decision) in group.indices.clone().zip(decisions) {
            ensure!(
                decision.is_finite(),
                "the policy's output is not finite for environment {index}\n  fix: lower train.lr, or set normalize.observations = true"
            );
            group.samples.extend(decision.action.iter().copied());
            states.extend(decision.state.iter().copied());
            t.log_probs.push(decision.log_prob);
        }
        self.observations.extend_from_slice(&group.observations);
        t.masks.extend_from_slice(&group.masks);
        Ok(())
    }

    /// Replaces each action by a random one, with this chance.
    fn explore(&mut self, actions: &ActionLayout, chance: f64, seed: u64, step: u64) {
        let Group { indices, samples, masks, .. } = &mut self.group;
        for (i, sample) in samples.chunks_exact_mut(actions.width()).enumerate() {
            let mut rng = Rng::at(seed, Purpose::Exploration, &[(indices.start + i) as u64, step]);
            if f64::from(rng.unit()) < chance {
                actions.uniform(&masks[i * actions.mask_width..][..actions.mask_width], &mut rng, sample);
            }
        }
    }

    fn record(&mut self, state_width: usize) {
        let (group, t) = (&mut self.group, &mut self.trajectory);
        t.actions.extend_from_slice(&group.samples);
        t.rewards.extend(group.rewards.iter().map(|&reward| reward as f32));
        t.terminated.extend_from_slice(&group.terminated);
        t.truncated.extend_from_slice(&group.truncated);
        t.episodes.append(&mut group.episodes);
        self.cut_observations.extend_from_slice(&group.cut_observations);
        self.cut_masks.extend_from_slice(&group.cut_masks);
        for (state, (&terminated, &truncated)) in
            self.states.chunks_exact_mut(state_width.max(1)).zip(group.terminated.iter().zip(&group.truncated))
        {
            if truncated > terminated {
                t.cut_states.extend_from_slice(state);
            }
            if terminated | truncated != 0 {
                state.fill(0.0);
            }
        }
    }

    /// The rollout just collected, unless a fault ended it.
    pub fn finish(&mut self, environments: &Environments) -> Option<Trajectory> {
        if self.group.fault.is_some() {
            return None;
        }
        let states: &[u8] = bytemuck::cast_slice(&self.states);
        let snapshot =
            environments.save(&self.group).map(|own| [&own, states, &(states.len() as u64).to_le_bytes()].concat());
        self.observations.extend_from_slice(&self.group.observations);
        let end_masks = environments.gives_cut_masks().then(|| [&self.group.masks[..], &self.cut_masks].concat());
        self.cut_masks.clear();
        Some(Trajectory {
            end_masks: end_masks.unwrap_or_default(),
            observations: std::mem::take(&mut self.observations).into(),
            cut_observations: std::mem::take(&mut self.cut_observations).into(),
            last_states: self.states.clone(),
            snapshot: snapshot.unwrap_or_default().into(),
            ..std::mem::take(&mut self.trajectory)
        })
    }
}

/// Runs the policy once for all these groups.
fn act(held: &mut [&mut Held], acting: &mut Acting, seed: u64, step: u64) -> Result<()> {
    for Held { group, states, .. } in held.iter().map(|held| &**held) {
        let noise = |position| Rng::at(seed, Purpose::Action, &[(group.indices.start + position) as u64, step]);
        acting.add(&group.observations, &group.masks, states, noise);
    }
    let mut decisions = acting.decide(Manner::Sampled)?;
    held.iter_mut().try_for_each(|held| held.accept(&mut decisions))
}

/// The chance of a random action at this step of the run, beyond the policy's own sampling.
fn chance_to_explore(config: &Config, step: u64) -> f64 {
    match config.algo {
        _ if config.is_warming_up(step) => 1.0,
        // The policy has the final ε in it.
        Algorithm::Dqn => (config.epsilon(step) - config.explore.end) / (1.0 - config.explore.end),
        _ => 0.0,
    }
}

/// Takes each group through `steps`, counted from the run's start. A group with a fault drops out.
pub fn collect(
    held: &mut [&mut Held],
    environments: &mut Environments,
    acting: &mut Acting,
    config: &Config,
    steps: Range<u64>,
    abandon: &AtomicBool,
) -> Result<()> {
    let (state_width, mut time, mut clock) = (acting.network.state_width(), ActorTime::default(), Instant::now());
    let mut lap = || -> f32 {
        let before = std::mem::replace(&mut clock, Instant::now());
        (clock - before).as_secs_f32()
    };
    held.iter_mut().for_each(|held| held.begin(state_width, (steps.end - steps.start) as usize));
    // A group's results must not depend on its neighbours.
    let together = if acting.keeps_rows_apart() { usize::MAX } else { 1 };
    let mut well: Vec<&mut Held> = held.iter_mut().map(|held| &mut **held).collect();
    well.retain(|held| held.group.fault.is_none());
    for step in steps.take_while(|_| !abandon.load(Ordering::Relaxed)) {
        well.chunks_mut(together).try_for_each(|held| act(held, acting, config.seed, step))?;
        let chance = chance_to_explore(config, step * config.envs as u64);
        if chance > 0.0 {
            well.iter_mut().for_each(|held| held.explore(&acting.network.actions, chance, config.seed, step));
        }
        time.inference += lap();
        environments.step(&mut well.iter_mut().map(|held| &mut held.group).collect::<Vec<_>>());
        well.retain(|held| held.group.fault.is_none());
        well.iter_mut().for_each(|held| held.record(state_width));
        time.environment += lap();
    }
    let share = (held.len() as f32).recip();
    for held in held {
        held.trajectory.time = ActorTime { environment: time.environment * share, inference: time.inference * share };
    }
    Ok(())
}

#[cfg(test)]
mod tests;
