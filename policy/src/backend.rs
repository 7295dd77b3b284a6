//! What a role needs of a network, whatever computes it and on whichever device.

use std::sync::Arc;

use anyhow::Result;
use troupe_kernels::AdamStep;

use crate::Network;

/// Rows of inputs, and the memory states that sequences of them start from.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub features: Vec<f32>,
    pub frames: Vec<u8>,
    /// For each row, 0 if its episode ended there, so that the next row starts with no memory, and else 1.
    pub keep: Vec<f32>,
    pub states: Vec<f32>,
}

impl Inputs {
    pub fn resize(&mut self, network: &Network, rows: usize) {
        self.features.resize(rows * network.inputs.features, 0.0);
        self.frames.resize(rows * network.inputs.frame_bytes, 0);
        self.keep.resize(rows, 1.0);
    }

    /// Makes `row` that raw observation, not yet normalised.
    #[inline]
    pub fn set(&mut self, network: &Network, row: usize, observation: &[u8]) {
        let (features, frames) = (network.inputs.features, network.inputs.frame_bytes);
        network.inputs.encode(
            observation,
            &mut self.features[row * features..][..features],
            &mut self.frames[row * frames..][..frames],
        );
    }
}

/// Consecutive rows of the inputs from `row` on, and the position of their first state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sequence {
    pub row: u32,
    pub state: u32,
}

/// Sequences of one length. A network with no memory takes rows as sequences of length 1.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    pub starts: &'a [Sequence],
    pub length: usize,
}

impl Sequences<'_> {
    pub fn rows(self) -> usize {
        self.starts.len() * self.length
    }

    /// Lists the rows in the order that a backend works on them: all first steps, then all second ones.
    pub fn list(self, rows: &mut Vec<u32>) {
        rows.clear();
        for step in 0..self.length as u32 {
            rows.extend(self.starts.iter().map(|start| start.row + step));
        }
    }

    pub(crate) fn chunks(self, count: usize) -> impl Iterator<Item = Self> {
        self.starts.chunks(count).map(move |starts| Self { starts, length: self.length })
    }

    /// Reorders outputs from [`Sequences::list`]'s order to one sequence after another.
    pub(crate) fn untangle(self, listed: &[f32], width: usize, out: &mut [f32]) {
        for (i, row) in listed.chunks_exact(width).enumerate() {
            let (step, sequence) = (i / self.starts.len(), i % self.starts.len());
            out[(sequence * self.length + step) * width..][..width].copy_from_slice(row);
        }
    }
}

/// Some rows of a minibatch, between their forward and backward passes.
pub struct Block<'a> {
    pub rows: &'a [u32],
    pub outputs: &'a [f32],
    /// To be filled with the loss's gradient for each output.
    pub gradients: &'a mut [f32],
}

/// Sums that a loss wants to report. The backend adds up its blocks' in a fixed order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally(pub [f64; 5]);

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.0 = std::array::from_fn(|i| self.0[i] + other.0[i]);
    }
}

pub type Loss<'a> = &'a (dyn Fn(Block) -> Tally + Sync);

/// Which of a network's outputs are meant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Heads {
    Policy,
    Value,
    Both,
}

impl Heads {
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self == other || [self, other].contains(&Self::Both)
    }
}

/// What a backend is made for. One that only acts computes no values and holds no optimiser.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Acting,
    Learning,
}

/// How the binary hands a device to a role.
pub type MakeBackend<'a> = &'a dyn Fn(&Arc<Network>, Use) -> Result<Box<dyn Backend>>;

/// Owns the parameters, the uploaded inputs, the gradient and Adam's moments.
pub trait Backend {
    fn load(&mut self, parameters: &[f32]) -> Result<()>;

    /// Whether a row's outputs have the same bits whichever rows come with it.
    fn keeps_rows_apart(&self) -> bool {
        false
    }

    fn parameters(&self) -> Result<Vec<f32>>;

    fn upload(&mut self, inputs: &Inputs) -> Result<()>;

    /// Writes each sequence's outputs in turn and, unless `states` is empty, the state after each.
    /// Outputs that are not among `heads` may hold anything.
    fn forward(&mut self, sequences: Sequences, heads: Heads, outputs: &mut [f32], states: &mut [f32]) -> Result<()>;

    /// Computes the gradient of `loss`, and returns its tally and the gradient's norm.
    fn backward(&mut self, sequences: Sequences, loss: Loss) -> Result<(Tally, f64)>;

    fn gradient(&self) -> Result<Vec<f32>>;

    /// Moves the parameters against the last gradient.
    fn step(&mut self, step: AdamStep) -> Result<()>;

    fn moments(&self) -> Result<[Vec<f32>; 2]>;

    fn load_moments(&mut self, moments: &[Vec<f32>; 2]);
}

/// Adam's settings and count of steps. Its moments are in the backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Adam {
    pub steps: u64,
}

impl Adam {
    /// The next step, for a gradient of that `norm`, which is clipped to `max_norm`.
    pub fn next(&mut self, rate: f32, norm: f64, max_norm: f64) -> AdamStep {
        let (beta1, beta2) = (0.9, 0.999);
        self.steps += 1;
        let correction = |beta: f32| 1.0 - f64::from(beta).powf(self.steps as f64);
        AdamStep {
            gradient_scale: (max_norm / (norm + 1e-6)).min(1.0) as f32,
            beta1,
            beta2,
            rate: (f64::from(rate) / correction(beta1)) as f32,
            root_correction: correction(beta2).sqrt().recip() as f32,
            epsilon: 1e-5,
        }
    }
}
