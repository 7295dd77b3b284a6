//! A policy's network.
//!
//! Each image goes through its own convolutions. Their results and the features, side by side, or else the result of
//! an encoder, go through the memory if there is one, and then through the policy's and the value's dense layers.

use std::ops::Range;

use anyhow::{Result, ensure};
use troupe_common::actions::ActionLayout;
use troupe_common::config::{self, Config, Memory};
use troupe_common::origin::Rules;
use troupe_common::space::{Leaf, Spaces};
use troupe_common::trajectory::TrajectoryShape;
use troupe_common::{limits, refuse};

use crate::init::{Init, Parameter};
use crate::layout::{Layers, Layout};
use crate::{Blueprint, Encoder, Encoding, Head, Image, InputLayout, Sizes};

pub(crate) enum Body {
    BuiltIn(Box<Layers>),
    Custom(Blueprint),
}

pub struct Network {
    pub spaces: Spaces,
    pub settings: config::Network,
    pub inputs: InputLayout,
    pub actions: ActionLayout,
    pub encoder: Option<Encoder>,
    pub head: Head,
    pub(crate) body: Body,
    /// With a stochastic head, one for each real number of an action.
    pub(crate) log_std: Range<usize>,
    pub(crate) parameters: Vec<Parameter>,
}

impl Network {
    /// With a stochastic head and no encoder. `blueprints` are the custom networks that this program has.
    pub fn new(spaces: &Spaces, settings: &config::Network, rules: Rules, blueprints: &[Blueprint]) -> Result<Self> {
        Self::around(Head::Stochastic, None, spaces, settings, rules, blueprints)
    }

    /// The one that a run with this config trains.
    pub fn of(
        config: &Config,
        encoder: Option<Encoder>,
        spaces: &Spaces,
        rules: Rules,
        blueprints: &[Blueprint],
    ) -> Result<Self> {
        Self::around(Head::of(config), encoder, spaces, &config.network, rules, blueprints)
    }

    pub(crate) fn around(
        head: Head,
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
        let inputs = InputLayout::new(&spaces.observation, settings, rules).with_state(spaces);
        let mut layout = Layout::new(settings, head);
        let body = match &settings.custom {
            None => Body::BuiltIn(layout.layers(&inputs, encoder.as_ref(), head.width(spaces, &actions)?)?.into()),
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
        if actions.reals() > 0 && head == Head::Stochastic {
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
            head,
            body,
            log_std,
            parameters: layout.parameters,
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
            Body::BuiltIn(layers) => layers.memory.as_ref().map_or(0, |(_, core)| core.state_width()),
            Body::Custom(_) => 0,
        }
    }

    /// From the run's seed alone.
    pub fn initial_parameters(&self, seed: u64) -> Vec<f32> {
        crate::init::values(&self.parameters, self.encoder.as_ref(), seed)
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
