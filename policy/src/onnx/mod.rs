//! A policy as an ONNX model, from raw observations to the greedy action that `env.step` takes.

mod graph;

use std::ops::Range;

use anyhow::Result;
use troupe_common::actions::Component;
use troupe_common::refuse;
use troupe_common::space::{Dtype, Leaf, Space};
use troupe_kernels::{Activation, Affine, Cell, Convolution};

use self::graph::{Graph, int, ints};
use crate::{Encoding, Heads, Image, Layer, Pixels, Policy, Recurrence, Scaling};

struct Export<'a> {
    policy: &'a Policy,
    graph: Graph,
    state_out: Option<String>,
    /// Whether every `Discrete` and `MultiDiscrete` is an int64, whatever its space says.
    as_int64: bool,
}

impl Policy {
    pub fn to_onnx(&self, as_int64: bool) -> Result<Vec<u8>> {
        if let Some(name) = &self.network.settings.custom {
            refuse!(
                "the network `{name}` is a program's own, and only built-in networks can be exported\n  fix: load its weights from the policy file"
            );
        }
        let mut export = Export { policy: self, graph: Graph::default(), state_out: None, as_int64 };
        let inputs = export.inputs();
        let head = export.layers(inputs);
        export.actions(&head);
        Ok(export.graph.into_model())
    }
}

impl Export<'_> {
    fn dtype(&self, leaf: &Leaf, root: &str) -> Dtype {
        let own = self.policy.origin.details.dtypes.get(&leaf.name(root));
        own.filter(|_| !self.as_int64 && !leaf.choices().1.is_empty()).copied().unwrap_or(leaf.dtype)
    }

    /// A leaf is named by its path, unless another input or an output has that name.
    fn input(&mut self, leaf: &Leaf) -> String {
        let network = &self.policy.network;
        let is_taken = leaf.path == "action_mask" && network.actions.mask_width > 0
            || matches!(leaf.path.as_str(), "state_in" | "state_out") && network.state_width() > 0
            || network.spaces.action.leaves().iter().any(|action| action.name("action") == leaf.path);
        let name = if leaf.path.is_empty() || is_taken { leaf.name("observation") } else { leaf.path.clone() };
        let raw = self.graph.input(&name, self.dtype(leaf, "observation"), &leaf.shape);
        if self.dtype(leaf, "observation") == leaf.dtype { raw } else { self.graph.cast(&raw, leaf.dtype) }
    }

    /// Node 0: each image's last map, and then the features.
    fn inputs(&mut self) -> String {
        let (network, mut joined, mut features) = (&self.policy.network, Vec::new(), Vec::new());
        for (leaf, encoding) in &network.inputs.parts {
            let raw = self.input(leaf);
            match encoding {
                _ if leaf.elements() == 0 => {}
                Encoding::Image(image) => joined.push(self.tower(&raw, *image, &network.towers[joined.len()].1)),
                Encoding::OneHot(_) => {
                    let (starts, counts) = leaf.choices();
                    let each = starts.iter().zip(counts).zip(0..).flat_map(|((&start, &n), element)| {
                        (start..start + n as i64).map(move |value| (element, value))
                    });
                    let (elements, values): (Vec<i64>, Vec<i64>) = each.unzip();
                    let (flat, elements, values) = (
                        self.graph.reshape(&raw, &[leaf.elements()]),
                        self.graph.integers(&elements),
                        self.graph.integers(&values),
                    );
                    let spread = self.graph.with("Gather", &[&flat, &elements], [int("axis", 1)]);
                    let hot = self.graph.apply("Equal", &[&spread, &values]);
                    features.push(self.graph.cast(&hot, Dtype::Float32));
                }
                Encoding::Numbers(_) | Encoding::Bits(_) => {
                    let numbers = self.graph.cast(&raw, Dtype::Float32);
                    features.push(self.graph.reshape(&numbers, &[leaf.elements()]));
                }
            }
        }
        if !features.is_empty() {
            let all = self.graph.join(&features);
            joined.push(self.normalise(all, 0..network.inputs.dense_features));
        }
        self.graph.join(&joined)
    }

    fn normalise(&mut self, values: String, features: Range<usize>) -> String {
        let Scaling { mean, scale } = self.policy.scaling();
        let Some((mean, scale)) = mean.get(features.clone()).zip(scale.get(features)) else { return values };
        self.graph.chain(values, [("Sub", mean), ("Mul", scale), ("Max", &[-Scaling::CLIP]), ("Min", &[Scaling::CLIP])])
    }

    fn tower(&mut self, raw: &str, image: Image, tower: &[Convolution]) -> String {
        let numbers = self.graph.cast(raw, Dtype::Float32);
        let mut numbers = self.graph.chain(numbers, [("Mul", &[image.scale])]);
        if image.pixels != Pixels::Bytes {
            // All its pixels are normalised alike.
            numbers = self.normalise(numbers, image.offset..image.offset + 1);
        }
        let (graph, parameters) = (&mut self.graph, &self.policy.parameters);
        let planes = graph.reshape(&numbers, &[image.planes, image.height, image.width, image.depth]);
        let planes = graph.with("Transpose", &[&planes], [ints("perm", &[0, 1, 4, 2, 3])]);
        let mut map = graph.reshape(&planes, &[image.channels(), image.height, image.width]);
        for Convolution { window, layer } in tower {
            let filters =
                graph.floats(&[layer.outputs, window.size, window.size, window.channels], &parameters[layer.weight()]);
            let filters = graph.with("Transpose", &[&filters], [ints("perm", &[0, 3, 1, 2])]);
            let bias = graph.floats(&[layer.outputs], &parameters[layer.bias()]);
            map = graph.with(
                "Conv",
                &[&map, &filters, &bias],
                [ints("strides", &[window.stride; 2]), ints("kernel_shape", &[window.size; 2])],
            );
            map = graph.apply("Relu", &[&map]);
        }
        let map = graph.with("Transpose", &[&map], [ints("perm", &[0, 2, 3, 1])]);
        graph.reshape(&map, &[tower[tower.len() - 1].map_len()])
    }

    fn affine(&mut self, layer: Affine, x: &str) -> String {
        let weight = self.graph.floats(&[layer.outputs, layer.inputs], &self.policy.parameters[layer.weight()]);
        let bias = self.graph.floats(&[layer.outputs], &self.policy.parameters[layer.bias()]);
        self.graph.with("Gemm", &[x, &weight, &bias], [int("transB", 1)])
    }

    /// Returns the policy's head. The value and the standard deviations are left out.
    fn layers(&mut self, inputs: String) -> String {
        let mut nodes = vec![inputs; self.policy.network.nodes.len()];
        for layer in &self.policy.network.layers {
            match *layer {
                Layer::Dense(dense) if dense.serves == Heads::Value || dense.column > 0 => {}
                Layer::Dense(dense) => {
                    let sum = self.affine(dense.layer, &nodes[dense.from]);
                    nodes[dense.to] = match dense.activation {
                        Activation::Identity => sum,
                        Activation::Tanh => self.graph.apply("Tanh", &[&sum]),
                        Activation::Relu => self.graph.apply("Relu", &[&sum]),
                    };
                }
                Layer::Recurrence(core) => nodes[core.to] = self.cell(core, &nodes[core.from]),
            }
        }
        nodes.pop().expect("a network has its heads")
    }

    fn cell(&mut self, core: Recurrence, from_input: &str) -> String {
        let (size, width) = (core.layer.inputs, self.policy.network.state_width());
        let state = self.graph.input("state_in", Dtype::Float32, &[width]);
        let hidden = self.graph.columns(&state, 0, size);
        let (from_state, graph) = (self.affine(core.layer, &hidden), &mut self.graph);
        let sums = graph.apply("Add", &[from_input, &from_state]);
        let mut gate = |operator: &str, position: usize| {
            let sum = graph.columns(&sums, position * size, size);
            graph.apply(operator, &[&sum])
        };
        let next = match core.cell {
            Cell::Lstm => {
                let [input, forget, candidate, output] = [("Sigmoid", 0), ("Sigmoid", 1), ("Tanh", 2), ("Sigmoid", 3)]
                    .map(|(operator, position)| gate(operator, position));
                let cell = graph.columns(&state, size, size);
                let (kept, added) = (graph.apply("Mul", &[&forget, &cell]), graph.apply("Mul", &[&input, &candidate]));
                let cell = graph.apply("Add", &[&kept, &added]);
                let squashed = graph.apply("Tanh", &[&cell]);
                vec![graph.apply("Mul", &[&output, &squashed]), cell]
            }
            Cell::Gru => {
                let (reset, update) = (gate("Sigmoid", 0), gate("Sigmoid", 1));
                let (fresh, recalled) =
                    (graph.columns(from_input, 2 * size, size), graph.columns(&from_state, 2 * size, size));
                let recalled = graph.apply("Mul", &[&reset, &recalled]);
                let candidate = graph.apply("Add", &[&fresh, &recalled]);
                let candidate = graph.apply("Tanh", &[&candidate]);
                let gap = graph.apply("Sub", &[&hidden, &candidate]);
                let kept = graph.apply("Mul", &[&update, &gap]);
                vec![graph.apply("Add", &[&candidate, &kept])]
            }
        };
        let state = graph.join(&next);
        self.state_out = Some(state);
        next[0].clone()
    }

    fn actions(&mut self, head: &str) {
        let (network, leaves) = (&self.policy.network, self.policy.network.spaces.action.leaves());
        let dtypes: Vec<Dtype> = leaves.iter().map(|leaf| self.dtype(leaf, "action")).collect();
        let graph = &mut self.graph;
        let mask = (network.actions.mask_width > 0)
            .then(|| graph.input("action_mask", Dtype::Bool, &[network.actions.mask_width]));
        let (mut components, mut column, mut mask_column) = (network.actions.components.iter(), 0, 0);
        for (leaf, dtype) in leaves.iter().zip(dtypes).filter(|(leaf, _)| leaf.elements() > 0) {
            let (mut chosen, mut reals) = (Vec::new(), [const { Vec::new() }; 4]);
            for component in components.by_ref().take(leaf.elements()) {
                match *component {
                    Component::Real { centre, scale, low, high } => {
                        reals.iter_mut().zip([scale, centre, low, high]).for_each(|(all, own)| all.push(own))
                    }
                    Component::Choice { n, start } => {
                        let mut logits = graph.columns(head, column, n);
                        if let Some(mask) = &mask {
                            let (legal, never) =
                                (graph.columns(mask, mask_column, n), graph.floats(&[], &[f32::NEG_INFINITY]));
                            logits = graph.apply("Where", &[&legal, &logits, &never]);
                        }
                        let (index, start) =
                            (graph.with("ArgMax", &[&logits], [int("axis", 1)]), graph.integers(&[start]));
                        chosen.push(graph.apply("Add", &[&index, &start]));
                        (column, mask_column) = (column + n, mask_column + n);
                    }
                }
            }
            let action = if let Space::Box { low, high, .. } = &leaf.space {
                let means = graph.columns(head, column, leaf.elements());
                column += leaf.elements();
                let fitted = graph
                    .chain(means, [("Mul", &reals[0]), ("Add", &reals[1]), ("Max", &reals[2]), ("Min", &reals[3])]);
                let rounded = if dtype.is_float() { fitted } else { graph.apply("Round", &[&fitted]) };
                // The nearest float32 to a bound may lie outside it.
                if dtype == Dtype::Float32 { rounded } else { graph.clip_exactly(&rounded, low, high) }
            } else {
                graph.join(&chosen)
            };
            graph.output(&leaf.name("action"), &action, dtype, &leaf.shape);
        }
        self.state_out
            .iter()
            .for_each(|state| graph.output("state_out", state, Dtype::Float32, &[network.state_width()]));
    }
}
