//! The candle backend: any network by automatic differentiation. It trains users' own networks, and
//! tests hold the hand-written passes to it.

mod builtin;
mod custom;

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use troupe_kernels::AdamStep;

pub use self::custom::{Blueprint, CustomNetwork, Sizes};
use crate::{Backend, Block, Heads, Inputs, Loss, Network, Pixels, Sequences, Tally};

/// Rows in one graph, which holds every intermediate result.
const BLOCK: usize = 1024;

/// A block's inputs, in the order of [`Sequences::list`].
struct Gathered {
    features: Tensor,
    /// `[row][channel][height][width]`, from 0 to 1.
    images: Vec<Tensor>,
    keep: Tensor,
    states: Tensor,
}

/// Adam runs on the host, because candle's keeps its state private.
pub struct Autograd {
    network: Arc<Network>,
    device: Device,
    /// One for each of the network's named parameters.
    variables: Vec<Var>,
    custom: Option<Box<dyn CustomNetwork>>,
    inputs: Inputs,
    flat: Vec<f32>,
    gradient: Vec<f32>,
    moments: [Vec<f32>; 2],
}

impl Autograd {
    pub fn new(network: Arc<Network>, device: Device) -> Result<Self> {
        let zeros = |parameter: &crate::network::Parameter| Var::zeros(parameter.shape.as_slice(), DType::F32, &device);
        let variables = network.parameters.iter().map(zeros).collect::<Result<Vec<_>, _>>()?;
        let custom =
            network.custom.as_ref().map(|blueprint| blueprint.build(&network, &variables, &device)).transpose()?;
        let (flat, inputs) = (vec![0.0; network.len()], Inputs::default());
        Ok(Self {
            gradient: flat.clone(),
            moments: [flat.clone(), flat.clone()],
            network,
            device,
            variables,
            custom,
            inputs,
            flat,
        })
    }

    fn refresh(&self) -> Result<()> {
        for (parameter, variable) in self.network.parameters.iter().zip(&self.variables) {
            variable.set(&Tensor::from_slice(
                &self.flat[parameter.at.clone()],
                parameter.shape.as_slice(),
                &self.device,
            )?)?;
        }
        Ok(())
    }

    fn gather(&self, block: Sequences, rows: &[u32]) -> Result<Gathered> {
        let pick = |all: &[f32], width: usize, rows: &[u32]| {
            let picked = rows.iter().flat_map(|&row| &all[row as usize * width..][..width]).copied().collect();
            Tensor::from_vec(picked, (rows.len(), width), &self.device)
        };
        let (layout, firsts) = (&self.network.inputs, block.starts.iter().map(|start| start.state).collect::<Vec<_>>());
        let mut images = Vec::new();
        for (_, image) in layout.images() {
            let frame = |&row: &u32| &self.inputs.frames[row as usize * layout.frame_bytes..][image.span()];
            let picture = |&row: &u32| &self.inputs.features[row as usize * layout.features..][image.span()];
            let pixels = match image.pixels {
                Pixels::Bytes => rows.iter().flat_map(frame).map(|&pixel| f32::from(pixel) * image.scale).collect(),
                _ => rows.iter().flat_map(picture).copied().collect(),
            };
            let shape = (rows.len(), image.height, image.width, image.channels());
            images.push(Tensor::from_vec(pixels, shape, &self.device)?.permute((0, 3, 1, 2))?.contiguous()?);
        }
        Ok(Gathered {
            features: pick(&self.inputs.features, layout.features, rows)?
                .narrow(1, 0, layout.dense_features)?
                .contiguous()?,
            images,
            keep: pick(&self.inputs.keep, 1, rows)?,
            states: pick(&self.inputs.states, self.network.state_width(), &firsts)?,
        })
    }

    /// The block's outputs and last states. `rows` gets their order.
    fn run(&self, block: Sequences, rows: &mut Vec<u32>) -> Result<(Tensor, Tensor)> {
        block.list(rows);
        let inputs = self.gather(block, rows)?;
        match &self.custom {
            Some(custom) => Ok((custom::outputs(&**custom, &self.network, &self.variables, &inputs)?, inputs.states)),
            None => Ok(builtin::outputs(&self.network, &self.variables, inputs, block.length)?),
        }
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

impl Backend for Autograd {
    fn load(&mut self, parameters: &[f32]) -> Result<()> {
        self.flat.copy_from_slice(parameters);
        self.refresh()
    }

    fn parameters(&self) -> Result<Vec<f32>> {
        Ok(self.flat.clone())
    }

    fn upload(&mut self, inputs: &Inputs) -> Result<()> {
        self.inputs.clone_from(inputs);
        Ok(())
    }

    fn forward(&mut self, sequences: Sequences, _: Heads, outputs: &mut [f32], states: &mut [f32]) -> Result<()> {
        let (count, width) = (BLOCK.div_ceil(sequences.length), self.network.output_width());
        let mut states = states.chunks_mut(count * self.network.state_width().max(1));
        for (block, outputs) in sequences.chunks(count).zip(outputs.chunks_mut(count * sequences.length * width)) {
            let (listed, last) = self.run(block, &mut Vec::new())?;
            block.untangle(&values(&listed)?, width, outputs);
            if let Some(states) = states.next() {
                states.copy_from_slice(&values(&last)?);
            }
        }
        Ok(())
    }

    fn backward(&mut self, sequences: Sequences, loss: Loss) -> Result<(Tally, f64)> {
        let (mut tally, mut rows) = (Tally::default(), Vec::new());
        self.gradient.fill(0.0);
        for block in sequences.chunks(BLOCK.div_ceil(sequences.length)) {
            let (outputs, _) = self.run(block, &mut rows)?;
            let mut gradients = vec![0.0; outputs.elem_count()];
            tally += loss(Block { rows: &rows, outputs: &values(&outputs)?, gradients: &mut gradients });
            let found =
                (Tensor::from_vec(gradients, outputs.shape(), &self.device)? * outputs)?.sum_all()?.backward()?;
            for (parameter, variable) in self.network.parameters.iter().zip(&self.variables) {
                if let Some(part) = found.get(variable) {
                    self.gradient[parameter.at.clone()]
                        .iter_mut()
                        .zip(values(part)?)
                        .for_each(|(sum, part)| *sum += part);
                }
            }
        }
        Ok((tally, self.gradient.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt()))
    }

    fn gradient(&self) -> Result<Vec<f32>> {
        Ok(self.gradient.clone())
    }

    fn step(&mut self, step: AdamStep) -> Result<()> {
        let [first, second] = &mut self.moments;
        step.apply(&self.gradient, first, second, &mut self.flat);
        self.refresh()
    }

    fn moments(&self) -> Result<[Vec<f32>; 2]> {
        Ok(self.moments.clone())
    }

    fn load_moments(&mut self, moments: &[Vec<f32>; 2]) {
        self.moments.clone_from(moments);
    }
}
