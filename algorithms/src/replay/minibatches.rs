//! Drawing the minibatches of several gradient steps from the replay buffer, and sending them to the device together.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice;
use troupe_common::config::Config;
use troupe_common::seed::{Purpose, Rng};
use troupe_graph::{Column, Delivery, Engine, Normaliser, Plan};
use troupe_policy::{ObservationColumns, Policy, Scaling};
use troupe_recipe::Recipe;

use super::{Replay, Stored};
use crate::rewards::scaled_clip;
use crate::store::bytes;
use crate::trainer::NoiseColumn;

/// A GPU works on one delivery while the next is drawn. It captures each place in one anew.
const MOST_MINIBATCHES: usize = 16;
const MOST_BYTES: usize = 4 << 20;

pub(crate) struct Minibatches {
    /// What transitions start from, and what they lead to.
    pub observations: [ObservationColumns; 2],
    pub actions: Column,
    pub rewards: Column,
    pub discounts: Column,
    pub terminated: Column,
    pub infos: Column,
    pub noise: NoiseColumn,
    /// Minibatches that the columns hold at once.
    pub room: usize,
}

impl Minibatches {
    pub fn new(plan: &mut Plan, recipe: &Recipe, policy: &Policy) -> Self {
        let network = &policy.network;
        let normaliser = policy.observations.as_ref().map(|_| Normaliser {
            statistics: plan.column(2 * network.inputs.features),
            choice: None,
            clip: Scaling::CLIP,
        });
        Self {
            observations: [(); 2].map(|()| ObservationColumns { normaliser, ..ObservationColumns::new(plan, network) }),
            actions: plan.column(network.actions.width()),
            rewards: plan.column(1),
            discounts: plan.column(1),
            terminated: plan.byte_column(1),
            infos: plan.column(network.behaviour.extras.infos.len()),
            noise: NoiseColumn::new(plan, recipe, 2 * network.actions.reals()),
            room: 0,
        }
    }

    pub fn reserve(&mut self, engine: &mut dyn Engine, batch: usize) -> Result<()> {
        let own = [self.actions, self.rewards, self.discounts, self.terminated, self.infos, self.noise.column];
        let plain = self.observations.iter().flat_map(|own| [own.features, own.masks]).chain(own);
        let images = self.observations.iter().flat_map(|own| &own.images);
        let pixels: usize = images.clone().map(|image| image.frames.width() * image.stacks.width()).sum();
        let row_bytes = pixels + plain.clone().map(Column::row_bytes).sum::<usize>();
        let count = (MOST_BYTES / (batch * row_bytes)).clamp(1, MOST_MINIBATCHES);
        for column in plain {
            engine.reserve(column, count * batch)?;
        }
        for image in images {
            let frames = count * batch * image.stacks.width();
            engine.reserve(image.frames, frames)?;
            engine.write(image.stacks, cast_slice(&Vec::from_iter(0..frames as u32)))?;
        }
        self.room = count;
        Ok(())
    }

    /// Rows are normalised as they are gathered, with these statistics.
    pub fn normalise(&self, engine: &mut dyn Engine, scaling: Scaling) -> Result<()> {
        let Some(normaliser) = self.observations[0].normaliser else { return Ok(()) };
        engine.write(normaliser.statistics, cast_slice(&[scaling.mean, scaling.scale].concat()))
    }

    /// Replaces the first rows by those of these gradient steps. Each step's are hashed from the seed and its number.
    pub fn fill(
        &self,
        engine: &mut dyn Engine,
        replay: &Replay,
        config: &Config,
        reward_scale: Option<f32>,
        steps: Range<u64>,
    ) -> Result<()> {
        let batch = config.replay.batch;
        let mut drawn: Vec<Stored> = Vec::new();
        let mut noise = Vec::new();
        for step in steps {
            let mut rng = Rng::at(config.seed, Purpose::Replay, &[step]);
            drawn.extend((0..batch).map(|_| replay.get(rng.below(replay.len()))));
            self.noise.draw(&mut rng, batch, &mut noise);
        }
        let gamma = config.train.gamma as f32;
        let clip = config.train.reward_clip.map_or(f32::MAX, |clip| clip as f32);
        let learned = |reward: f32| match (reward.clamp(-clip, clip), reward_scale) {
            (reward, Some(scale)) => (reward * scale).clamp(-scaled_clip(config), scaled_clip(config)),
            (reward, None) => reward,
        };
        let sum = |own: &Stored| own.rewards().rfold(0.0, |later, reward| learned(reward) + gamma * later);
        let discount = |own: &Stored| if own.is_terminated() { 0.0 } else { gamma.powi(own.rewards().len() as i32) };
        let joined = |of: for<'a> fn(&Stored<'a>) -> &'a [u8]| drawn.iter().map(of).collect::<Vec<_>>().concat().into();
        let mut parts = vec![
            (self.actions, joined(|own| own.action())),
            (self.rewards, bytes(drawn.iter().map(sum).collect())),
            (self.discounts, bytes(drawn.iter().map(discount).collect())),
            (self.terminated, drawn.iter().map(|stored| u8::from(stored.is_terminated())).collect()),
            (self.infos, if self.infos.width() > 0 { joined(|stored| stored.infos()) } else { Default::default() }),
            (self.noise.column, bytes(noise)),
            (self.observations[1].masks, joined(|own| own.next_mask())),
        ];
        for (side, columns) in self.observations.iter().enumerate() {
            let width = columns.features.width();
            let mut features = vec![0.0f32; drawn.len() * width];
            features.chunks_exact_mut(width.max(1)).zip(&drawn).for_each(|(row, own)| own.encode(side, row));
            parts.push((columns.features, bytes(features)));
            for (position, image) in columns.images.iter().enumerate() {
                let frames: Vec<&[u8]> = drawn.iter().flat_map(|own| own.frames(side, position)).collect();
                parts.push((image.frames, frames.concat().into()));
            }
        }
        let (columns, contents): (Vec<_>, _) = parts.into_iter().filter(|(_, own)| !own.is_empty()).unzip();
        let parcel = &engine.courier().send(contents)?;
        let delivery = |(part, column)| Delivery { parcel, part, column, row: 0 };
        engine.unpack(&columns.into_iter().enumerate().map(delivery).collect::<Vec<_>>())
    }
}
