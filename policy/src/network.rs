//! A network's layers, and where each lies in the flat parameter vector.
//!
//! Each image goes through its own convolutions. Their results and the features, side by side, are
//! node 0. Every later layer reads one node and writes another, and the heads write the last.

use std::ops::Range;

use anyhow::Result;
use troupe_common::actions::ActionLayout;
use troupe_common::config::{self, Memory};
use troupe_common::origin::Rules;
use troupe_common::space::{Leaf, Spaces};
use troupe_common::{limits, refuse};
use troupe_kernels::{Activation, Affine, Cell, Convolution, Window};

use crate::autograd::Blueprint;
use crate::init::Init;
use crate::{Distribution, Encoding, Heads, Image, InputLayout};

#[derive(Clone, Copy, Debug)]
pub struct Dense {
    pub layer: Affine,
    pub activation: Activation,
    pub from: usize,
    pub to: usize,
    /// Where its outputs start in node `to`.
    pub column: usize,
    /// The outputs that need it.
    pub serves: Heads,
}

/// A cell that runs through time. Node `from` has the input's share of each gate, and `layer` gives the state's.
#[derive(Clone, Copy, Debug)]
pub struct Recurrence {
    pub cell: Cell,
    pub layer: Affine,
    pub from: usize,
    pub to: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Layer {
    Dense(Dense),
    Recurrence(Recurrence),
}

/// A named part of the flat vector.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub at: Range<usize>,
    pub init: Init,
}

pub struct Network {
    pub spaces: Spaces,
    pub settings: config::Network,
    pub inputs: InputLayout,
    pub actions: ActionLayout,
    pub distribution: Distribution,
    pub towers: Vec<(Image, Vec<Convolution>)>,
    pub layers: Vec<Layer>,
    /// Each node's width, and the activation that made it.
    pub nodes: Vec<(usize, Activation)>,
    pub(crate) parameters: Vec<Parameter>,
    /// A user's own network, in place of `towers` and `layers`.
    pub(crate) custom: Option<Blueprint>,
}

/// Filters, size and stride. From 60 pixels up this is the Nature CNN (Mnih et al., 2015).
fn convolutions_for(side: usize) -> Vec<[usize; 3]> {
    let mut all = match side {
        60.. => vec![[32, 8, 4], [64, 4, 2], [64, 3, 1]],
        24.. => vec![[16, 4, 2], [32, 4, 2], [32, 3, 1]],
        12.. => vec![[16, 4, 2], [32, 3, 1]],
        _ => vec![[16, 3, 1]],
    };
    // Halve a large image further, or the first dense layer would dwarf all the rest.
    let mut left = side / 8;
    while left > 20 {
        all.push([64, 4, 2]);
        left /= 2;
    }
    all
}

impl Network {
    /// `blueprints` are the custom networks that this program has.
    pub fn new(spaces: &Spaces, settings: &config::Network, rules: Rules, blueprints: &[Blueprint]) -> Result<Self> {
        spaces.check()?;
        let actions = ActionLayout::new(spaces);
        let mut network = Self {
            spaces: spaces.clone(),
            settings: settings.clone(),
            inputs: InputLayout::new(&spaces.observation, settings, rules),
            distribution: Distribution::new(&actions),
            actions,
            towers: Vec::new(),
            layers: Vec::new(),
            nodes: Vec::new(),
            parameters: Vec::new(),
            custom: None,
        };
        match &settings.custom {
            Some(name) => network.add_custom(Blueprint::find(name, blueprints)?)?,
            None => {
                network.add_towers()?;
                network.add_layers();
            }
        }
        if network.len() > limits::PARAMETERS {
            refuse!(
                "the network would have {} parameters, and the limit is {}\n  fix: lower network.hidden, or shrink the observation",
                network.len(),
                limits::PARAMETERS
            );
        }
        Ok(network)
    }

    /// Numbers in the flat vector.
    #[allow(clippy::len_without_is_empty, reason = "a network always has its heads")]
    pub fn len(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.at.end)
    }

    /// Numbers in a row of outputs. The value is the last.
    pub fn output_width(&self) -> usize {
        self.distribution.width + 1
    }

    pub fn recurrence(&self) -> Option<Recurrence> {
        self.layers.iter().find_map(|layer| if let Layer::Recurrence(found) = layer { Some(*found) } else { None })
    }

    /// Numbers in one environment's memory.
    pub fn state_width(&self) -> usize {
        self.recurrence().map_or(0, |core| core.cell.states() * core.layer.inputs)
    }

    /// The columns of node 0 that come from images.
    pub(crate) fn image_width(&self) -> usize {
        self.towers.iter().filter_map(|(_, tower)| tower.last()).map(|last| last.map_len()).sum()
    }

    fn add_parameter(&mut self, name: String, shape: Vec<usize>, init: Init) {
        let at = self.len()..self.len().saturating_add(shape.iter().product());
        self.parameters.push(Parameter { name, shape, at, init });
    }

    fn add_affine(&mut self, name: &str, shape: Vec<usize>, gain: f32) -> Affine {
        let layer = Affine { offset: self.len(), inputs: shape[1..].iter().product(), outputs: shape[0] };
        self.add_parameter(format!("{name}.weight"), shape, Init::Orthogonal(gain));
        self.add_parameter(format!("{name}.bias"), vec![layer.outputs], Init::Constant(0.0));
        layer
    }

    /// The log standard deviations, as a layer with no inputs.
    fn add_log_std(&mut self) -> Option<Affine> {
        let layer = Affine { offset: self.len(), inputs: 0, outputs: self.actions.reals() };
        let init = Init::Constant(self.settings.log_std_init as f32);
        (layer.outputs > 0).then(|| self.add_parameter("log_std".into(), vec![layer.outputs], init)).map(|()| layer)
    }

    fn add_custom(&mut self, blueprint: Blueprint) -> Result<()> {
        if self.settings.memory != Memory::None {
            refuse!(
                "a custom network cannot have `network.memory`\n  fix: set it to none, or use the built-in network"
            );
        }
        for (name, shape, init) in blueprint.parameters(self)? {
            self.add_parameter(name, shape, init);
        }
        self.add_log_std();
        self.custom = Some(blueprint);
        Ok(())
    }

    fn add_towers(&mut self) -> Result<()> {
        let images: Vec<Image> = self.inputs.images().map(|(_, image)| image).collect();
        for (number, image) in images.into_iter().enumerate() {
            let (mut height, mut width, mut channels, mut tower) =
                (image.height, image.width, image.channels(), Vec::new());
            let plan = self.settings.convolutions.clone().unwrap_or_else(|| convolutions_for(height.min(width)));
            if plan.is_empty() {
                refuse!(
                    "`network.convolutions` is empty\n  fix: to read images as plain numbers, set network.channels to none"
                );
            }
            for (depth, [filters, size, stride]) in plan.into_iter().enumerate() {
                if size > height.min(width) {
                    refuse!(
                        "convolution {depth} has a {size} × {size} kernel, and its input is {height} × {width}\n  \
                         fix: shrink network.convolutions, or leave it at auto"
                    );
                }
                let window = Window { height, width, channels, size, stride };
                let layer = self.add_affine(
                    &format!("image{number}.{depth}"),
                    vec![filters, size, size, channels],
                    2f32.sqrt(),
                );
                (height, width, channels) = (window.out_height(), window.out_width(), filters);
                tower.push(Convolution { window, layer });
            }
            self.towers.push((image, tower));
        }
        Ok(())
    }

    /// Adds a dense layer on node `from`, and returns its own node.
    fn add_dense(&mut self, name: &str, from: usize, (width, activation): (usize, Activation), serves: Heads) -> usize {
        let gain = if activation == Activation::Identity { 1.0 } else { 2f32.sqrt() };
        let (layer, to) = (self.add_affine(name, vec![width, self.nodes[from].0], gain), self.nodes.len());
        self.nodes.push((width, activation));
        self.layers.push(Layer::Dense(Dense { layer, activation, from, to, column: 0, serves }));
        to
    }

    fn add_layers(&mut self) {
        let settings = self.settings.clone();
        let activation =
            if settings.activation == config::Activation::Tanh { Activation::Tanh } else { Activation::Relu };
        self.nodes.push((self.image_width() + self.inputs.dense_features, Activation::Relu));
        let mut trunk = 0;
        if settings.memory != Memory::None {
            let (cell, size) =
                (if settings.memory == Memory::Lstm { Cell::Lstm } else { Cell::Gru }, settings.memory_size);
            let embedded = self.add_dense("memory.embed", 0, (size, activation), Heads::Both);
            let from =
                self.add_dense("memory.input", embedded, (cell.gates() * size, Activation::Identity), Heads::Both);
            let layer = self.add_affine("memory.state", vec![cell.gates() * size, size], 1.0);
            trunk = self.nodes.len();
            self.nodes.push((size, Activation::Identity));
            self.layers.push(Layer::Recurrence(Recurrence { cell, layer, from, to: trunk }));
        }
        let mut torso = |name: &str, serves| {
            settings.hidden.iter().enumerate().fold(trunk, |from, (depth, &width)| {
                self.add_dense(&format!("{name}.{depth}"), from, (width, activation), serves)
            })
        };
        let policy = if settings.shared { torso("shared", Heads::Both) } else { torso("policy", Heads::Policy) };
        let value = if settings.shared { policy } else { torso("value", Heads::Value) };
        let (to, &Distribution { head_width, width, .. }) = (self.nodes.len(), &self.distribution);
        self.nodes.push((self.output_width(), Activation::Identity));
        let heads = [
            Some((self.add_affine("policy.head", vec![head_width, self.nodes[policy].0], 0.01), policy, 0)),
            Some((self.add_affine("value.head", vec![1, self.nodes[value].0], 1.0), value, width)),
            self.add_log_std().map(|layer| (layer, 0, head_width)),
        ];
        for (layer, from, column) in heads.into_iter().flatten() {
            let (activation, serves) =
                (Activation::Identity, if column == width { Heads::Value } else { Heads::Policy });
            self.layers.push(Layer::Dense(Dense { layer, activation, from, to, column, serves }));
        }
    }

    /// What was assumed of images and bounds, for the user to check.
    pub fn notes(&self) -> Vec<String> {
        let note = |(leaf, image): (&Leaf, Image)| {
            let order = if image.depth == 1 && image.planes > 1 { "first" } else { "last" };
            format!(
                "{} {:?} is read as a {} × {} image with {}, channels {order} (network.channels changes that)",
                leaf.name("observation"),
                leaf.shape,
                image.height,
                image.width,
                troupe_common::say::count(image.channels(), "channel"),
            )
        };
        let flattened = |(leaf, encoding): &(Leaf, Encoding)| {
            let image = Image::of(leaf, self.settings.channels).filter(|_| !matches!(encoding, Encoding::Image(_)))?;
            let how = if self.inputs.rules == Rules::FIRST { "in a new run, " } else { "" };
            (leaf.shape.len() > 2 || image.height.min(image.width) >= 8).then(|| {
                format!(
                    "{} is {}, and is flattened because it is not uint8. If it is an image, {how}set network.channels to first or last",
                    leaf.name("observation"),
                    leaf.space
                )
            })
        };
        let wide = "an action has a bound beyond ±1e8, which is treated as unbounded: the policy explores it in steps of about 1";
        let notes = self.inputs.images().map(note).chain(self.inputs.parts.iter().filter_map(flattened));
        notes.chain(self.actions.has_placeholders().then(|| wide.into())).collect()
    }
}
