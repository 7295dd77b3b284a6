//! `policy.safetensors`: all that is needed to act, in one file.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use sha2::{Digest, Sha256};
use troupe_common::error::Refusal;

use crate::autograd::Blueprint;
use crate::{Moments, Network, Scaling};

const FORMAT_KEY: &str = "troupe_policy_format";
const FORMAT: u32 = 1;

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

#[derive(Clone)]
pub struct Policy {
    pub network: Arc<Network>,
    pub parameters: Vec<f32>,
    /// Of the features, where they are normalised.
    pub observations: Option<Moments>,
    /// Of discounted returns, by whose deviation rewards are scaled.
    pub returns: Moments,
    /// The text of the run's config, which says how to make its environment.
    pub config: String,
    /// Its evaluation mean, in `best.safetensors`.
    pub score: Option<f64>,
}

impl Policy {
    pub fn scaling(&self) -> Scaling {
        self.network.inputs.scaling(self.observations.as_ref())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut tensors = Vec::new();
        for parameter in &self.network.parameters {
            let bytes = bytemuck::cast_slice(&self.parameters[parameter.at.clone()]);
            tensors.push((parameter.name.clone(), TensorView::new(Dtype::F32, parameter.shape.clone(), bytes)?));
        }
        let normalizers =
            self.observations.iter().map(|moments| ("observations", moments)).chain([("returns", &self.returns)]);
        for (name, moments) in normalizers {
            for (field, values) in [
                ("count", std::slice::from_ref(&moments.count)),
                ("mean", &moments.mean),
                ("variance", &moments.variance),
            ] {
                let view = TensorView::new(Dtype::F64, vec![values.len()], bytemuck::cast_slice(values))?;
                tensors.push((format!("normalizer.{name}.{field}"), view));
            }
        }
        let mut metadata = HashMap::from([
            (FORMAT_KEY.into(), FORMAT.to_string()),
            ("spaces".into(), serde_json::to_string(&self.network.spaces)?),
            ("network".into(), serde_json::to_string(&self.network.settings)?),
            ("config".into(), self.config.clone()),
            ("weights_sha256".into(), sha256(bytemuck::cast_slice(&self.parameters))),
        ]);
        metadata.extend(self.score.map(|score| ("eval_return_mean".into(), score.to_string())));
        Ok(safetensors::serialize(tensors, Some(metadata))?)
    }

    pub fn from_bytes(bytes: &[u8], blueprints: &[Blueprint]) -> Result<Self> {
        let unreadable = |error| anyhow!("it is cut off, or no safetensors file ({error})");
        let metadata = SafeTensors::read_metadata(bytes).map_err(unreadable)?.1.metadata().clone().unwrap_or_default();
        let tensors = SafeTensors::deserialize(bytes).map_err(unreadable)?;
        match metadata.get(FORMAT_KEY).and_then(|format| format.parse::<u32>().ok()) {
            Some(FORMAT) => {}
            Some(format) => {
                bail!("it has format {format}, and this troupe reads format {FORMAT}\n  fix: upgrade troupe")
            }
            None => bail!("it is a safetensors file, but no policy of troupe's"),
        }
        let field = |key: &str| metadata.get(key).with_context(|| format!("its metadata has no `{key}`"));
        let tensor = |name: &str, dtype, shape: &[usize]| {
            let found = tensors.tensor(name).with_context(|| format!("it has no tensor `{name}`"))?;
            ensure!((found.dtype(), found.shape()) == (dtype, shape), "its tensor `{name}` is not {dtype} {shape:?}");
            Ok(found.data())
        };
        let settings: troupe_common::config::Network = serde_json::from_str(field("network")?)?;
        settings.check()?;
        let network = Network::new(&serde_json::from_str(field("spaces")?)?, &settings, blueprints)?;
        let mut parameters = Vec::new();
        for parameter in &network.parameters {
            parameters.extend(bytemuck::pod_collect_to_vec::<u8, f32>(tensor(
                &parameter.name,
                Dtype::F32,
                &parameter.shape,
            )?));
        }
        // A user who edits the weights may leave the checksum out.
        let intact = metadata.get("weights_sha256").is_none_or(|sum| *sum == sha256(bytemuck::cast_slice(&parameters)));
        ensure!(intact, "it is damaged: its weights do not match `weights_sha256` in its metadata");
        let moments = |name: &str, width: usize| -> Result<Moments> {
            let read = |field: &str, len| {
                tensor(&format!("normalizer.{name}.{field}"), Dtype::F64, &[len]).map(bytemuck::pod_collect_to_vec)
            };
            Ok(Moments { count: read("count", 1)?[0], mean: read("mean", width)?, variance: read("variance", width)? })
        };
        let normalizes = tensors.tensor("normalizer.observations.count").is_ok();
        Ok(Self {
            parameters,
            observations: normalizes.then(|| moments("observations", network.inputs.features)).transpose()?,
            returns: moments("returns", 1)?,
            config: field("config")?.clone(),
            score: metadata.get("eval_return_mean").and_then(|score| score.parse().ok()),
            network: Arc::new(network),
        })
    }

    /// Opens a policy file, or the one in a run's folder.
    pub fn open(path: &Path, blueprints: &[Blueprint]) -> Result<Self, Refusal> {
        let file = if path.is_dir() { path.join("policy.safetensors") } else { path.into() };
        let read = || Self::from_bytes(&std::fs::read(&file)?, blueprints);
        read().with_context(|| format!("cannot use the policy {}", file.display())).map_err(Refusal::of)
    }
}
