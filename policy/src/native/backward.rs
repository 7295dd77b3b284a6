//! One block's backward pass. A node's gradient is that of its values before their activation.

use anyhow::Result;
use troupe_kernels::{CellStep, Floats, Kernels, Region};

use super::Model;
use super::scratch::{Pair, Scratch};
use crate::{Block, Dense, Heads, Layer, Loss, Recurrence, Sequences, Tally};

impl<K: Kernels> Model<K> {
    /// Adds the gradient of the block's loss to `gradient`.
    pub(super) fn differentiate(
        &self,
        scratch: &mut Scratch<K>,
        block: Sequences,
        loss: Loss,
        gradient: &mut Floats<K>,
    ) -> Result<Tally> {
        let (network, rows) = (&*self.network, block.rows());
        self.forward(scratch, block, Heads::Both)?;
        scratch.gradients.resize(scratch.outputs.len(), 0.0);
        let tally = loss(Block { rows: &scratch.listed, outputs: &scratch.outputs, gradients: &mut scratch.gradients });
        self.kernels.upload(&scratch.gradients, &mut scratch.nodes[network.nodes.len() - 1].gradients);
        for (position, layer) in network.layers.iter().enumerate().rev() {
            match *layer {
                Layer::Dense(dense) => self.dense_back(scratch, dense, position, rows, gradient),
                Layer::Recurrence(core) => self.recur_back(scratch, core, block, gradient),
            }
        }
        let mut column = 0;
        for (tower, (_, convolutions)) in network.towers.iter().enumerate() {
            let (last, width) = (convolutions.len() - 1, convolutions[convolutions.len() - 1].map_len());
            let own = self.node(0, rows).cols(column..column + width).of(&scratch.nodes[0].gradients);
            self.kernels.copy(own, None, Region::new(rows, width).of_mut(&mut scratch.maps[tower][last].gradients));
            (0..=last).rev().for_each(|depth| self.convolve_back(scratch, (tower, depth), rows, gradient));
            column += width;
        }
        Ok(tally)
    }

    fn dense_back(
        &self,
        scratch: &mut Scratch<K>,
        dense: Dense,
        position: usize,
        rows: usize,
        gradient: &mut Floats<K>,
    ) {
        let (earlier, later) = scratch.nodes.split_at_mut(dense.to);
        let (from, input) = (&mut earlier[dense.from], self.node(dense.from, rows));
        let dy =
            self.node(dense.to, rows).cols(dense.column..dense.column + dense.layer.outputs).of(&later[0].gradients);
        self.kernels.weight_gradient(dense.layer, input.cols(0..dense.layer.inputs).of(&from.values), dy, gradient);
        // Features need no gradient.
        let input = input
            .cols(0..dense.layer.inputs.min(if dense.from == 0 { self.network.image_width() } else { usize::MAX }));
        if input.cols > 0 {
            let shares_input = |other: &Layer| matches!(other, Layer::Dense(other) if other.from == dense.from && other.layer.inputs > 0);
            let accumulate = self.network.layers[position + 1..].iter().any(shares_input);
            let is_last = !self.network.layers[..position].iter().any(shares_input);
            let through = is_last.then(|| (self.network.nodes[dense.from].1, input.of(&from.values)));
            self.kernels.input_gradient(
                dense.layer,
                &self.weights,
                dy,
                accumulate,
                through,
                input.of_mut(&mut from.gradients),
            );
        }
    }

    fn recur_back(&self, scratch: &mut Scratch<K>, core: Recurrence, block: Sequences, gradient: &mut Floats<K>) {
        let (kernels, memory, rows, count) = (&self.kernels, &mut scratch.memory, block.rows(), block.starts.len());
        let (states, gates) = (Region::new(rows, self.network.state_width()), self.node(core.from, rows));
        let (hidden, (earlier, later)) = (states.cols(0..core.layer.inputs), scratch.nodes.split_at_mut(core.to));
        let from = &mut earlier[core.from];
        kernels.zero(&mut memory.carried);
        for at in (0..block.length).rev().map(|step| step * count..(step + 1) * count) {
            let gates = gates.rows(at.clone());
            let step = CellStep {
                cell: core.cell,
                from_input: gates.of_mut(&mut from.values),
                from_state: gates.of_mut(&mut memory.from_state),
                state: states.rows(at.clone()).of(&memory.before),
            };
            let (output, keep) = (self.node(core.to, rows).rows(at.clone()), Region::new(rows, 1).rows(at));
            kernels.cell_gradient(
                step,
                output.of(&later[0].gradients),
                keep.of(&memory.keep),
                states.rows(0..count).of_mut(&mut memory.carried),
            );
            let carried = hidden.rows(0..count).of_mut(&mut memory.carried);
            kernels.input_gradient(core.layer, &self.weights, gates.of(&memory.from_state), true, None, carried);
        }
        kernels.weight_gradient(core.layer, hidden.of(&memory.before), gates.of(&memory.from_state), gradient);
        // The cell left its input's gradient where the gates were.
        std::mem::swap(&mut from.values, &mut from.gradients);
    }

    fn convolve_back(
        &self,
        scratch: &mut Scratch<K>,
        (tower, depth): (usize, usize),
        rows: usize,
        gradient: &mut Floats<K>,
    ) {
        let (convolution, spare) = (self.network.towers[tower].1[depth], &mut scratch.spare);
        let (positions, (below, own)) = (convolution.window.positions(), scratch.maps[tower].split_at_mut(depth));
        for run in Self::runs(scratch.spare_floats, convolution, rows) {
            let dy = Region::new(rows * positions, convolution.layer.outputs)
                .rows(run.start * positions..run.end * positions)
                .of(&own[0].gradients);
            let images = self.images(tower, below, (&scratch.device_rows, &scratch.pictures), run.clone());
            self.kernels.convolution_weight_gradient(convolution, images, spare, dy, gradient);
            if let Some(Pair { values, gradients }) = below.last_mut() {
                let maps = Region::new(rows, convolution.window.image_len()).rows(run);
                let (maps, dx) = (maps.of(values), maps.of_mut(gradients));
                self.kernels.convolution_input_gradient(convolution, &self.weights, dy, spare, maps, dx);
            }
        }
    }
}
