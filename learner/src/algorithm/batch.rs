//! One update's trajectories, laid out for the network.
//!
//! Row `env * length + t` is a step. After all steps come the observations that are only valued:
//! each environment's last, and the last of each episode that was cut off.

use troupe_common::trajectory::{Episode, Groups, WeightsVersion};
use troupe_policy::{Inputs, Moments, Network, Scaling, Sequence};

use crate::dispatch::Delivered;

#[derive(Default)]
pub struct Batch {
    pub inputs: Inputs,
    pub actions: Vec<f32>,
    pub masks: Vec<u8>,
    pub log_probs: Vec<f32>,
    pub rewards: Vec<f32>,
    /// For each step, the row of the observation that it led to, unless it terminated.
    pub next_rows: Vec<Option<u32>>,
    /// The rows that are only valued, each with its memory.
    pub ends: Vec<Sequence>,
    /// The run's index of each environment in turn, and whether its episode was restarted.
    pub envs: Vec<(usize, bool)>,
    /// In (step, environment) order.
    pub episodes: Vec<Episode>,
}

impl Batch {
    pub fn steps(&self) -> usize {
        self.rewards.len()
    }

    /// Features are normalised as the actor normalised them, and their raw values go into `moments`.
    pub fn fill<'a>(
        &mut self,
        delivered: &[Delivered],
        (network, groups, length): (&Network, Groups, usize),
        scaling: impl Fn(WeightsVersion) -> &'a Scaling,
        mut moments: Option<&mut Moments>,
    ) {
        let (row_bytes, features, state) = (network.inputs.row_bytes, network.inputs.features, network.state_width());
        let (width, mask) = (network.actions.width(), network.actions.mask_width);
        let envs: usize = delivered.iter().map(|part| groups.members(part.group).len()).sum();
        let cuts: usize = delivered.iter().map(|part| part.trajectory.cut_observations.len() / row_bytes).sum();
        let steps = envs * length;
        self.inputs.resize(network, steps + envs + cuts);
        self.inputs.states.clear();
        self.inputs.states.extend(delivered.iter().flat_map(|part| &part.trajectory.first_states));
        self.actions.resize(steps * width, 0.0);
        self.masks.resize(steps * mask, 0);
        self.log_probs.resize(steps, 0.0);
        self.rewards.resize(steps, 0.0);
        self.next_rows.resize(steps, None);
        self.ends.clear();
        self.envs.clear();
        let mut episodes = Vec::new();
        for Delivered { group, version, restarts, trajectory: t, .. } in delivered {
            let (first, count, first_end) = (self.envs.len(), groups.members(*group).len(), steps + self.ends.len());
            self.envs.extend(groups.members(*group).map(|index| (index, *restarts > 0)));
            let (own, last) = t.observations.split_at(length * count * row_bytes);
            for observation in last.chunks_exact(row_bytes).chain(t.cut_observations.chunks_exact(row_bytes)) {
                self.inputs.set(network, steps + self.ends.len(), observation);
                self.ends
                    .push(Sequence { row: (steps + self.ends.len()) as u32, state: (envs + self.ends.len()) as u32 });
            }
            self.inputs.states.extend(t.last_states.iter().chain(&t.cut_states));
            let (mut cut_rows, mut ended) = (first_end + count.., t.episodes.iter());
            let places = (0..length).flat_map(|step| (0..count).map(move |i| (step, i)));
            for (at, ((step, i), observation)) in places.zip(own.chunks_exact(row_bytes)).enumerate() {
                let row = (first + i) * length + step;
                self.inputs.set(network, row, observation);
                self.inputs.keep[row] = f32::from(!t.ends(at));
                self.actions[row * width..][..width].copy_from_slice(&t.actions[at * width..][..width]);
                self.masks[row * mask..][..mask].copy_from_slice(&t.masks[at * mask..][..mask]);
                (self.log_probs[row], self.rewards[row]) = (t.log_probs[at], t.rewards[at]);
                let next = match t.ends(at) {
                    true if t.is_cut(at) => cut_rows.next(),
                    true => None,
                    false => Some(if step + 1 < length { row + 1 } else { first_end + i }),
                };
                self.next_rows[row] = next.map(|row| row as u32);
                if t.ends(at) {
                    episodes.extend(ended.next().map(|episode| (step, episode)));
                }
            }
            let own = &mut self.inputs.features[first * length * features..(first + count) * length * features];
            if let Some(moments) = &mut moments {
                moments.update(own);
            }
            scaling(*version).apply(own);
            scaling(*version)
                .apply(&mut self.inputs.features[first_end * features..(steps + self.ends.len()) * features]);
        }
        debug_assert_eq!(self.inputs.states.len(), (envs + self.ends.len()) * state);
        episodes.sort_by_key(|(step, _)| *step);
        self.episodes = episodes.into_iter().map(|(_, episode)| episode.clone()).collect();
    }
}
