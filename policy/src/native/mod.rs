//! The backend of hand-written passes, on any device's [`Kernels`].
//!
//! A minibatch is cut into lanes by its size alone. Each lane sums its blocks' gradients in order,
//! and the lanes are then summed in order. So the threads decide the speed and never the result.

mod backward;
mod forward;
mod scratch;

use std::sync::Arc;

use anyhow::Result;
use troupe_common::say;
use troupe_kernels::{AdamStep, Element, Floats, Kernels, OutOfMemory, Weights};

use self::scratch::Scratch;
use crate::{Backend, Heads, Inputs, Layer, Loss, Network, Sequences, Tally, Use};

/// Rows that go through the whole network together on a CPU, and stay in its caches.
const CPU_BLOCK: usize = 128;
/// With fewer rows than this, a lane would spend much of its time on its own copy of the gradient.
const LANE_ROWS: usize = 64;
const MOST_LANES: usize = 16;
/// Floats in all the lanes' gradients.
const LANE_FLOATS: usize = 1 << 26;
/// Rows in a GPU's forward pass, where the minibatch has not already asked for more.
const GPU_BLOCK: usize = 2048;

/// A buffer that is made again when more is put in it than ever before.
struct Growing<K: Kernels, T: Element> {
    buffer: K::Buffer<T>,
    len: usize,
}

impl<K: Kernels, T: Element> Growing<K, T> {
    fn new(kernels: &K) -> Result<Self> {
        Ok(Self { buffer: kernels.alloc(0)?, len: 0 })
    }

    /// `workers` may have taken all of a device's spare memory, so they give way.
    fn put(&mut self, kernels: &K, values: &[T], workers: &mut Vec<Scratch<K>>) -> Result<()> {
        if values.len() > self.len {
            workers.clear();
            *self = Self::new(kernels)?;
            let len = values.len() + values.len() / 32;
            *self = Self { buffer: kernels.alloc(len)?, len };
        }
        kernels.upload(values, &mut self.buffer);
        Ok(())
    }
}

/// All that a pass reads and none changes.
struct Model<K: Kernels> {
    kernels: K,
    network: Arc<Network>,
    purpose: Use,
    weights: Weights<K>,
    features: Growing<K, f32>,
    frames: Growing<K, u8>,
    keep: Growing<K, f32>,
    states: Growing<K, f32>,
    rows: usize,
}

pub struct Native<K: Kernels> {
    model: Model<K>,
    workers: Vec<Scratch<K>>,
    /// Each lane's gradient. The first becomes their sum.
    lanes: Vec<Floats<K>>,
    moments: [Floats<K>; 2],
    /// The most rows in a block: what the device's size allows, and less once its memory has run out.
    most_rows: usize,
    told_of_split: bool,
    told_of_shortage: bool,
}

impl<K: Kernels> Native<K> {
    pub fn new(kernels: K, network: Arc<Network>, purpose: Use) -> Result<Self> {
        assert!(network.custom.is_none(), "a custom network needs the candle backend");
        let (len, learned) = (network.len(), if purpose == Use::Learning { network.len() } else { 0 });
        Ok(Self {
            workers: Vec::new(),
            lanes: vec![kernels.alloc(learned)?],
            moments: [kernels.alloc(learned)?, kernels.alloc(learned)?],
            most_rows: Scratch::<K>::most_rows(&network, kernels.appetite()),
            told_of_split: false,
            told_of_shortage: false,
            model: Model {
                weights: Weights { flat: kernels.alloc(len)?, packed: kernels.alloc(if K::PACKS { len } else { 0 })? },
                features: Growing::new(&kernels)?,
                frames: Growing::new(&kernels)?,
                keep: Growing::new(&kernels)?,
                states: Growing::new(&kernels)?,
                rows: 0,
                kernels,
                network,
                purpose,
            },
        })
    }

    fn pack(&mut self) {
        let Model { kernels, network, weights, purpose, .. } = &mut self.model;
        let convolutions = network.towers.iter().flat_map(|(_, tower)| tower).map(|convolution| convolution.layer);
        let others = network.layers.iter().filter_map(|layer| match layer {
            Layer::Dense(dense) => (*purpose == Use::Learning || dense.serves != Heads::Value).then_some(dense.layer),
            Layer::Recurrence(core) => Some(core.layer),
        });
        convolutions.chain(others).for_each(|layer| kernels.pack(layer, weights));
    }

    /// Runs `pass` with the number of sequences that a block may have, which is `wanted` if they fit.
    ///
    /// Not all of a card that seems free can be had, so a pass that runs out is run again on half the rows.
    fn in_blocks<T>(
        &mut self,
        wanted: usize,
        length: usize,
        mut pass: impl FnMut(&mut Self, usize) -> Result<T>,
    ) -> Result<T> {
        loop {
            let count = wanted.min(self.most_rows / length).max(1);
            match self.make_room(count * length).and_then(|()| pass(self, count)) {
                Err(error) if error.is::<OutOfMemory>() && count > 1 => {
                    self.workers.clear();
                    self.most_rows = count * length / 2;
                    if !std::mem::replace(&mut self.told_of_shortage, true) {
                        say::warning(
                            "the GPU ran out of memory, so fewer rows are taken at a time. This run will not repeat bit for bit\n  \
                             fix: for one that does, free the card, or set train.gpu_memory to what is free",
                        );
                    }
                }
                result => return result,
            }
        }
    }

    fn make_room(&mut self, rows: usize) -> Result<()> {
        if self.workers.first().is_none_or(|worker| worker.rows < rows) {
            self.workers.clear();
            for _ in 0..self.model.kernels.appetite().threads.min(MOST_LANES) {
                self.workers.push(Scratch::new(&self.model, rows)?);
            }
        }
        Ok(())
    }

    fn evaluate(
        &mut self,
        sequences: Sequences,
        count: usize,
        heads: Heads,
        outputs: &mut [f32],
        mut states: &mut [f32],
    ) -> Result<()> {
        let model = &self.model;
        if sequences.starts.len() == count {
            return model.evaluate(&mut self.workers[0], sequences, heads, outputs, states);
        }
        let outputs = outputs.chunks_mut(count * sequences.length * model.network.output_width());
        let mut tasks = Vec::new();
        for (block, outputs) in sequences.chunks(count).zip(outputs) {
            let own = states.len().min(count * model.network.state_width());
            tasks.push((block, outputs, states.split_off_mut(..own).unwrap_or_default(), Ok(())));
        }
        model.kernels.for_each(&mut self.workers, &mut tasks, |scratch, _, (block, outputs, states, result)| {
            *result = model.evaluate(scratch, *block, heads, outputs, states);
        });
        tasks.into_iter().try_for_each(|task| task.3)
    }

    /// Takes lanes of `per_lane` sequences, in blocks of `count`.
    fn differentiate(
        &mut self,
        sequences: Sequences,
        per_lane: usize,
        count: usize,
        loss: Loss,
    ) -> Result<(Tally, f64)> {
        let (model, used) = (&self.model, sequences.starts.len().div_ceil(per_lane));
        while self.lanes.len() < used {
            self.lanes.push(model.kernels.alloc(model.network.len())?);
        }
        let mut tasks: Vec<_> = sequences
            .chunks(per_lane)
            .zip(&mut self.lanes)
            .map(|(lane, gradient)| (lane, gradient, Ok(Tally::default())))
            .collect();
        model.kernels.for_each(&mut self.workers, &mut tasks, |scratch, _, (lane, gradient, result)| {
            model.kernels.zero(gradient);
            *result = lane.chunks(count).try_fold(Tally::default(), |mut tally, block| {
                tally += model.differentiate(scratch, block, loss, gradient)?;
                anyhow::Ok(tally)
            });
        });
        let mut tally = Tally::default();
        for (_, _, result) in tasks {
            tally += result?;
        }
        let (total, others) = self.lanes[..used].split_first_mut().expect("a minibatch has rows");
        model.kernels.add(&others.iter().collect::<Vec<_>>(), total);
        Ok((tally, model.kernels.sum_of_squares(total)?.sqrt()))
    }

    fn on_gpu(&self) -> bool {
        self.model.kernels.appetite().room.is_some()
    }

    fn read(&self, buffer: &Floats<K>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.model.network.len()];
        self.model.kernels.download(buffer, 0, &mut values).map(|()| values)
    }
}

impl<K: Kernels> Backend for Native<K> {
    fn load(&mut self, parameters: &[f32]) -> Result<()> {
        self.model.kernels.upload(parameters, &mut self.model.weights.flat);
        self.pack();
        Ok(())
    }

    fn keeps_rows_apart(&self) -> bool {
        K::KEEPS_ROWS_APART
    }

    fn parameters(&self) -> Result<Vec<f32>> {
        self.read(&self.model.weights.flat)
    }

    fn upload(&mut self, inputs: &Inputs) -> Result<()> {
        let (model, workers) = (&mut self.model, &mut self.workers);
        model.rows = inputs.keep.len();
        model.features.put(&model.kernels, &inputs.features, workers)?;
        model.frames.put(&model.kernels, &inputs.frames, workers)?;
        if model.network.state_width() > 0 {
            model.keep.put(&model.kernels, &inputs.keep, workers)?;
            model.states.put(&model.kernels, &inputs.states, workers)?;
        }
        Ok(())
    }

    fn forward(&mut self, sequences: Sequences, heads: Heads, outputs: &mut [f32], states: &mut [f32]) -> Result<()> {
        let rows = if self.on_gpu() { GPU_BLOCK } else { CPU_BLOCK };
        let wanted = (rows / sequences.length).min(sequences.starts.len());
        self.in_blocks(wanted, sequences.length, |this, count| this.evaluate(sequences, count, heads, outputs, states))
    }

    fn backward(&mut self, sequences: Sequences, loss: Loss) -> Result<(Tally, f64)> {
        let (rows, len, on_gpu) = (sequences.rows(), self.model.network.len(), self.on_gpu());
        let lanes = (rows / LANE_ROWS).max((2 * rows / LANE_ROWS).min(2)).min(LANE_FLOATS / len).clamp(1, MOST_LANES);
        let per_lane = sequences.starts.len().div_ceil(if on_gpu { 1 } else { 1 << lanes.ilog2() });
        let wanted = if on_gpu { per_lane } else { per_lane.min(CPU_BLOCK / sequences.length).max(1) };
        self.in_blocks(wanted, sequences.length, |this, count| {
            let result = this.differentiate(sequences, per_lane, count, loss)?;
            if count < wanted && !std::mem::replace(&mut this.told_of_split, true) {
                say::note(format_args!(
                    "a minibatch of {rows} steps does not fit in the GPU's memory, so it is split in {} and the gradients are summed",
                    wanted.div_ceil(count)
                ));
            }
            Ok(result)
        })
    }

    fn gradient(&self) -> Result<Vec<f32>> {
        self.read(&self.lanes[0])
    }

    fn step(&mut self, step: AdamStep) -> Result<()> {
        self.model.kernels.adam(step, &self.lanes[0], &mut self.moments, &mut self.model.weights.flat);
        self.pack();
        Ok(())
    }

    fn moments(&self) -> Result<[Vec<f32>; 2]> {
        Ok([self.read(&self.moments[0])?, self.read(&self.moments[1])?])
    }

    fn load_moments(&mut self, moments: &[Vec<f32>; 2]) {
        moments.iter().zip(&mut self.moments).for_each(|(from, to)| self.model.kernels.upload(from, to));
    }
}
