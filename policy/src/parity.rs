//! Holding one backend to another on made-up inputs. A GPU passes this before it is trusted with a run.

use std::sync::Arc;

use anyhow::{Result, ensure};
use troupe_common::config::{Activation, Config, Memory};
use troupe_common::origin::Rules;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::space::{Dtype, Space, Spaces};

use crate::{Adam, Backend, Block, Heads, Inputs, MakeBackend, Network, Sequence, Sequences, Tally, Use};

/// Parameters and a minibatch for one network.
pub struct Trial {
    parameters: Vec<f32>,
    inputs: Inputs,
    starts: Vec<Sequence>,
    length: usize,
    widths: (usize, usize),
}

/// Outputs, last states, the gradient, and the outputs after a step against it.
#[derive(PartialEq)]
pub struct Findings([Vec<f32>; 4]);

impl Trial {
    pub fn new(network: &Network, count: usize, length: usize, seed: u64) -> Self {
        let (mut rng, mut inputs) = (Rng::at(seed, Purpose::Check, &[]), Inputs::default());
        let parameters = network.initial_parameters(seed).iter().map(|x| x + 0.05 * rng.normal()).collect();
        inputs.resize(network, count * length);
        inputs.features.fill_with(|| rng.normal());
        inputs.frames.fill_with(|| rng.next_u64() as u8);
        inputs.keep.fill_with(|| f32::from(rng.unit() < 0.8));
        inputs.states = (0..count * network.state_width()).map(|_| rng.unit() - 0.5).collect();
        let mut starts: Vec<_> = (0..count as u32).map(|i| Sequence { row: i * length as u32, state: i }).collect();
        rng.shuffle(&mut starts);
        Self { parameters, inputs, starts, length, widths: (network.output_width(), network.state_width()) }
    }

    pub fn run(&self, backend: &mut dyn Backend) -> Result<Findings> {
        let (sequences, (width, state_width)) = (Sequences { starts: &self.starts, length: self.length }, self.widths);
        let (mut outputs, mut states) =
            (vec![0.0; sequences.rows() * width], vec![0.0; self.starts.len() * state_width]);
        backend.load(&self.parameters)?;
        backend.upload(&self.inputs)?;
        backend.forward(sequences, Heads::Both, &mut outputs, &mut states)?;
        let (_, norm) = backend.backward(sequences, &|block: Block| {
            for (i, (gradient, output)) in block.gradients.iter_mut().zip(block.outputs).enumerate() {
                *gradient =
                    output - Rng::at(0, Purpose::Check, &[block.rows[i / width].into(), (i % width) as u64]).normal();
            }
            Tally::default()
        })?;
        let (gradient, mut after) = (backend.gradient()?, outputs.clone());
        backend.step(Adam::default().next(1e-3, norm, 0.01))?;
        backend.forward(sequences, Heads::Both, &mut after, &mut [])?;
        Ok(Findings([outputs, states, gradient, after]))
    }
}

impl Findings {
    /// An error unless each number is within `tolerance` of its twin, as a share of the largest of its kind.
    pub fn agree_with(&self, reference: &Self, tolerance: f32) -> Result<()> {
        for ((what, ours), theirs) in
            ["output", "memory state", "gradient", "output after a step"].iter().zip(&self.0).zip(&reference.0)
        {
            let largest = theirs.iter().fold(1e-3f32, |largest, x| largest.max(x.abs()));
            for (i, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
                ensure!((ours - theirs).abs() <= tolerance * largest, "{what} {i} is {ours} where {theirs} is right");
            }
        }
        Ok(())
    }
}

/// Runs small networks with every kind of layer on both backends.
pub fn self_check(tested: MakeBackend, reference: MakeBackend) -> Result<()> {
    let image =
        Space::Box { dtype: Dtype::Uint8, shape: vec![12, 13, 2], low: vec![Some(0.0)], high: vec![Some(255.0)] };
    let vector = Space::vector(&[-1.0; 3], &[1.0; 3]);
    let spaces = Spaces::new(Space::Tuple { items: vec![image, vector.clone()] }, vector);
    for (memory, activation) in [(Memory::Lstm, Activation::Tanh), (Memory::Gru, Activation::Relu)] {
        let settings = troupe_common::config::Network {
            memory,
            activation,
            memory_size: 9,
            hidden: vec![17],
            ..Config::default().network
        };
        let network = Arc::new(Network::new(&spaces, &settings, Rules::NEWEST, &[])?);
        let trial = Trial::new(&network, 3, 4, 0);
        let expected = trial.run(&mut *reference(&network, Use::Learning)?)?;
        trial.run(&mut *tested(&network, Use::Learning)?)?.agree_with(&expected, 1e-3)?;
    }
    Ok(())
}
