//! Users' own networks, written with candle-nn.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::VarBuilder;
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use troupe_common::actions::ActionLayout;
use troupe_common::refuse;
use troupe_graph::{Candle, Custom, Plan};

use crate::InputLayout;
use crate::init::{Init, Parameter};

/// The sizes that a custom network must fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sizes {
    /// Numbers in a row of features: every part of the observation that is no image, normalised or one-hot.
    pub features: usize,
    /// Channels, height and width of each image.
    pub images: Vec<[usize; 3]>,
    /// Numbers in a row of the policy's head: a logit for each value of each choice, a mean for each real.
    pub policy: usize,
}

impl Sizes {
    pub(crate) fn new(inputs: &InputLayout, actions: &ActionLayout) -> Self {
        let images = inputs.images().map(|(_, image)| [image.channels(), image.height, image.width]).collect();
        Self { features: inputs.dense_features, images, policy: actions.head_width() }
    }
}

/// A network that troupe trains by candle's autograd.
pub trait CustomNetwork {
    /// From `[rows, features]` and each image as `[rows, channels, height, width]`, scaled to 0..1,
    /// gives the policy's head `[rows, policy]` and the value `[rows, 1]`.
    fn forward(&self, features: &Tensor, images: &[Tensor]) -> candle_core::Result<(Tensor, Tensor)>;
}

type Build = dyn Fn(&Sizes, VarBuilder) -> candle_core::Result<Box<dyn CustomNetwork>> + Send + Sync;

/// How to make a custom network, under its name in `network.custom`.
#[derive(Clone)]
pub struct Blueprint {
    pub name: String,
    pub build: Arc<Build>,
}

/// Notes what a network asks for. candle's own initialisers cannot be seeded, so ours take their place.
struct Recorder<'a>(&'a Mutex<Vec<(String, Vec<usize>, Init)>>);

impl SimpleBackend for Recorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        hint: candle_nn::Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let init = match hint {
            candle_nn::Init::Const(value) => Init::Constant(value as f32),
            candle_nn::Init::Randn { mean, stdev } => Init::Normal { mean: mean as f32, deviation: stdev as f32 },
            candle_nn::Init::Uniform { lo, up } => Init::Uniform { low: lo, high: up },
            candle_nn::Init::Kaiming { dist, fan, non_linearity } => {
                let deviation = non_linearity.gain() / (fan.for_shape(&shape) as f64).sqrt();
                match dist {
                    NormalOrUniform::Normal => Init::Normal { mean: 0.0, deviation: deviation as f32 },
                    NormalOrUniform::Uniform => {
                        Init::Uniform { low: -deviation * 3f64.sqrt(), high: deviation * 3f64.sqrt() }
                    }
                }
            }
        };
        if !self.contains_tensor(name) {
            self.0.lock().expect("no holder panics").push((name.into(), shape.dims().into(), init));
        }
        Tensor::zeros(shape, dtype, device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("`{name}` was asked for with no shape")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.lock().expect("no holder panics").iter().any(|(known, ..)| known == name)
    }
}

impl Blueprint {
    pub fn find(name: &str, known: &[Self]) -> Result<Self> {
        match known.iter().find(|blueprint| blueprint.name == name) {
            Some(found) => Ok(found.clone()),
            None => refuse!(
                "this program has no network `{name}`\n  fix: use the program that registers it, or set network.custom to none"
            ),
        }
    }

    fn make(&self, sizes: &Sizes, variables: VarBuilder) -> Result<Box<dyn CustomNetwork>> {
        (self.build)(sizes, variables).with_context(|| format!("the network `{}` cannot be built", self.name))
    }

    pub(crate) fn parameters(&self, sizes: &Sizes) -> Result<Vec<(String, Vec<usize>, Init)>> {
        let asked = Mutex::default();
        self.make(sizes, VarBuilder::from_backend(Box::new(Recorder(&asked)), DType::F32, Device::Cpu))?;
        let asked = asked.into_inner().expect("no holder panics");
        let ours = |name: &str| name == "log_std" || name.starts_with("normalizer.");
        ensure!(!asked.is_empty(), "the network `{}` takes no parameter from its VarBuilder", self.name);
        ensure!(!asked.iter().any(|(name, ..)| ours(name)), "the names `log_std` and `normalizer.…` are troupe's own");
        Ok(asked)
    }

    pub(crate) fn engine(
        &self,
        sizes: &Sizes,
        parameters: &[Parameter],
        plan: &Plan,
        device: Device,
    ) -> Result<Candle> {
        let build = |tensors: &[Tensor]| -> Result<Custom> {
            let named =
                parameters.iter().zip(tensors).map(|(parameter, tensor)| (parameter.name.clone(), tensor.clone()));
            let network = self.make(sizes, VarBuilder::from_tensors(named.collect(), DType::F32, &device))?;
            let sizes = sizes.clone();
            Ok(Box::new(move |inputs| heads(&*network, &sizes, inputs)))
        };
        Candle::new(device.clone(), plan, Some(&build))
    }
}

/// From each image and then the features, if there are any, to the policy's head and the value side by side.
fn heads(network: &dyn CustomNetwork, sizes: &Sizes, inputs: &[Tensor]) -> Result<Tensor> {
    let rows = inputs[0].dim(0)?;
    let channels_first = |(flat, &[channels, height, width]): (&Tensor, &[usize; 3])| {
        flat.reshape((rows, height, width, channels))?.permute((0, 3, 1, 2))?.contiguous()
    };
    let images = inputs.iter().zip(&sizes.images).map(channels_first).collect::<Result<Vec<_>, _>>()?;
    let features = match inputs.get(images.len()) {
        Some(features) => features.clone(),
        None => Tensor::zeros((rows, 0), DType::F32, inputs[0].device())?,
    };
    let (policy, value) = network.forward(&features, &images).context("the custom network failed")?;
    ensure!(
        policy.dims() == [rows, sizes.policy] && value.elem_count() == rows,
        "the custom network gave shapes {:?} and {:?}, where [{rows}, {}] and [{rows}, 1] were expected",
        policy.dims(),
        value.dims(),
        sizes.policy
    );
    Ok(Tensor::cat(&[policy, value.reshape((rows, 1))?], 1)?)
}
