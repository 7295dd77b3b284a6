//! Twin estimates of an action's value, which only the learner has.

use anyhow::Result;
use troupe_common::seed::{Purpose, Rng};
use troupe_graph::{Convolution, Parameters, Plan, Rows, Var};

use crate::init::Parameter;
use crate::layout::{Dense, Layout, through};
use crate::{Network, ObservationColumns};

/// They share their own convolutions or encoder. Each then has its dense layers, which also read the action.
pub struct Critics<'a> {
    network: &'a Network,
    towers: Vec<Vec<Convolution>>,
    twins: [Vec<Dense>; 2],
    parameters: Vec<Parameter>,
}

impl<'a> Critics<'a> {
    pub fn new(network: &'a Network) -> Result<Self> {
        let mut layout = Layout::new(&network.settings, network.head);
        let (towers, width) = layout.reader(&network.inputs, network.encoder.as_ref())?;
        let twins = ["first", "second"].map(|name| {
            let (mut layers, width) = layout.torso(name, width + network.actions.width());
            layers.push(layout.linear(&format!("{name}.head"), width, 1, 1.0));
            layers
        });
        Ok(Self { network, towers, twins, parameters: layout.parameters })
    }

    pub fn add_parameters(&self, plan: &mut Plan) -> Parameters {
        plan.parameters(self.parameters.iter().map(|parameter| parameter.shape.clone()).collect())
    }

    pub fn initial_parameters(&self, seed: u64) -> Vec<f32> {
        let seed = Rng::at(seed, Purpose::Critics, &[]).next_u64();
        crate::init::values(&self.parameters, self.network.encoder.as_ref(), seed)
    }

    pub fn values(&self, parameters: Parameters, columns: &ObservationColumns, action: Var) -> [Var; 2] {
        let seen = self.network.read(parameters, &self.towers, columns, Rows::listed());
        self.twins.each_ref().map(|layers| through(parameters, layers, Var::side_by_side(&[seen, action])))
    }
}
