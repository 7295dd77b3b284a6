//! One block's forward pass. Its rows are in the order of [`Sequences::list`].

use std::ops::Range;

use anyhow::Result;
use troupe_kernels::{Activation, CellStep, Convolution, Floats, Images, Kernels, Region};

use super::Model;
use super::scratch::{Pair, Scratch};
use crate::{Heads, Layer, Pixels, Recurrence, Sequences};

impl<K: Kernels> Model<K> {
    pub(super) fn evaluate(
        &self,
        scratch: &mut Scratch<K>,
        block: Sequences,
        heads: Heads,
        outputs: &mut [f32],
        states: &mut [f32],
    ) -> Result<()> {
        self.forward(scratch, block, heads)?;
        if block.length == 1 {
            outputs.copy_from_slice(&scratch.outputs);
        } else {
            block.untangle(&scratch.outputs, self.network.output_width(), outputs);
        }
        let last_step = (block.length - 1) * states.len();
        if states.is_empty() { Ok(()) } else { self.kernels.download(&scratch.memory.after, last_step, states) }
    }

    /// Leaves the outputs in `scratch.outputs`.
    pub(super) fn forward(&self, scratch: &mut Scratch<K>, block: Sequences, heads: Heads) -> Result<()> {
        let (kernels, network, rows) = (&self.kernels, &*self.network, block.rows());
        block.list(&mut scratch.listed);
        kernels.upload(&scratch.listed, &mut scratch.device_rows);
        let features = Region::new(self.rows, network.inputs.features);
        let pictures = network.inputs.pictures();
        if !pictures.is_empty() {
            let own = Region::new(rows, pictures.len()).of_mut(&mut scratch.pictures);
            kernels.gather(features.cols(pictures.clone()).of(&self.features.buffer), &scratch.device_rows, own);
        }
        let (joined, mut column) = (self.node(0, rows), 0);
        for tower in 0..network.towers.len() {
            column += self.convolve(scratch, tower, rows, joined.cols(column..joined.cols));
        }
        kernels.gather(
            features.cols(0..pictures.start).of(&self.features.buffer),
            &scratch.device_rows,
            joined.cols(column..joined.cols).of_mut(&mut scratch.nodes[0].values),
        );
        for layer in &network.layers {
            match *layer {
                Layer::Dense(dense) if !dense.serves.overlaps(heads) => {}
                Layer::Dense(dense) => {
                    let (earlier, later) = scratch.nodes.split_at_mut(dense.to);
                    let x = self.node(dense.from, rows).cols(0..dense.layer.inputs).of(&earlier[dense.from].values);
                    let y = self.node(dense.to, rows).cols(dense.column..dense.column + dense.layer.outputs);
                    kernels.affine(dense.layer, &self.weights, x, dense.activation, y.of_mut(&mut later[0].values));
                }
                Layer::Recurrence(core) => self.recur(scratch, core, block),
            }
        }
        scratch.outputs.resize(rows * network.output_width(), 0.0);
        kernels.download(&scratch.nodes[network.nodes.len() - 1].values, 0, &mut scratch.outputs)
    }

    pub(super) fn node(&self, node: usize, rows: usize) -> Region {
        Region::new(rows, self.network.nodes[node].0)
    }

    /// The runs of images that one call of a convolution has room for.
    pub(super) fn runs(room: usize, convolution: Convolution, rows: usize) -> impl Iterator<Item = Range<usize>> {
        let count = room / convolution.spare_floats();
        (0..rows).step_by(count).map(move |first| first..rows.min(first + count))
    }

    /// A run of a convolution's inputs: the last of the maps `below` it, or else the tower's own images.
    pub(super) fn images<'a>(
        &'a self,
        tower: usize,
        below: &'a [Pair<K>],
        (rows, pictures): (&'a K::Buffer<u32>, &'a Floats<K>),
        run: Range<usize>,
    ) -> Images<'a, K> {
        let (image, convolutions) = &self.network.towers[tower];
        match below.last() {
            Some(maps) => Images::Maps(
                Region::new(run.end, convolutions[below.len()].window.image_len()).rows(run).of(&maps.values),
            ),
            None if image.pixels != Pixels::Bytes => {
                let all = self.network.inputs.pictures();
                let own = image.span().start - all.start..image.span().end - all.start;
                Images::Maps(Region::new(run.end, all.len()).rows(run).cols(own).of(pictures))
            }
            None => Images::Frames {
                frames: &self.frames.buffer,
                stride: self.network.inputs.frame_bytes,
                offset: image.offset,
                rows,
                first: run.start,
                scale: image.scale,
            },
        }
    }

    /// Takes one image of each row through its tower to the start of `joined`, and returns the width it fills.
    fn convolve(&self, scratch: &mut Scratch<K>, tower: usize, rows: usize, joined: Region) -> usize {
        let convolutions = &self.network.towers[tower].1;
        for (depth, &convolution) in convolutions.iter().enumerate() {
            let (positions, (below, own)) = (convolution.window.positions(), scratch.maps[tower].split_at_mut(depth));
            for run in Self::runs(scratch.spare_floats, convolution, rows) {
                let y = Region::new(rows * positions, convolution.layer.outputs)
                    .rows(run.start * positions..run.end * positions)
                    .of_mut(&mut own[0].values);
                let images = self.images(tower, below, (&scratch.device_rows, &scratch.pictures), run);
                self.kernels.convolve(convolution, &self.weights, images, &mut scratch.spare, y);
            }
        }
        let (last, width) = (convolutions.len() - 1, convolutions[convolutions.len() - 1].map_len());
        let map = Region::new(rows, width).of(&scratch.maps[tower][last].values);
        self.kernels.copy(map, None, joined.cols(0..width).of_mut(&mut scratch.nodes[0].values));
        width
    }

    fn recur(&self, scratch: &mut Scratch<K>, core: Recurrence, block: Sequences) {
        let (kernels, memory, rows, count) = (&self.kernels, &mut scratch.memory, block.rows(), block.starts.len());
        let (states, gates, keep) =
            (Region::new(rows, self.network.state_width()), self.node(core.from, rows), Region::new(rows, 1));
        let (hidden, at) = (states.cols(0..core.layer.inputs), |step: usize| step * count..(step + 1) * count);
        kernels.gather(
            Region::new(self.rows, 1).of(&self.keep.buffer),
            &scratch.device_rows,
            keep.of_mut(&mut memory.keep),
        );
        kernels.upload(&block.starts.iter().map(|start| start.state).collect::<Vec<_>>(), &mut memory.first_rows);
        let given = Region::new(self.states.len / states.cols, states.cols).of(&self.states.buffer);
        kernels.gather(given, &memory.first_rows, states.rows(at(0)).of_mut(&mut memory.before));
        for step in 0..block.length {
            let (state, gates) = (states.rows(at(step)), gates.rows(at(step)));
            if let Some(last) = step.checked_sub(1).map(at) {
                let kept = keep.rows(last.clone()).of(&memory.keep);
                kernels.copy(states.rows(last).of(&memory.after), Some(kept), state.of_mut(&mut memory.before));
            }
            let x = hidden.rows(at(step)).of(&memory.before);
            kernels.affine(core.layer, &self.weights, x, Activation::Identity, gates.of_mut(&mut memory.from_state));
            let step = CellStep {
                cell: core.cell,
                from_input: gates.of_mut(&mut scratch.nodes[core.from].values),
                from_state: gates.of_mut(&mut memory.from_state),
                state: state.of(&memory.before),
            };
            kernels.cell(step, state.of_mut(&mut memory.after));
        }
        kernels.copy(
            hidden.of(&memory.after),
            None,
            self.node(core.to, rows).of_mut(&mut scratch.nodes[core.to].values),
        );
    }
}
