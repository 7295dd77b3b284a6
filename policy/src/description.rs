//! A policy as JSON, for the Python package to play in its own process.

use serde_json::{Value, json};
use troupe_common::actions::Component;
use troupe_graph::{Listing, Plan, Rows};

use crate::inputs::WHOLE_UNIT;
use crate::{Decisions, Encoding, InputLayout, Memory, ObservationColumns, Pixels, Policy, Scaling};

impl InputLayout {
    /// What becomes of each leaf of an observation.
    pub fn describe(&self, is_normalised: bool) -> Value {
        let part = |(_, encoding): &(_, Encoding)| match encoding {
            Encoding::Numbers(at) | Encoding::Bits(at) => {
                json!({ "kind": "numbers", "start": at.start, "end": at.end })
            }
            Encoding::Shifted(at, offsets) => {
                json!({ "kind": "numbers", "start": at.start, "end": at.end, "offsets": offsets })
            }
            Encoding::Whole(at) => {
                let unit = if is_normalised { WHOLE_UNIT } else { 1.0 };
                json!({ "kind": "numbers", "start": at.start, "end": at.end, "unit": unit })
            }
            Encoding::OneHot(at) => json!({ "kind": "one_hot", "start": at.start, "end": at.end }),
            Encoding::Image(image) => json!({
                "kind": if image.pixels == Pixels::Bytes { "bytes" } else { "image" },
                "height": image.height,
                "width": image.width,
                "planes": image.planes,
                "depth": image.depth,
                "scale": image.scale,
            }),
        };
        self.parts.iter().map(part).collect()
    }
}

impl Policy {
    /// All but its parameters. `reward_scale` is what training multiplied rewards by.
    pub fn describe(&self, reward_scale: f32) -> Value {
        let network = &self.network;
        let mut plan = Plan::default();
        let columns = ObservationColumns::new(&mut plan, network);
        let states = plan.column(network.state_width());
        let noise = plan.column(network.head.noise_width());
        let rows = Rows::listed();
        let memory = Memory { first: rows.get(states), keep: 1.0.into() };
        let outputs = network.forward(network.add_parameters(&mut plan), &columns, rows, memory);

        let named = [(columns.features, "features"), (columns.masks, "masks"), (states, "state"), (noise, "noise")];
        let images =
            columns.images.iter().enumerate().map(|(position, image)| (image.frames, format!("image{position}")));
        let mut listing = Listing::naming(named.map(|(column, name)| (column, name.into())).into_iter().chain(images));
        let Decisions { greedy, sampled, value, probabilities, .. } = network.head.decisions;
        let decide = |formula| outputs.decide(formula, Some(rows.get(noise)), None);
        let outputs = json!({
            "greedy": listing.add(decide(greedy)),
            "sampled": listing.add(decide(sampled)),
            "value": value.filter(|_| network.spaces.state.is_none()).map(|value| listing.add(decide(value) / reward_scale)),
            "probabilities": probabilities.map(|all| listing.add(decide(all))),
            "state": outputs.state.map(|state| listing.add(state)),
        });
        let component = |component: &Component| match *component {
            Component::Choice { n, start } => json!({ "n": n, "start": start }),
            Component::Real { centre, scale, low, high } => {
                json!({ "centre": centre, "scale": scale, "low": low, "high": high })
            }
        };
        let Scaling { mean, scale } = self.scaling().first(network.inputs.own_features);
        json!({
            "spaces": network.spaces,
            "dtypes": self.origin.details.dtypes,
            "masks": self.origin.details.masks,
            "wrappers": self.wrappers(),
            "inputs": network.inputs.describe(self.observations.is_some()),
            "normaliser": (!mean.is_empty()).then(|| json!({ "mean": mean, "scale": scale, "clip": Scaling::CLIP })),
            "components": network.actions.components.iter().map(component).collect::<Value>(),
            "noise": network.head.noise,
            "state_width": network.state_width(),
            "tensors": network.parameters.iter().map(|own| json!([own.name, own.shape])).collect::<Value>(),
            "nodes": listing.nodes,
            "outputs": outputs,
        })
    }
}
