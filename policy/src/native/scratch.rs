//! The buffers that one thread needs to take a block of rows through the network and back.

use anyhow::Result;
use troupe_kernels::{Appetite, Convolution, Floats, Kernels};

use super::Model;
use crate::{Network, Use};

/// A matrix for each row of a block, and its gradient.
pub(super) struct Pair<K: Kernels> {
    pub values: Floats<K>,
    pub gradients: Floats<K>,
}

/// What the recurrent core keeps of each step for the backward pass.
pub(super) struct Memory<K: Kernels> {
    pub first_rows: K::Buffer<u32>,
    pub keep: Floats<K>,
    pub before: Floats<K>,
    pub after: Floats<K>,
    pub from_state: Floats<K>,
    pub carried: Floats<K>,
}

pub(super) struct Scratch<K: Kernels> {
    /// The most rows in a block.
    pub rows: usize,
    pub listed: Vec<u32>,
    pub device_rows: K::Buffer<u32>,
    pub outputs: Vec<f32>,
    pub gradients: Vec<f32>,
    /// The block's images that are among the features, side by side.
    pub pictures: Floats<K>,
    pub maps: Vec<Vec<Pair<K>>>,
    pub spare: Floats<K>,
    pub spare_floats: usize,
    pub nodes: Vec<Pair<K>>,
    pub memory: Memory<K>,
}

fn convolutions(network: &Network) -> impl Iterator<Item = &Convolution> {
    network.towers.iter().flat_map(|(_, tower)| tower)
}

/// Spare floats for the convolutions of a block of `rows`.
fn spare_floats(network: &Network, appetite: Appetite, rows: usize) -> usize {
    let one_image = convolutions(network).map(|convolution| convolution.spare_floats()).max().unwrap_or(0);
    appetite.spare_floats.clamp(one_image, one_image.saturating_mul(rows))
}

fn gates(network: &Network) -> usize {
    network.recurrence().map_or(0, |core| core.layer.outputs)
}

impl<K: Kernels> Scratch<K> {
    /// The rows that fit in half of what the parameters and the optimiser leave. The other half is for a rollout.
    ///
    /// A GPU's bits depend on the size of its blocks, so this must not depend on what is free or in use.
    pub fn most_rows(network: &Network, appetite: Appetite) -> usize {
        let Some(room) = appetite.room else { return usize::MAX };
        let floats = (room / 4).saturating_sub(4 * network.len()) / 2;
        let maps = convolutions(network).map(|convolution| convolution.map_len());
        let paired: usize = maps.chain(network.nodes.iter().map(|node| node.0)).sum();
        let row_floats = 2 * paired + network.inputs.pictures().len() + 3 * network.state_width() + gates(network) + 3;
        floats.saturating_sub(spare_floats(network, appetite, usize::MAX)) / row_floats
    }

    pub fn new(model: &Model<K>, rows: usize) -> Result<Self> {
        let (kernels, network) = (&model.kernels, &model.network);
        let spare_floats = spare_floats(network, kernels.appetite(), rows);
        let (state, gates) = (network.state_width(), gates(network));
        let learned = usize::from(model.purpose == Use::Learning);
        let pair = |width: usize| {
            Ok(Pair { values: kernels.alloc(rows * width)?, gradients: kernels.alloc(learned * rows * width)? })
        };
        let tower = |tower: &[Convolution]| tower.iter().map(|convolution| pair(convolution.map_len())).collect();
        Ok(Self {
            rows,
            listed: Vec::new(),
            device_rows: kernels.alloc(rows)?,
            outputs: Vec::new(),
            gradients: Vec::new(),
            pictures: kernels.alloc(rows * network.inputs.pictures().len())?,
            maps: network.towers.iter().map(|(_, convolutions)| tower(convolutions)).collect::<Result<_>>()?,
            spare: kernels.alloc(spare_floats)?,
            spare_floats,
            nodes: network.nodes.iter().map(|node| pair(node.0)).collect::<Result<_>>()?,
            memory: Memory {
                first_rows: kernels.alloc(rows)?,
                keep: kernels.alloc(rows)?,
                before: kernels.alloc(rows * state)?,
                after: kernels.alloc(rows * state)?,
                from_state: kernels.alloc(rows * gates)?,
                carried: kernels.alloc(rows * state)?,
            },
        })
    }
}
