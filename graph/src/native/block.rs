//! Taking one block of rows through a pass's stages.

use std::ops::Range;

use smallvec::SmallVec;
use troupe_kernels::rows::RowCall;
use troupe_kernels::{
    Activation, Buffer, Convolution, Images, Kernels, Normaliser, Recurrence, Unrolled, UnrolledGradients, View,
    Weights, Words, WordsMut,
};

use super::layout::Layout;
use super::schedule::{Binding, Home, Schedule, Work};
use crate::node::Op;
use crate::{Parameters, Var};

/// One thread's room for a block's matrices, and for what single operations need.
pub(super) struct Scratch<K: Kernels> {
    pub matrices: K::Buffer,
    pub spare: K::Buffer,
}

/// Rows for which each matrix has room, so that all start on a cache line.
#[inline]
pub(super) fn padded(rows: usize) -> usize {
    rows.next_multiple_of(16)
}

/// All that a pass reads and none of its blocks changes.
pub(super) struct Shared<'a, K: Kernels> {
    pub kernels: &'a K,
    pub columns: &'a [K::Buffer],
    pub weights: &'a [Weights<K>],
    pub layouts: &'a [Layout],
    /// Those whose gradient it takes.
    pub trained: Option<Parameters>,
    pub schedule: &'a Schedule,
    pub programs: &'a [K::Program],
    pub length: usize,
    pub share: f32,
    /// The most spare words for one call of a convolution.
    pub patch_words: usize,
}

/// Rows whose results are summed in order, and all that they write.
pub(super) struct Lane<'a, K> {
    pub listed: Words<'a, K>,
    pub written: SmallVec<[WordsMut<'a, K>; 4]>,
    pub totals: WordsMut<'a, K>,
    pub gradient: WordsMut<'a, K>,
}

/// What one stage may read.
struct Inputs<'a, K: Kernels> {
    shared: &'a Shared<'a, K>,
    listed: Words<'a, K>,
    earlier: Words<'a, K>,
    /// Whether it adds to the gradient.
    accumulate: bool,
}

impl<K: Kernels> Shared<'_, K> {
    /// All but the parts that the first block will replace.
    fn clear(&self, mut gradient: WordsMut<K>) {
        let mut from = 0;
        for part in self.schedule.started.iter().filter(|_| K::REPLACES_GRADIENTS) {
            self.kernels.zero(gradient.reborrow().part(from..part.start));
            from = part.end;
        }
        self.kernels.zero(gradient.skip(from));
    }

    pub fn run(&self, scratch: &mut Scratch<K>, lane: &mut Lane<K>, block_rows: usize) {
        self.clear(lane.gradient.reborrow());
        for first in (0..lane.listed.len()).step_by(block_rows) {
            let listed = lane.listed.part(first..lane.listed.len().min(first + block_rows));
            for stage in &self.schedule.stages {
                let (earlier, own) = scratch.matrices.words_mut().split_at(stage.first_column * padded(listed.len()));
                let accumulate = !(K::REPLACES_GRADIENTS && stage.starts_gradient && first == 0);
                let inputs = Inputs { shared: self, listed, earlier: earlier.shared(), accumulate };
                let spare = scratch.spare.words_mut();
                match &stage.work {
                    Work::Layer(var, homes) => inputs.layer(*var, homes, own, spare, lane.gradient.reborrow()),
                    Work::Rows(program, bindings) => {
                        let written = lane.written.iter_mut().zip(&self.schedule.written);
                        let written = written.map(|(column, (_, width))| column.reborrow().skip(first * width));
                        let mut writes: SmallVec<[_; 8]> = [own].into_iter().chain(written).collect();
                        let reads: SmallVec<[_; 24]> =
                            bindings[writes.len()..].iter().map(|&to| inputs.bound(to)).collect();
                        let call = RowCall {
                            rows: listed.len(),
                            share: self.share,
                            writes: &mut writes,
                            reads: &reads,
                            totals: lane.totals.reborrow(),
                            accumulate: first > 0,
                            spare,
                        };
                        self.kernels.run(&self.programs[*program], call);
                    }
                }
            }
            self.kernels.end_block();
        }
    }
}

/// The parts of a recurrence's matrix.
fn unrolled<K, Access>(core: Recurrence, rows: usize, words: Words<K, Access>) -> Unrolled<View<K, Access>> {
    let (states, gates) = words.split_at(2 * core.state_width() * padded(rows));
    let (after, before) = states.split_at(core.state_width() * padded(rows));
    let (gates, from_state) = gates.split_at(core.gate_width() * padded(rows));
    let [after, before] = [after, before].map(|words| words.matrix(rows, core.state_width()));
    let [gates, from_state] = [gates, from_state].map(|words| words.matrix(rows, core.gate_width()));
    Unrolled { after, before, gates, from_state }
}

impl<'a, K: Kernels> Inputs<'a, K> {
    #[inline(always)]
    fn bound(&self, binding: Binding) -> Words<'a, K> {
        match binding {
            Binding::Listed => self.listed,
            Binding::Scratch(column) => self.earlier.skip(column * padded(self.listed.len())),
            Binding::Column(column) => self.shared.columns[column].words(),
            Binding::Weights(Parameters(number), offset) => {
                self.shared.weights[number].flat.words().skip(self.shared.layouts[number].place(offset))
            }
        }
    }

    #[inline(always)]
    fn view(&self, home: Home) -> View<'a, K> {
        self.bound(home.binding).skip(home.start).strided(self.listed.len(), home.width, home.stride)
    }

    /// The runs of images that one call of a convolution has room for.
    fn runs(&self, convolution: Convolution) -> impl Iterator<Item = Range<usize>> + use<K> {
        let (rows, count) = (self.listed.len(), self.shared.patch_words / convolution.spare_words());
        // A filter's gradient in bf16 takes images two at a time.
        let count = if convolution.layer.rounds { (count & !1).max(1) } else { count };
        (0..rows).step_by(count).map(move |first| first..rows.min(first + count))
    }

    fn images(&self, source: Var, home: Home, run: Range<usize>) -> Images<'a, K> {
        let view = self.view(home).rows(run);
        let Op::Frames { picture, frames, stacks } = *source.op() else { return Images::Maps(view) };
        let [frames, stacks] = [frames, stacks].map(|column| self.shared.columns[column.id].words());
        Images::Frames { picture, frames, stacks, rows: view }
    }

    fn layer(&self, var: Var, homes: &[Home], mut own: WordsMut<K>, mut spare: WordsMut<K>, mut gradient: WordsMut<K>) {
        let Shared { kernels, columns, weights, layouts, trained, length, .. } = *self.shared;
        let placed = |parameters: Parameters, layer| layouts[parameters.0].layer(layer);
        let in_gradient = |layer| placed(trained.expect("only a pass with a loss has gradients"), layer);
        let rows = self.listed.len();
        let input = |position: usize| self.view(homes[position]);
        let mut result = own.reborrow().matrix(rows, var.width());
        match *var.op() {
            Op::Gather { column, start, normaliser } => {
                let range = start..start + var.width();
                let normaliser = normaliser.map(|own| {
                    let table = columns[own.statistics.id].words().table(2 * column.width);
                    Normaliser {
                        means: table.cols(range.clone()),
                        scales: table.cols(column.width..2 * column.width).cols(range.clone()),
                        choice: own.choice.map(|choice| columns[choice.id].words()),
                        clip: own.clip.into(),
                    }
                });
                kernels.gather(
                    columns[column.id].words().table(column.width).cols(range),
                    input(0),
                    normaliser,
                    result,
                );
            }
            Op::SideBySide => {
                let mut start = 0;
                for &home in homes {
                    kernels.copy(self.view(home), result.reborrow().cols(start..start + home.width));
                    start += home.width;
                }
            }
            Op::Scan => kernels.scan(length, input(0), input(1), result),
            Op::Dense { parameters, layer, activation } => {
                kernels.affine(placed(parameters, layer), &weights[parameters.0], input(0), activation, result);
            }
            Op::Derive(activation) => kernels.derive(activation, input(0), input(1), result),
            Op::InputGradient { ref layers, through } => {
                for (position, &(parameters, layer)) in layers.iter().enumerate() {
                    let is_last = position + 1 == layers.len() && through != Activation::Identity;
                    let through = is_last.then(|| (through, input(layers.len())));
                    let (layer, weights) = (placed(parameters, layer), &weights[parameters.0]);
                    kernels.input_gradient(layer, weights, input(position), position > 0, through, result.reborrow());
                }
            }
            Op::WeightGradient(layer) => {
                let x = if layer.inputs > 0 { input(1) } else { input(0).cols(0..0) };
                kernels.weight_gradient(in_gradient(layer), x, input(0), self.accumulate, gradient);
            }
            Op::Convolution { parameters, mut convolution } => {
                convolution.layer = placed(parameters, convolution.layer);
                for run in self.runs(convolution) {
                    let images = self.images(var.inputs()[0], homes[0], run.clone());
                    let y = result.reborrow().rows(run).reshaped(convolution.layer.outputs);
                    kernels.convolve(convolution, &weights[parameters.0], images, spare.reborrow(), y);
                }
            }
            Op::FilterGradient(mut convolution) => {
                convolution.layer = in_gradient(convolution.layer);
                for run in self.runs(convolution) {
                    let images = self.images(var.inputs()[1], homes[1], run.clone());
                    let dy = input(0).rows(run).reshaped(convolution.layer.outputs);
                    kernels.convolution_weight_gradient(convolution, images, spare.reborrow(), dy, gradient.reborrow());
                }
            }
            Op::MapGradient { parameters, mut convolution } => {
                convolution.layer = placed(parameters, convolution.layer);
                for run in self.runs(convolution) {
                    let dy = input(0).rows(run.clone()).reshaped(convolution.layer.outputs);
                    let (maps, dx) = (input(1).rows(run.clone()), result.reborrow().rows(run));
                    kernels.convolution_input_gradient(
                        convolution,
                        &weights[parameters.0],
                        dy,
                        spare.reborrow(),
                        maps,
                        dx,
                    );
                }
            }
            Op::Recurrence { parameters, mut core } => {
                core.layer = placed(parameters, core.layer);
                kernels.recur(
                    core,
                    &weights[parameters.0],
                    length,
                    [0, 1, 2].map(input),
                    spare,
                    unrolled(core, rows, own),
                );
            }
            Op::RecurrenceGradient { parameters, mut core, is_trained } => {
                core.layer = placed(parameters, core.layer);
                let kept = unrolled(core, rows, self.bound(homes[2].binding));
                let [from_input, mut from_state] =
                    [(); 2].map(|()| own.take(core.gate_width() * padded(rows)).matrix(rows, core.gate_width()));
                let carried = own.matrix(rows / length, core.state_width());
                let gradients = UnrolledGradients { from_input, from_state: from_state.reborrow(), carried };
                kernels.recur_back(core, &weights[parameters.0], length, [0, 1].map(input), &kept, gradients);
                if is_trained {
                    kernels.weight_gradient(
                        core.layer,
                        kept.before.cols(0..core.size()),
                        from_state.shared(),
                        true,
                        gradient,
                    );
                }
            }
            ref op => unreachable!("{op:?} has no stage of its own"),
        }
    }
}
