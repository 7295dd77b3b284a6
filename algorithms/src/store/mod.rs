//! One update's rollouts, as raw columns on the learner's device.
//!
//! Row `slot × length + t` is a step, or a blank after the slot's last. After these come the ends, which are only
//! valued: each slot's last observation, and the last of each episode that was cut off.
//! A row's place follows from the batch's order alone.

mod pack;

use std::sync::Arc;

use anyhow::Result;
use bytemuck::cast_slice;
use troupe_common::config::{Config, Lag};
use troupe_graph::{Column, Courier, Delivery, Engine, Normaliser, Plan, Rows};
use troupe_policy::{InputLayout, Memory, ObservationColumns, Policy, Scaling};
use troupe_recipe::{Observation, Recipe, Symbol};

pub(crate) use self::pack::bytes;
use self::pack::{Each, Packing, by_slot};
pub use self::pack::{Packed, Packer};
use crate::trainer::NoiseColumn;
use crate::{Rollout, Slots};

/// What a store needs where slots may have fewer steps than it has rows.
#[derive(Clone, Copy)]
pub(crate) struct Gaps {
    pub is_step: Column,
    /// The rows of the sequences that have a step, which minibatches are drawn from.
    pub listed: Column,
}

/// What a batch has put in the store.
#[derive(Clone, Copy)]
pub(crate) struct Filled {
    pub ends: usize,
    /// Those that have a step. With no memory, each step is one.
    pub sequences: usize,
}

pub(crate) struct Columns {
    pub observations: ObservationColumns,
    /// Whether the ends have masks too.
    has_end_masks: bool,
    pub actions: Column,
    pub log_probs: Column,
    pub rewards: Column,
    pub infos: Column,
    pub noise: NoiseColumn,
    pub terminated: Column,
    /// 0 where a step ended its episode or blanks follow it, and else 1.
    pub goes_on: Column,
    /// The row of the observation that a step led to. Where it terminated and that was not kept, its own.
    pub next: Column,
    /// The memory at each end, and then at the start of each slot's steps.
    states: Column,
    /// The row of `states` that a row's sequence starts from.
    state_rows: Column,
    pub gaps: Option<Gaps>,
}

pub(crate) struct Store {
    columns: Arc<Columns>,
    /// Of rows that have their frames apart.
    layout: Arc<InputLayout>,
    pub length: usize,
    /// Rows in one of a minibatch's sequences: whole rollouts for a network with memory, and else single steps.
    pub sequence: usize,
    slots: usize,
}

impl std::ops::Deref for Store {
    type Target = Columns;

    fn deref(&self) -> &Columns {
        &self.columns
    }
}

/// Where one rollout's rows start, each counted among those of its kind.
#[derive(Clone, Default)]
struct Start {
    slot: usize,
    end: usize,
    frames: Vec<usize>,
}

/// Where all rollouts of a batch go.
struct Places {
    starts: Vec<Start>,
    /// Where another would start.
    total: Start,
    steps: usize,
    /// With padding, so that a GPU, which captures each count anew, meets few counts.
    ends: usize,
}

impl Store {
    pub fn new(plan: &mut Plan, recipe: &Recipe, config: &Config, policy: &Policy, slots: Slots) -> Self {
        let network = &policy.network;
        let mut observations = ObservationColumns::new(plan, network);
        observations.normaliser = policy.observations.as_ref().map(|_| Normaliser {
            statistics: plan.column(2 * network.inputs.features),
            // With a fixed lag, all of a batch was collected with one normaliser.
            choice: (config.lag == Lag::Free).then(|| plan.column(1)),
            clip: Scaling::CLIP,
        });
        let columns = Columns {
            observations,
            has_end_masks: Symbol::all_in(&recipe.formulas())
                .any(|(symbol, _)| symbol == Symbol::Mask(Observation::Next)),
            infos: plan.column(network.behaviour.extras.infos.len()),
            noise: NoiseColumn::new(plan, recipe, 0),
            actions: plan.column(network.actions.width()),
            log_probs: plan.column(1),
            rewards: plan.column(1),
            terminated: plan.byte_column(1),
            goes_on: plan.byte_column(1),
            next: plan.column(1),
            states: plan.column(network.state_width()),
            state_rows: plan.column(1),
            gaps: slots.has_gaps.then(|| Gaps { is_step: plan.byte_column(1), listed: plan.column(1) }),
        };
        Self {
            columns: Arc::new(columns),
            layout: Arc::new(network.inputs.without_frames()),
            length: config.rollout.length,
            sequence: if network.state_width() > 0 { config.rollout.length } else { 1 },
            slots: slots.count,
        }
    }

    /// Rows before the ends.
    pub fn capacity(&self) -> usize {
        self.slots * self.length
    }

    pub fn packer(&self, courier: Courier) -> Packer {
        Packer(Some(Packing {
            columns: self.columns.clone(),
            layout: self.layout.clone(),
            length: self.length,
            courier,
        }))
    }

    pub fn memory(&self, rows: Rows) -> Memory {
        let first = rows.follow(self.state_rows).gather(self.states, 0..self.states.width(), None);
        Memory { first, keep: rows.get(self.goes_on) }
    }

    fn places(&self, batch: &[Rollout]) -> Places {
        let mut total = Start { frames: vec![0; self.observations.images.len()], ..Start::default() };
        let mut starts = Vec::with_capacity(batch.len());
        for Rollout { slots, trajectory, .. } in batch {
            starts.push(total.clone());
            total.slot += slots.len();
            total.end += slots.len() + trajectory.cuts();
            for ((count, own), image) in total.frames.iter_mut().zip(&trajectory.frames).zip(&self.observations.images)
            {
                *count += own.pixels.len() / image.frames.width();
            }
        }
        let cuts = total.end - total.slot;
        let ends = total.slot + if cuts == 0 { 0 } else { cuts.next_power_of_two() };
        Places { starts, steps: total.slot * self.length, ends, total }
    }

    /// Replaces all rows. Padding holds earlier rows, or zeros, and nothing links to it.
    pub fn fill(&self, engine: &mut dyn Engine, batch: &[Rollout]) -> Result<Filled> {
        let places = self.places(batch);
        let Places { steps, ends, .. } = places;
        for column in [self.actions, self.log_probs, self.rewards, self.infos, self.terminated] {
            engine.reserve(column, steps)?;
        }
        engine.reserve(self.observations.features, steps + ends)?;
        engine.reserve(self.observations.masks, steps + ends * usize::from(self.has_end_masks))?;
        engine.reserve(self.goes_on, steps + ends)?;
        engine.reserve(self.states, ends + places.total.slot)?;
        for (position, image) in self.observations.images.iter().enumerate() {
            engine.reserve(image.frames, places.total.frames[position])?;
            engine.write(image.stacks, cast_slice(&self.stacks(batch, &places, position)))?;
        }
        engine.write(self.next, cast_slice(&self.next_rows(batch, &places)))?;
        if self.states.width() > 0 {
            let of_steps =
                (0..places.total.slot).flat_map(|slot| std::iter::repeat_n((ends + slot) as u32, self.length));
            engine.write(self.state_rows, cast_slice(&of_steps.chain(0..ends as u32).collect::<Vec<_>>()))?;
        }
        if let Some(normaliser) = self.observations.normaliser {
            self.write_normalisers(engine, normaliser, batch, &places)?;
        }
        let mut deliveries = Vec::new();
        for (Rollout { packed, .. }, start) in batch.iter().zip(&places.starts) {
            for (part, &(column, each)) in packed.parts.iter().enumerate() {
                let row = match each {
                    Each::Step => start.slot * self.length,
                    Each::End if column == self.states => start.end,
                    Each::End => steps + start.end,
                    Each::Slot => ends + start.slot,
                    Each::Frame(position) => start.frames[position],
                };
                deliveries.push(Delivery { parcel: &packed.parcel, part, column, row });
            }
        }
        engine.unpack(&deliveries)?;
        Ok(Filled { ends, sequences: self.list(engine, batch)? })
    }

    /// Says which rows are steps, and gives the number of sequences that have any.
    fn list(&self, engine: &mut dyn Engine, batch: &[Rollout]) -> Result<usize> {
        let sequence = self.sequence;
        let Some(gaps) = self.gaps else { return Ok(self.capacity() / sequence) };
        let mut is_step = vec![0; self.capacity()];
        let mut listed = Vec::with_capacity(self.capacity());
        let counts = batch.iter().flat_map(|own| &own.trajectory.counts);
        for (first, &count) in (0..).step_by(self.length).zip(counts) {
            is_step[first..][..count as usize].fill(1);
            listed.extend(first as u32..first as u32 + count.next_multiple_of(sequence as u32));
        }
        let sequences = listed.len() / sequence;
        listed.resize(self.capacity(), 0);
        engine.write(gaps.is_step, &is_step)?;
        engine.write(gaps.listed, cast_slice(&listed)).map(|()| sequences)
    }

    fn next_rows(&self, batch: &[Rollout], places: &Places) -> Vec<u32> {
        let mut next: Vec<u32> = (1..places.steps as u32 + 1).collect();
        for (Rollout { slots, trajectory: t, .. }, start) in batch.iter().zip(&places.starts) {
            let lasts = (0..slots.len()).map(|slot| t.count(slot, slots.len()).saturating_sub(1) * slots.len() + slot);
            let cuts = (0..if t.cuts() > 0 { t.rewards.len() } else { 0 }).filter(|&at| t.is_cut(at));
            let row = |at: usize| (start.slot + at % slots.len()) * self.length + at / slots.len();
            for (at, end) in lasts.chain(cuts).zip(places.steps + start.end..) {
                next[row(at)] = end as u32;
            }
            for at in (0..t.terminated.len()).filter(|&at| t.terminated[at] != 0 && !t.is_cut(at)) {
                next[row(at)] = row(at) as u32;
            }
        }
        next
    }

    fn stacks(&self, batch: &[Rollout], places: &Places, image: usize) -> Vec<u32> {
        let planes = self.observations.images[image].stacks.width();
        let mut of_steps = Vec::new();
        let mut of_ends = Vec::new();
        for (Rollout { slots, trajectory, .. }, start) in batch.iter().zip(&places.starts) {
            let (steps, ends) = trajectory.frames[image].stacks.split_at(trajectory.rewards.len() * planes);
            let moved = |number: &u32| number + start.frames[image] as u32;
            of_steps.extend(by_slot(steps, slots.len(), planes).iter().map(moved));
            of_ends.extend(ends.iter().map(moved));
        }
        of_ends.resize(places.ends * planes, 0);
        [of_steps, of_ends].concat()
    }

    fn write_normalisers(
        &self,
        engine: &mut dyn Engine,
        to: Normaliser,
        batch: &[Rollout],
        places: &Places,
    ) -> Result<()> {
        let distinct = if to.choice.is_some() { batch } else { &batch[..1] };
        let statistics: Vec<&[f32]> =
            distinct.iter().flat_map(|own| [&own.scaling.mean[..], &own.scaling.scale]).collect();
        engine.write(to.statistics, cast_slice(&statistics.concat()))?;
        let Some(column) = to.choice else { return Ok(()) };
        let mut choice = vec![0u32; places.steps + places.ends];
        let next_starts = places.starts.iter().skip(1).chain([&places.total]);
        for ((start, next), position) in places.starts.iter().zip(next_starts).zip(0..) {
            choice[start.slot * self.length..next.slot * self.length].fill(position);
            choice[places.steps + start.end..places.steps + next.end].fill(position);
        }
        engine.write(column, cast_slice(&choice))
    }
}

#[cfg(test)]
mod tests;
