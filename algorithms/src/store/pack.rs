//! From a trajectory to the store's rows, on their way to its device.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::Pod;
use bytes::Bytes;
use troupe_common::trajectory::Trajectory;
use troupe_graph::{Column, Courier, Parcel};
use troupe_policy::{InputLayout, Moments};

use super::Columns;

/// What a part of a parcel has a row for.
#[derive(Clone, Copy)]
pub(super) enum Each {
    Step,
    End,
    /// The start of each slot's sequence.
    Slot,
    /// Of the image at this position.
    Frame(usize),
}

/// A trajectory that is on the learner's device, or will be when it is needed.
pub struct Packed {
    pub(super) parcel: Parcel,
    pub(super) parts: Vec<(Column, Each)>,
    /// Of its steps' features, where they are normalised.
    pub(crate) moments: Option<Moments>,
}

/// The default is for an algorithm that takes trajectories as they are.
#[derive(Clone, Default)]
pub struct Packer(pub(super) Option<Packing>);

#[derive(Clone)]
pub(super) struct Packing {
    pub(super) columns: Arc<Columns>,
    pub(super) layout: Arc<InputLayout>,
    pub(super) length: usize,
    pub(super) courier: Courier,
}

struct Owned<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

pub(crate) fn bytes<T: Pod + Send>(values: Vec<T>) -> Bytes {
    Bytes::from_owner(Owned(values))
}

/// From `[step][slot][column]` to `[slot][step][column]`.
pub(super) fn by_slot<T: Copy>(by_step: &[T], slots: usize, width: usize) -> Vec<T> {
    let mut rows = Vec::with_capacity(by_step.len());
    for slot in (0..slots).filter(|_| width > 0) {
        let steps = by_step.chunks_exact(slots * width);
        match width {
            1 => rows.extend(steps.map(|step| step[slot])),
            _ => steps.for_each(|step| rows.extend_from_slice(&step[slot * width..][..width])),
        }
    }
    rows
}

impl Packer {
    /// Whether packing early saves time later.
    pub fn has_far_to_go(&self) -> bool {
        self.0.as_ref().is_some_and(|packing| packing.courier.has_far_to_go())
    }

    /// The trajectory must have been split and checked.
    pub fn pack(&self, trajectory: &Trajectory) -> Result<Packed> {
        match &self.0 {
            Some(packing) => packing.pack(trajectory),
            None => Ok(Packed { parcel: Courier::default().send(Vec::new())?, parts: Vec::new(), moments: None }),
        }
    }
}

impl Packing {
    fn features<'a>(&self, count: usize, row: impl Fn(usize) -> &'a [u8]) -> Vec<f32> {
        let mut features = vec![0.0; count * self.layout.features];
        for (i, features) in features.chunks_exact_mut(self.layout.features.max(1)).enumerate() {
            self.layout.encode(row(i), features);
        }
        features
    }

    fn pack(&self, t: &Trajectory) -> Result<Packed> {
        let Columns { observations, actions, log_probs, rewards, infos, terminated, goes_on, states, .. } =
            &*self.columns;
        let steps = t.rewards.len();
        let slots = steps / self.length;
        let row_bytes = self.layout.row_bytes;
        let (own, last) = t.observations.split_at(steps * row_bytes);
        let ends = [last, &t.cut_observations].concat();
        let places: Vec<usize> =
            (0..slots).flat_map(|slot| (0..self.length).map(move |step| step * slots + slot)).collect();
        let of_steps = self.features(steps, |row| &own[places[row] * row_bytes..][..row_bytes]);
        let of_ends = self.features(slots + t.cuts(), |row| &ends[row * row_bytes..][..row_bytes]);
        let width = self.layout.features;
        let moments = observations.normaliser.map(|_| {
            if t.counts.is_empty() {
                return Moments::of(&of_steps, width);
            }
            let runs = of_steps.chunks_exact((self.length * width).max(1)).zip(&t.counts);
            Moments::of(&runs.map(|(run, &count)| &run[..count as usize * width]).collect::<Vec<_>>().concat(), width)
        });
        let blanks_follow = |at: usize| at + slots < steps && !t.has_step(at + slots);
        let mut parts = vec![
            (observations.features, Each::Step, bytes(of_steps)),
            (observations.features, Each::End, bytes(of_ends)),
            (observations.masks, Each::Step, bytes(by_slot(&t.masks, slots, observations.masks.width()))),
            (*actions, Each::Step, bytes(by_slot(&t.actions, slots, actions.width()))),
            (*log_probs, Each::Step, bytes(by_slot(&t.log_probs, slots, 1))),
            (*rewards, Each::Step, bytes(by_slot(&t.rewards, slots, 1))),
            (*infos, Each::Step, bytes(by_slot(&t.infos, slots, infos.width()))),
            (*terminated, Each::Step, bytes(by_slot(&t.terminated, slots, 1))),
            (*goes_on, Each::Step, places.iter().map(|&at| u8::from(!t.ends(at) && !blanks_follow(at))).collect()),
            (*states, Each::Slot, bytes(t.first_states.clone())),
            (*states, Each::End, bytes([&t.last_states[..], &t.cut_states].concat())),
        ];
        if self.columns.has_end_masks {
            let mut masks = t.end_masks.clone();
            masks.resize((slots + t.cuts()) * observations.masks.width(), 0);
            // Where a mask is missing or empty, every action counts as legal.
            masks
                .chunks_mut(observations.masks.width())
                .filter(|mask| mask.iter().all(|&legal| legal == 0))
                .for_each(|mask| mask.fill(1));
            parts.push((observations.masks, Each::End, masks.into()));
        }
        let images = observations.images.iter().zip(&t.frames).enumerate();
        parts.extend(
            images.map(|(position, (image, frames))| (image.frames, Each::Frame(position), frames.pixels.clone())),
        );
        parts.retain(|(_, _, bytes)| !bytes.is_empty());
        let (parts, contents) = parts.into_iter().map(|(column, each, bytes)| ((column, each), bytes)).unzip();
        Ok(Packed { parcel: self.courier.send(contents)?, parts, moments })
    }
}
