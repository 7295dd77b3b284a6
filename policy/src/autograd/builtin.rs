//! The built-in network in candle's operations, which share no arithmetic with our kernels.

use candle_core::{Result, Tensor, Var};
use troupe_kernels::{Activation, Affine, Cell, Convolution};

use super::Gathered;
use crate::{Layer, Network, Recurrence};

struct Weights<'a>(&'a Network, &'a [Var]);

impl Weights<'_> {
    fn at(&self, offset: usize) -> &Tensor {
        &self.1[self.0.parameters.partition_point(|parameter| parameter.at.start < offset)]
    }

    fn affine(&self, layer: Affine, x: &Tensor) -> Result<Tensor> {
        let bias = self.at(layer.bias().start);
        if layer.inputs == 0 {
            return bias.broadcast_left(x.dim(0)?);
        }
        x.contiguous()?.matmul(&self.at(layer.offset).t()?)?.broadcast_add(bias)
    }

    fn convolve(&self, Convolution { window, layer }: Convolution, x: &Tensor) -> Result<Tensor> {
        // candle's backward pass goes wrong where the window leaves pixels over.
        let used = |positions: usize| (positions - 1) * window.stride + window.size;
        let x = x.narrow(2, 0, used(window.out_height()))?.narrow(3, 0, used(window.out_width()))?.contiguous()?;
        let filters = self.at(layer.offset).permute((0, 3, 1, 2))?.contiguous()?;
        let bias = self.at(layer.bias().start).reshape((1, (), 1, 1))?;
        x.conv2d(&filters, 0, window.stride, 1, 1)?.broadcast_add(&bias)?.relu()
    }

    /// The state after one step.
    fn cell(&self, core: Recurrence, from_input: &Tensor, state: &Tensor) -> Result<Tensor> {
        let state = state.chunk(core.cell.states(), 1)?;
        let (x, h) =
            (from_input.chunk(core.cell.gates(), 1)?, self.affine(core.layer, &state[0])?.chunk(core.cell.gates(), 1)?);
        let gate = |i: usize| ((&x[i] + &h[i])?.neg()?.exp()? + 1.0)?.recip();
        match core.cell {
            Cell::Lstm => {
                let cell = ((gate(1)? * &state[1])? + (gate(0)? * (&x[2] + &h[2])?.tanh()?)?)?;
                Tensor::cat(&[(gate(3)? * cell.tanh()?)?, cell], 1)
            }
            Cell::Gru => {
                let (candidate, update) = ((&x[2] + (gate(0)? * &h[2])?)?.tanh()?, gate(1)?);
                ((1.0 - &update)? * candidate)? + (update * &state[0])?
            }
        }
    }
}

/// The outputs, and the states after the last step.
pub(super) fn outputs(
    network: &Network,
    variables: &[Var],
    inputs: Gathered,
    length: usize,
) -> Result<(Tensor, Tensor)> {
    let (weights, mut state, mut joined) = (Weights(network, variables), inputs.states, Vec::new());
    for ((_, tower), image) in network.towers.iter().zip(inputs.images) {
        let map = tower.iter().try_fold(image, |x, &convolution| weights.convolve(convolution, &x))?;
        joined.push(map.permute((0, 2, 3, 1))?.flatten_from(1)?);
    }
    joined.extend((network.inputs.dense_features > 0).then_some(inputs.features));
    let (mut nodes, mut heads) = (vec![Tensor::cat(&joined, 1)?], Vec::new());
    for layer in &network.layers {
        match *layer {
            Layer::Dense(dense) => {
                let sum = weights.affine(dense.layer, &nodes[dense.from])?;
                match dense.activation {
                    Activation::Identity if dense.to + 1 == network.nodes.len() => heads.push((dense.column, sum)),
                    Activation::Identity => nodes.push(sum),
                    Activation::Tanh => nodes.push(sum.tanh()?),
                    Activation::Relu => nodes.push(sum.relu()?),
                }
            }
            Layer::Recurrence(core) => {
                let (keep, mut hidden) = (inputs.keep.chunk(length, 0)?, Vec::new());
                for (step, from_input) in nodes[core.from].chunk(length, 0)?.iter().enumerate() {
                    let before = if step == 0 { state } else { state.broadcast_mul(&keep[step - 1])? };
                    state = weights.cell(core, from_input, &before)?;
                    hidden.push(state.narrow(1, 0, core.layer.inputs)?);
                }
                nodes.push(Tensor::cat(&hidden, 0)?);
            }
        }
    }
    heads.sort_by_key(|(column, _)| *column);
    Ok((Tensor::cat(&heads.into_iter().map(|(_, head)| head).collect::<Vec<_>>(), 1)?, state))
}
