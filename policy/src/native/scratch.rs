//! The buffers that one thread needs to take a block of rows through the network and back.

use anyhow::Result;
use troupe_kernels::{Convolution, Floats, Kernels};

use super::Model;
use crate::Use;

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
    /// Whether the device had no room for more.
    pub is_largest: bool,
    pub listed: Vec<u32>,
    pub device_rows: K::Buffer<u32>,
    pub outputs: Vec<f32>,
    pub gradients: Vec<f32>,
    pub maps: Vec<Vec<Pair<K>>>,
    pub spare: Floats<K>,
    pub spare_floats: usize,
    pub nodes: Vec<Pair<K>>,
    pub memory: Memory<K>,
}

impl<K: Kernels> Scratch<K> {
    /// For `wanted` rows or, on a device with less room, for as many as fit but at least `least`.
    pub fn new(model: &Model<K>, wanted: usize, least: usize) -> Result<Self> {
        let (kernels, network, appetite) = (&model.kernels, &model.network, model.kernels.appetite());
        let convolutions = || network.towers.iter().flat_map(|(_, tower)| tower);
        let one_image = convolutions().map(|convolution| convolution.spare_floats()).max().unwrap_or(0);
        let spare_floats = appetite.spare_floats.clamp(one_image, one_image * wanted);
        let (state, gates) = (network.state_width(), network.recurrence().map_or(0, |core| core.layer.outputs));
        let paired =
            convolutions().map(|convolution| convolution.map_len()).chain(network.nodes.iter().map(|node| node.0));
        let row_floats = 2 * paired.sum::<usize>() + 3 * state + gates + 3;
        let fitting = appetite.room.map_or(wanted, |room| (room / 4).saturating_sub(spare_floats) / row_floats);
        let rows = fitting.clamp(least, wanted);
        let learned = usize::from(model.purpose == Use::Learning);
        let pair = |width: usize| {
            Ok(Pair { values: kernels.alloc(rows * width)?, gradients: kernels.alloc(learned * rows * width)? })
        };
        let tower = |tower: &[Convolution]| tower.iter().map(|convolution| pair(convolution.map_len())).collect();
        Ok(Self {
            rows,
            is_largest: rows < wanted,
            listed: Vec::new(),
            device_rows: kernels.alloc(rows)?,
            outputs: Vec::new(),
            gradients: Vec::new(),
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
