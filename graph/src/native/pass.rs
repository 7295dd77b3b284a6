//! Cutting a pass's rows into lanes and blocks.
//!
//! Rows are cut into lanes by their number alone. Each lane sums its blocks in order, and the lanes are then summed
//! in order. So the threads decide the speed and never the result.

use anyhow::Result;
use smallvec::SmallVec;
use troupe_kernels::{Buffer, Capacity, Kernels, Words};

use super::block::{Lane, Shared, padded};
use super::schedule::Schedule;
use super::{MOST_LANES, Memory};
use crate::node::Op;
use crate::plan::Pass;

/// Rows that go through a whole network together on a CPU, and stay in its caches.
const CPU_BLOCK: usize = 128;
/// The same, for a pass with no weights. So few are not worth waking a thread for.
const LIGHT_BLOCK: usize = 4096;
/// With fewer rows than this, a lane would spend much of its time on its own copy of the gradient.
const LANE_ROWS: usize = 64;
/// Words in all the lanes' gradients.
const LANE_WORDS: usize = 1 << 26;
/// Words in a GPU's block, with a gradient and without. A kernel counts its threads in 31 bits.
const GPU_BLOCK_WORDS: [usize; 2] = [(1 << 31) - (1 << 24), 1 << 28];

/// How one run of a pass is cut up.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub rows: usize,
    pub length: usize,
    pub lanes: usize,
    pub lane_rows: usize,
    pub block_rows: usize,
    pub patch_words: usize,
}

pub(super) struct Compiled<K: Kernels> {
    pub pass: Pass,
    pub schedule: Schedule,
    programs: Vec<K::Program>,
    has_weights: bool,
    /// The spare words for one image, and for a recurrence.
    image_words: usize,
    recurrence_words: usize,
    /// Each lane's totals. The first is empty but while the pass runs, when it has the totals' column.
    totals: Vec<K::Buffer>,
    /// The same, for the columns that it writes.
    written: Vec<K::Buffer>,
}

impl<K: Kernels> Compiled<K> {
    pub fn new(kernels: &K, pass: Pass, schedule: Schedule, programs: Vec<K::Program>) -> Result<Self> {
        let recurrence_words = schedule.layers().map(|var| match var.op() {
            Op::Recurrence { core, .. } => core.layer.weight().len(),
            _ => 0,
        });
        let recurrence_words = recurrence_words.max().unwrap_or(0);
        let has_weights = schedule.affines().next().is_some();
        Ok(Self {
            has_weights,
            image_words: schedule.convolutions().map(|(convolution, _)| convolution.spare_words()).max().unwrap_or(0),
            recurrence_words,
            totals: vec![kernels.alloc(0)?],
            written: schedule.written.iter().map(|_| kernels.alloc(0)).collect::<Result<_>>()?,
            pass,
            schedule,
            programs,
        })
    }

    /// A GPU's bits depend on the size of its blocks, so this must not depend on what is free or in use.
    pub fn cut(&self, capacity: Capacity, memory: &Memory<K>, sequences: usize, length: usize) -> Cut {
        let (sequences, length) = if self.pass.is_scalar { (1, 1) } else { (sequences, length) };
        let rows = sequences * length;
        let patch_words =
            |rows: usize| capacity.spare_words.clamp(self.image_words, self.image_words.saturating_mul(rows));
        let (lanes, block_rows) = match capacity.memory {
            Some(bytes) => {
                // Half of what the parameters and the optimiser leave. The other half is for the columns.
                let room = ((bytes / 4).saturating_sub(memory.parameter_words()) / 2).saturating_sub(patch_words(rows));
                let room = room.min(GPU_BLOCK_WORDS[usize::from(self.pass.loss.is_none())]);
                let spare = self.programs.iter().map(|program| K::spare_words(program, 1)).max().unwrap_or(0);
                (1, (room / (self.schedule.columns + spare).max(1)).min(memory.most_rows))
            }
            None if !self.has_weights => ((rows / LIGHT_BLOCK).clamp(1, MOST_LANES), LIGHT_BLOCK),
            None => {
                let most = match self.pass.loss {
                    Some(loss) => LANE_WORDS / memory.weights[loss.parameters.0].flat.words().len(),
                    None if self.pass.summaries.is_empty() && capacity.threads == 1 => 1,
                    None => MOST_LANES,
                };
                ((rows / LANE_ROWS).max((2 * rows / LANE_ROWS).min(2)).min(most).clamp(1, MOST_LANES), CPU_BLOCK)
            }
        };
        let per_lane = sequences.div_ceil(1 << lanes.ilog2());
        let block_rows = (block_rows / length).clamp(1, per_lane) * length;
        let lanes = sequences.div_ceil(per_lane);
        Cut { rows, length, lanes, lane_rows: per_lane * length, block_rows, patch_words: patch_words(block_rows) }
    }

    /// The words that a thread needs for matrices, and to spare.
    pub fn scratch_words(&self, cut: Cut) -> [usize; 2] {
        let programs = self.programs.iter().map(|program| K::spare_words(program, cut.block_rows));
        let spare = programs.fold(cut.patch_words.max(self.recurrence_words), usize::max);
        [self.schedule.columns * padded(cut.block_rows), spare]
    }

    pub fn add_lanes(&mut self, kernels: &K, memory: &mut Memory<K>, lanes: usize) -> Result<()> {
        while self.totals.len() < lanes {
            self.totals.push(kernels.alloc(self.pass.totals.width)?);
        }
        while let Some(loss) = self.pass.loss.filter(|loss| memory.gradients[loss.parameters.0].len() < lanes) {
            let gradient = kernels.alloc(memory.weights[loss.parameters.0].flat.words().len())?;
            memory.gradients[loss.parameters.0].push(gradient);
        }
        Ok(())
    }

    fn swap_outputs(&mut self, columns: &mut [K::Buffer]) {
        std::mem::swap(&mut self.totals[0], &mut columns[self.pass.totals.id]);
        for (held, &(column, _)) in self.written.iter_mut().zip(&self.schedule.written) {
            std::mem::swap(held, &mut columns[column]);
        }
    }

    /// `first_row` is where its writes start.
    pub fn run(&mut self, kernels: &K, memory: &mut Memory<K>, cut: Cut, first_row: usize) {
        self.swap_outputs(&mut memory.columns);
        let Memory { columns, weights, layouts, gradients, scratch, listed, .. } = memory;
        let shared = Shared {
            kernels,
            columns,
            weights,
            layouts,
            trained: self.pass.loss.map(|loss| loss.parameters),
            schedule: &self.schedule,
            programs: &self.programs,
            length: cut.length,
            share: (cut.rows as f32).recip(),
            patch_words: cut.patch_words,
        };
        let first_row = if self.pass.is_scalar { 0 } else { first_row };
        let widths = || self.schedule.written.iter().map(|(_, width)| *width);
        let mut unwritten: SmallVec<[_; 4]> = self
            .written
            .iter_mut()
            .zip(widths())
            .map(|(column, width)| column.words_mut().skip(first_row * width))
            .collect();
        let gradients = self.pass.loss.map_or(&mut [][..], |loss| &mut gradients[loss.parameters.0][..cut.lanes]);
        let mut each_gradient = gradients.iter_mut();
        let mut lanes: SmallVec<[Lane<K>; 2]> = SmallVec::with_capacity(cut.lanes);
        for (first, totals) in (0..cut.rows).step_by(cut.lane_rows).zip(&mut self.totals) {
            let listed: Words<K> = listed.words().part(first..cut.rows.min(first + cut.lane_rows));
            let written = unwritten.iter_mut().zip(widths()).map(|(column, width)| column.take(listed.len() * width));
            let mut totals = totals.words_mut();
            let gradient = each_gradient.next().map_or_else(|| totals.take(0), K::Buffer::words_mut);
            lanes.push(Lane { listed, written: written.collect(), totals, gradient });
        }
        kernels.for_each(scratch, &mut lanes, |scratch, lane| shared.run(scratch, lane, cut.block_rows));
        drop((lanes, unwritten));

        let (total, others) = self.totals[..cut.lanes].split_first_mut().expect("a pass has rows");
        kernels.add_totals(others, total.words_mut());
        if let (Some(loss), Some((total, others))) = (self.pass.loss, gradients.split_first_mut()) {
            kernels.add(others, total.words_mut());
            kernels.sum_squares(total.words(), columns[loss.totals.id].words_mut());
        }
        self.swap_outputs(columns);
    }
}
