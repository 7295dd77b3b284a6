//! A network's layers, and where each lies in the flat parameter vector.
//!
//! Each image goes through its own convolutions. Their results and the features, side by side, or else the result of
//! an encoder, go through the memory if there is one, and then through the policy's and the value's dense layers.

use std::ops::Range;

use anyhow::{Result, ensure};
use troupe_common::actions::ActionLayout;
use troupe_common::config::{self, Memory};
use troupe_common::origin::Rules;
use troupe_common::space::{Leaf, Spaces};
use troupe_common::trajectory::TrajectoryShape;
use troupe_common::{limits, refuse};
use troupe_graph::{Activation, Affine, Cell, Convolution, Recurrence, Window};

use crate::init::{Init, Parameter};
use crate::{Blueprint, Encoder, Encoding, Image, InputLayout, Sizes};

#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub layer: Affine,
    pub activation: Activation,
}

pub(crate) struct Layers {
    pub towers: Vec<Vec<Convolution>>,
    /// The dense layers that give the input's share of each gate, and the cell.
    pub memory: Option<([Dense; 2], Recurrence)>,
    /// Each ends in its head. A shared network has the same hidden layers in both.
    pub policy: Vec<Dense>,
    pub value: Vec<Dense>,
}

pub(crate) enum Body {
    BuiltIn(Layers),
    Custom(Blueprint),
}

pub struct Network {
    pub spaces: Spaces,
    pub settings: config::Network,
    pub inputs: InputLayout,
    pub actions: ActionLayout,
    pub encoder: Option<Encoder>,
    pub(crate) body: Body,
    /// One for each real number of an action.
    pub(crate) log_std: Range<usize>,
    pub(crate) parameters: Vec<Parameter>,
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

/// The flat vector so far.
#[derive(Default)]
struct Layout(Vec<Parameter>);

impl Layout {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |last| last.at.end)
    }

    fn add(&mut self, name: String, shape: Vec<usize>, init: Init) {
        let at = self.len()..self.len().saturating_add(shape.iter().fold(1, |all, &side| side.saturating_mul(all)));
        self.0.push(Parameter { name, shape, at, init });
    }

    fn affine(&mut self, name: &str, shape: Vec<usize>, gain: f32) -> Affine {
        let layer = Affine { offset: self.len(), inputs: shape[1..].iter().product(), outputs: shape[0] };
        self.add(format!("{name}.weight"), shape, Init::Orthogonal(gain));
        self.add(format!("{name}.bias"), vec![layer.outputs], Init::Constant(0.0));
        layer
    }

    fn linear(&mut self, name: &str, inputs: usize, outputs: usize, gain: f32) -> Dense {
        Dense { layer: self.affine(name, vec![outputs, inputs], gain), activation: Activation::Identity }
    }

    fn hidden(&mut self, name: &str, inputs: usize, outputs: usize, settings: &config::Network) -> Dense {
        let activation = match settings.activation {
            config::Activation::Tanh => Activation::Tanh,
            config::Activation::Relu => Activation::Relu,
        };
        Dense { activation, ..self.linear(name, inputs, outputs, 2f32.sqrt()) }
    }

    fn torso(&mut self, name: &str, mut inputs: usize, settings: &config::Network) -> Vec<Dense> {
        let layer = |(depth, &width): (usize, &usize)| {
            self.hidden(&format!("{name}.{depth}"), std::mem::replace(&mut inputs, width), width, settings)
        };
        settings.hidden.iter().enumerate().map(layer).collect()
    }

    fn tower(&mut self, number: usize, image: Image, settings: &config::Network) -> Result<Vec<Convolution>> {
        let [mut height, mut width, mut channels] = [image.height, image.width, image.channels()];
        let plan = settings.convolutions.clone().unwrap_or_else(|| convolutions_for(height.min(width)));
        if plan.is_empty() {
            refuse!(
                "`network.convolutions` is empty\n  fix: to read images as plain numbers, set network.channels to none"
            );
        }
        let mut tower = Vec::new();
        for (depth, [filters, size, stride]) in plan.into_iter().enumerate() {
            if size > height.min(width) {
                refuse!(
                    "convolution {depth} has a {size} × {size} kernel, and its input is {height} × {width}\n  \
                     fix: shrink network.convolutions, or leave it at auto"
                );
            }
            let window = Window { height, width, channels, size, stride };
            let layer =
                self.affine(&format!("image{number}.{depth}"), vec![filters, size, size, channels], 2f32.sqrt());
            [height, width, channels] = [window.out_height(), window.out_width(), filters];
            tower.push(Convolution { window, layer });
        }
        Ok(tower)
    }

    fn layers(
        &mut self,
        inputs: &InputLayout,
        encoder: Option<&Encoder>,
        head_width: usize,
        settings: &config::Network,
    ) -> Result<Layers> {
        for (name, shape) in encoder.iter().flat_map(|encoder| &encoder.tensors) {
            self.add(format!("encoder.{name}"), shape.clone(), Init::Constant(0.0));
        }
        let images = inputs.images().filter(|_| encoder.is_none());
        let towers = images.enumerate().map(|(number, (_, image))| self.tower(number, image, settings));
        let towers = towers.collect::<Result<Vec<_>>>()?;
        let maps: usize = towers.iter().filter_map(|tower| tower.last()).map(|last| last.map_len()).sum();
        let mut width = encoder.map_or(maps + inputs.dense_features, |encoder| encoder.width);
        let cell = match settings.memory {
            Memory::None => None,
            Memory::Lstm => Some(Cell::Lstm),
            Memory::Gru => Some(Cell::Gru),
        };
        let memory = cell.map(|cell| {
            let size = settings.memory_size;
            let embed = self.hidden("memory.embed", std::mem::replace(&mut width, size), size, settings);
            let input = self.linear("memory.input", size, cell.gates() * size, 1.0);
            (
                [embed, input],
                Recurrence { cell, layer: self.linear("memory.state", size, cell.gates() * size, 1.0).layer },
            )
        });
        let mut policy = self.torso(if settings.shared { "shared" } else { "policy" }, width, settings);
        let mut value = if settings.shared { policy.clone() } else { self.torso("value", width, settings) };
        let width = settings.hidden.last().copied().unwrap_or(width);
        policy.push(self.linear("policy.head", width, head_width, 0.01));
        value.push(self.linear("value.head", width, 1, 1.0));
        Ok(Layers { towers, memory, policy, value })
    }
}

impl Network {
    /// `blueprints` are the custom networks that this program has.
    pub fn new(spaces: &Spaces, settings: &config::Network, rules: Rules, blueprints: &[Blueprint]) -> Result<Self> {
        Self::around(None, spaces, settings, rules, blueprints)
    }

    /// As [`Network::new`], for settings that may name an encoder.
    pub fn around(
        encoder: Option<Encoder>,
        spaces: &Spaces,
        settings: &config::Network,
        rules: Rules,
        blueprints: &[Blueprint],
    ) -> Result<Self> {
        spaces.check()?;
        ensure!(
            encoder.is_some() == settings.encoder.is_some(),
            "its settings and its tensors disagree about an encoder"
        );
        let actions = ActionLayout::new(spaces);
        let inputs = InputLayout::new(&spaces.observation, settings, rules);
        let mut layout = Layout::default();
        let body = match &settings.custom {
            None => Body::BuiltIn(layout.layers(&inputs, encoder.as_ref(), actions.head_width(), settings)?),
            Some(_) if settings.memory != Memory::None => {
                refuse!(
                    "a custom network cannot have `network.memory`\n  fix: set it to none, or use the built-in network"
                )
            }
            Some(name) => {
                let blueprint = Blueprint::find(name, blueprints)?;
                for (name, shape, init) in blueprint.parameters(&Sizes::new(&inputs, &actions))? {
                    layout.add(name, shape, init);
                }
                Body::Custom(blueprint)
            }
        };
        let before_log_std = layout.len();
        if actions.reals() > 0 {
            layout.add("log_std".into(), vec![actions.reals()], Init::Constant(settings.log_std_init as f32));
        }
        if layout.len() > limits::PARAMETERS {
            refuse!(
                "the network would have {} parameters, and the limit is {}\n  fix: lower network.hidden, or shrink the observation",
                layout.len(),
                limits::PARAMETERS
            );
        }
        let log_std = before_log_std..layout.len();
        Ok(Self {
            spaces: spaces.clone(),
            settings: settings.clone(),
            inputs,
            actions,
            encoder,
            body,
            log_std,
            parameters: layout.0,
        })
    }

    /// Numbers in the flat vector.
    #[allow(clippy::len_without_is_empty, reason = "a network always has its heads")]
    pub fn len(&self) -> usize {
        self.log_std.end
    }

    /// Numbers in one environment's memory.
    pub fn state_width(&self) -> usize {
        match &self.body {
            Body::BuiltIn(Layers { memory: Some((_, core)), .. }) => core.state_width(),
            _ => 0,
        }
    }

    /// From the run's seed alone.
    pub fn initial_parameters(&self, seed: u64) -> Vec<f32> {
        let mut values = crate::init::values(&self.parameters, seed);
        values.iter_mut().zip(self.encoder.iter().flat_map(|own| &own.initial)).for_each(|(value, own)| *value = *own);
        values
    }

    pub fn trajectory_shape(&self, length: usize) -> TrajectoryShape {
        TrajectoryShape::new(&self.spaces, self.inputs.stacks(), length, self.state_width())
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
            (self.encoder.is_none() && (leaf.shape.len() > 2 || image.height.min(image.width) >= 8)).then(|| {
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
