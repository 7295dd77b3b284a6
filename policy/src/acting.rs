//! From raw observations to the policy's outputs, as actors and evaluation need them.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::{Backend, Heads, Inputs, MakeBackend, Network, Scaling, Sequence, Sequences, Use};

pub struct Acting {
    pub network: Arc<Network>,
    backend: Box<dyn Backend>,
    scaling: Scaling,
    inputs: Inputs,
    starts: Vec<Sequence>,
    outputs: Vec<f32>,
}

impl Acting {
    pub fn new(network: Arc<Network>, make: MakeBackend) -> Result<Self> {
        let backend = make(&network, Use::Acting)?;
        Ok(Self {
            network,
            backend,
            scaling: Scaling::default(),
            inputs: Inputs::default(),
            starts: Vec::new(),
            outputs: Vec::new(),
        })
    }

    pub fn load(&mut self, parameters: &[f32], scaling: Scaling) -> Result<()> {
        let (wanted, features) = (self.network.len(), self.network.inputs.features);
        ensure!(parameters.len() == wanted, "{} parameters came for a network of {wanted}", parameters.len());
        let fits = scaling.mean.len() == scaling.scale.len() && [0, features].contains(&scaling.mean.len());
        ensure!(fits, "the normaliser does not fit {features} features");
        self.scaling = scaling;
        self.backend.load(parameters)
    }

    /// Whether observations may share a call with no effect on each other's outputs.
    pub fn keeps_rows_apart(&self) -> bool {
        self.backend.keeps_rows_apart()
    }

    /// A row of outputs for each observation in each of `parts`. `states` moves on by one step.
    pub fn outputs(&mut self, parts: &[&[u8]], states: &mut [f32]) -> Result<std::slice::ChunksExact<'_, f32>> {
        let (network, row_bytes) = (&*self.network, self.network.inputs.row_bytes);
        let rows = parts.iter().map(|part| part.len()).sum::<usize>() / row_bytes;
        self.inputs.resize(network, rows);
        for (row, observation) in parts.iter().flat_map(|part| part.chunks_exact(row_bytes)).enumerate() {
            self.inputs.set(network, row, observation);
        }
        self.scaling.apply(&mut self.inputs.features);
        self.inputs.states.clear();
        self.inputs.states.extend_from_slice(states);
        self.starts.extend((self.starts.len() as u32..rows as u32).map(|row| Sequence { row, state: row }));
        self.outputs.resize(rows * network.output_width(), 0.0);
        self.backend.upload(&self.inputs)?;
        self.backend.forward(
            Sequences { starts: &self.starts[..rows], length: 1 },
            Heads::Policy,
            &mut self.outputs,
            states,
        )?;
        Ok(self.outputs.chunks_exact(network.output_width()))
    }
}
