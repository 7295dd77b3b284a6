//! The replay buffer: raw transitions in the host's memory, with each frame of an image kept once.
//!
//! A transition is written only when all its steps are known, and then holds all that it needs. So none can span an
//! episode's end, a restart or the edge of the buffer.

mod log;
mod minibatches;

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use troupe_common::config::Config;
use troupe_common::frames::Stack;
use troupe_common::parts::Parts;
use troupe_common::trajectory::Trajectory;
use troupe_policy::{InputLayout, Moments, Network};

use self::log::Log;
pub(crate) use self::minibatches::Minibatches;
use crate::Rollout;

const UNFINISHED: &str = "replay.unfinished";

/// An observation as it is kept: its row with no images of bytes, and then the number of each of their frames.
type View = Vec<u8>;

fn words<const N: usize>(bytes: &[u8]) -> impl DoubleEndedIterator<Item = [u8; N]> + ExactSizeIterator {
    bytes.as_chunks().0.iter().copied()
}

/// Where each field lies in a transition's record.
struct Fields {
    /// What it starts from, and what it leads to.
    views: [Range<usize>; 2],
    action: Range<usize>,
    next_mask: Range<usize>,
    rewards: Range<usize>,
    /// Its steps as a `u16`, and then a byte for whether the last one terminated.
    ending: Range<usize>,
    /// For each image, a frame before which neither it nor any later transition has one.
    floors: Range<usize>,
}

impl Fields {
    fn new(config: &Config, network: &Network) -> Self {
        let stacks = network.inputs.stacks();
        let view = network.inputs.without_frames().row_bytes + 8 * stacks.iter().map(|own| own.planes).sum::<usize>();
        let mut end = 0;
        let mut take = |bytes: usize| {
            end += bytes;
            end - bytes..end
        };
        Self {
            views: [take(view), take(view)],
            action: take(4 * network.actions.width()),
            next_mask: take(network.actions.mask_width),
            rewards: take(4 * config.replay.n_step),
            ending: take(3),
            floors: take(8 * stacks.len()),
        }
    }
}

/// What a transition will take, if each step shows one new frame of each image.
pub fn transition_bytes(config: &Config, network: &Network) -> usize {
    Fields::new(config, network).floors.end + network.inputs.stacks().iter().map(Stack::frame_len).sum::<usize>()
}

#[derive(Clone, Serialize, Deserialize)]
struct Step {
    view: View,
    action: Vec<f32>,
    reward: f32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    infos: Vec<f32>,
}

/// A slot's latest steps, whose transitions are yet to be written, and where they have led.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Unfinished {
    steps: VecDeque<Step>,
    view: View,
    mask: Vec<u8>,
}

pub(crate) struct Replay {
    size: u64,
    /// The oldest transition at the last resume, which may have raised the size. Earlier ones have lost their frames.
    earliest: u64,
    n_step: usize,
    /// Of rows that have their frames apart.
    layout: InputLayout,
    stacks: Vec<Stack>,
    fields: Fields,
    records: Log,
    /// An item for each record, if the recipe reads any `info`.
    infos: Option<Log>,
    frames: Vec<Log>,
    unfinished: Vec<Unfinished>,
    /// Steps in which each slot has had a rollout or two.
    recent_steps: usize,
}

/// One transition.
pub(crate) struct Stored<'a> {
    replay: &'a Replay,
    number: u64,
    record: &'a [u8],
}

impl<'a> Stored<'a> {
    fn field(&self, range: &Range<usize>) -> &'a [u8] {
        &self.record[range.clone()]
    }

    /// Side 0 is what it starts from, and side 1 what it leads to.
    pub fn encode(&self, side: usize, features: &mut [f32]) {
        self.replay.layout.encode(self.field(&self.replay.fields.views[side]), features);
    }

    pub fn frames(&self, side: usize, image: usize) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let replay = self.replay;
        replay
            .numbers(self.field(&replay.fields.views[side]), image)
            .map(move |number| replay.frames[image].get(number))
    }

    pub fn action(&self) -> &'a [u8] {
        self.field(&self.replay.fields.action)
    }

    pub fn infos(&self) -> &'a [u8] {
        self.replay.infos.as_ref().map_or(&[], |log| log.get(self.number))
    }

    pub fn next_mask(&self) -> &'a [u8] {
        self.field(&self.replay.fields.next_mask)
    }

    /// Raw, one for each of its steps.
    pub fn rewards(&self) -> impl DoubleEndedIterator<Item = f32> + ExactSizeIterator {
        let ending = self.field(&self.replay.fields.ending);
        words(self.field(&self.replay.fields.rewards))
            .take(u16::from_le_bytes([ending[0], ending[1]]).into())
            .map(f32::from_le_bytes)
    }

    pub fn is_terminated(&self) -> bool {
        self.field(&self.replay.fields.ending)[2] != 0
    }
}

impl Replay {
    pub fn new(config: &Config, network: &Network, slots: usize) -> Self {
        let fields = Fields::new(config, network);
        let (stacks, infos) = (network.inputs.stacks(), network.behaviour.extras.infos.len());
        let frames = |(image, stack): (usize, &Stack)| Log::new(format!("replay.frames.{image}"), stack.frame_len());
        Self {
            size: config.replay.size,
            earliest: 0,
            n_step: config.replay.n_step,
            layout: network.inputs.without_frames(),
            records: Log::new("replay.records".into(), fields.floors.end),
            infos: (infos > 0).then(|| Log::new("replay.infos".into(), 4 * infos)),
            frames: stacks.iter().enumerate().map(frames).collect(),
            unfinished: vec![Unfinished::default(); slots],
            recent_steps: 2 * slots * (config.rollout.length + 1),
            stacks,
            fields,
        }
    }

    fn oldest(&self) -> u64 {
        self.records.end().saturating_sub(self.size).max(self.earliest)
    }

    pub fn len(&self) -> usize {
        (self.records.end() - self.oldest()) as usize
    }

    /// All that it was ever given.
    pub fn steps(&self) -> u64 {
        self.records.end() + self.unfinished.iter().map(|own| own.steps.len() as u64).sum::<u64>()
    }

    pub fn transition_bytes(&self) -> f64 {
        self.frames.iter().chain(&self.infos).chain([&self.records]).map(Log::bytes).sum::<u64>() as f64
            / self.steps() as f64
    }

    /// Counted from the oldest.
    #[inline]
    pub fn get(&self, position: usize) -> Stored<'_> {
        let number = self.oldest() + position as u64;
        Stored { replay: self, number, record: self.records.get(number) }
    }

    /// Of the frames of one image in a view.
    fn numbers<'a>(&self, view: &'a [u8], image: usize) -> impl Iterator<Item = u64> + use<'a> {
        let earlier: usize = self.stacks[..image].iter().map(|stack| stack.planes).sum();
        words(&view[self.layout.row_bytes + 8 * earlier..][..8 * self.stacks[image].planes]).map(u64::from_le_bytes)
    }

    /// Of the features that its steps start from.
    pub fn moments_of(&self, t: &Trajectory) -> Moments {
        let InputLayout { row_bytes, features: width, .. } = self.layout;
        let steps = || (0..t.rewards.len()).filter(|&at| t.has_step(at));
        let mut features = vec![0.0; steps().count() * width];
        for (at, row) in steps().zip(features.chunks_exact_mut(width.max(1))) {
            self.layout.encode(&t.observations[at * row_bytes..][..row_bytes], row);
        }
        Moments::of(&features, width)
    }

    /// Each frame of an image in a trajectory's row, with its position there. The cut rows come after all others.
    fn frames_in<'a>(
        &self,
        t: &'a Trajectory,
        row: usize,
        image: usize,
    ) -> impl Iterator<Item = (usize, &'a [u8])> + use<'a> {
        let (planes, len) = (self.stacks[image].planes, self.stacks[image].frame_len());
        let own = &t.frames[image];
        own.stacks[row * planes..][..planes]
            .iter()
            .map(move |&at| (at as usize, &own.pixels[at as usize * len..][..len]))
    }

    fn row_in<'a>(&self, t: &'a Trajectory, row: usize) -> &'a [u8] {
        let start = row * self.layout.row_bytes;
        let rest = t.observations.get(start..).filter(|rest| !rest.is_empty());
        &rest.unwrap_or_else(|| &t.cut_observations[start - t.observations.len()..])[..self.layout.row_bytes]
    }

    /// `known` has the number of each of the trajectory's frames that is kept already.
    fn view(&mut self, t: &Trajectory, row: usize, known: &mut [Vec<Option<u64>>]) -> View {
        let mut view = self.row_in(t, row).to_vec();
        for (image, known) in known.iter_mut().enumerate() {
            for (at, frame) in self.frames_in(t, row, image) {
                view.extend(known[at].get_or_insert_with(|| self.frames[image].push(frame)).to_le_bytes());
            }
        }
        view
    }

    /// Whether this row is what `view` shows. If so, its frames need not be kept again.
    fn recognise(&self, view: &[u8], t: &Trajectory, row: usize, known: &mut [Vec<Option<u64>>]) -> bool {
        if view.is_empty() || !view.starts_with(self.row_in(t, row)) {
            return false;
        }
        let mut is_same = true;
        for (image, (log, stack)) in self.frames.iter().zip(&self.stacks).enumerate() {
            for (number, (at, frame)) in self.numbers(view, image).zip(self.frames_in(t, row, image)) {
                is_same &= log.get(number) == frame;
                // A frame that never changes would otherwise keep all later ones from being forgotten.
                let is_recent = number + (self.recent_steps * stack.planes * stack.planes) as u64 > log.end();
                known[image][at] = known[image][at].or((is_same && is_recent).then_some(number));
            }
        }
        is_same
    }

    /// Writes the transitions of the oldest steps, until `left` remain.
    fn write(&mut self, own: &mut Unfinished, left: usize, is_terminated: bool, floors: &[u64]) {
        let mut record = vec![0; self.fields.floors.end];
        while own.steps.len() > left {
            let Fields { views, action, next_mask, rewards, ending, floors: of_floors } = &self.fields;
            let mut put =
                |range: &Range<usize>, bytes: &[u8]| record[range.clone()][..bytes.len()].copy_from_slice(bytes);
            put(&views[0], &own.steps[0].view);
            put(&views[1], &own.view);
            put(action, cast_slice(&own.steps[0].action));
            put(rewards, cast_slice(&own.steps.iter().map(|step| step.reward).collect::<Vec<_>>()));
            put(ending, &[own.steps.len() as u8, (own.steps.len() >> 8) as u8, is_terminated.into()]);
            put(of_floors, cast_slice(floors));
            // Where a mask is missing or empty, every action counts as legal.
            put(
                next_mask,
                &if own.mask.iter().any(|&legal| legal != 0) { own.mask.clone() } else { vec![1; next_mask.len()] },
            );
            self.records.push(&record);
            self.infos.as_mut().map(|log| log.push(cast_slice(&own.steps[0].infos)));
            own.steps.pop_front();
        }
    }

    /// For each image, the oldest frame that a transition yet to be written may have.
    fn floors(&self) -> Vec<u64> {
        let floor = |(image, log): (usize, &Log)| {
            let views =
                self.unfinished.iter().flat_map(|own| own.steps.iter().map(|step| &step.view).chain([&own.view]));
            views.filter(|view| !view.is_empty()).flat_map(|view| self.numbers(view, image)).fold(log.end(), u64::min)
        };
        self.frames.iter().enumerate().map(floor).collect()
    }

    /// Transitions are written slot by slot, so their order does not depend on the groups.
    pub fn add(&mut self, Rollout { slots, is_restarted, trajectory: t, .. }: &Rollout) {
        let (steps, count) = (t.rewards.len(), slots.len());
        let (action_width, mask_width) = (self.fields.action.len() / 4, self.fields.next_mask.len());
        let mask = |row: usize| {
            let (all, row) = if row < steps { (&t.masks, row) } else { (&t.end_masks, row - steps) };
            all.get(row * mask_width..(row + 1) * mask_width).unwrap_or_default().to_vec()
        };
        let cuts: Vec<usize> = (0..steps).filter(|&at| t.is_cut(at)).collect();
        let floors = self.floors();
        let sizes = t.frames.iter().zip(&self.stacks).map(|(own, stack)| own.pixels.len() / stack.frame_len());
        let mut known: Vec<_> = sizes.map(|frames| vec![None; frames]).collect();
        for (first, slot) in slots.clone().enumerate() {
            let mut own = std::mem::take(&mut self.unfinished[slot]);
            let rows = t.count(first, count);
            // The observation that a slot's last step led to comes after any blanks.
            let row = |step: usize| if step < rows { step * count + first } else { steps + first };
            if *is_restarted || !self.recognise(&own.view, t, row(0), &mut known) {
                self.write(&mut own, 0, false, &floors);
            }
            own.view = self.view(t, row(0), &mut known);
            for (at, next) in (0..rows).map(|step| (row(step), row(step + 1))) {
                let action = t.actions[at * action_width..][..action_width].to_vec();
                let infos = t.infos[at * (t.infos.len() / steps)..][..t.infos.len() / steps].to_vec();
                own.steps.push_back(Step { view: own.view.clone(), action, reward: t.rewards[at], infos });
                if t.ends(at) {
                    if let Ok(cut) = cuts.binary_search(&at) {
                        own.view = self.view(t, steps + count + cut, &mut known);
                        own.mask = mask(steps + count + cut);
                    }
                    self.write(&mut own, 0, t.terminated[at] != 0, &floors);
                }
                own.view = self.view(t, next, &mut known);
                own.mask = mask(next);
                self.write(&mut own, self.n_step - 1, false, &floors);
            }
            self.unfinished[slot] = own;
        }
        self.forget();
    }

    fn forget(&mut self) {
        let oldest = self.oldest();
        self.infos.iter_mut().chain([&mut self.records]).for_each(|log| log.forget_before(oldest));
        if self.len() > 0 {
            let floors = &self.records.get(self.oldest())[self.fields.floors.clone()];
            self.frames
                .iter_mut()
                .zip(words(floors))
                .for_each(|(log, floor)| log.forget_before(u64::from_le_bytes(floor)));
        }
    }

    pub fn save(&self, parts: &mut Parts) -> Result<()> {
        self.frames.iter().chain(&self.infos).chain([&self.records]).for_each(|log| log.save(parts));
        parts.put(UNFINISHED, serde_json::to_vec(&(self.oldest(), &self.unfinished))?);
        Ok(())
    }

    pub fn restore(&mut self, parts: &Parts) -> Result<()> {
        self.frames
            .iter_mut()
            .chain(&mut self.infos)
            .chain([&mut self.records])
            .try_for_each(|log| log.restore(parts))?;
        let envs = self.unfinished.len();
        let stored = parts.named.get(UNFINISHED).context("the checkpoint's replay buffer is not whole")?;
        (self.earliest, self.unfinished) = serde_json::from_slice(stored)?;
        ensure!(self.unfinished.len() == envs, "the checkpoint's replay buffer is of other environments");
        Ok(())
    }
}

#[cfg(test)]
mod tests;
