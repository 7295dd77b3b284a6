//! `policy.safetensors`: all that is needed to act, in one file.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use troupe_common::origin::{Origin, Rules};
use troupe_common::{say, sha256};
use troupe_graph::Later;

use crate::{Acting, Blueprint, Head, InputLayout, MakeEngine, Moments, Network, Scaling};

const FORMAT_KEY: &str = "troupe_policy_format";
const NEWEST_FORMAT: u32 = 2;
/// Of the flat parameters. A user who edits the file may leave it out, and then nothing is checked.
const WEIGHTS_SUM: &str = "weights_sha256";
/// Of all else that decides an action.
const ACTING_SUM: &str = "acting_sha256";
/// Of what says how to make the environment.
const CONFIG_SUM: &str = "config_sha256";

#[derive(Clone)]
pub struct Policy {
    pub network: Arc<Network>,
    /// They may still be on their way back from a GPU.
    pub parameters: Later<Vec<f32>>,
    /// Of the features, where they are normalised.
    pub observations: Option<Moments>,
    /// Of discounted returns, by whose standard deviation rewards are scaled.
    pub returns: Moments,
    /// The text of the run's config, which says how to make its environment.
    pub config: String,
    /// Its evaluation mean, in `best.safetensors`.
    pub score: Option<f64>,
    pub origin: Origin,
    /// The environment steps that its run had trained on, if the file says.
    pub step: Option<u64>,
}

impl Policy {
    /// One that has seen nothing. Its config and origin are left for the caller.
    pub fn untrained(network: Arc<Network>, seed: u64, normalizes: bool) -> Self {
        Self {
            parameters: Later::now(network.initial_parameters(seed)),
            observations: normalizes.then(|| Moments::new(network.inputs.features)),
            returns: Moments::new(1),
            config: String::new(),
            score: None,
            origin: Origin::under(network.inputs.rules, network.inputs.rules),
            step: Some(0),
            network,
        }
    }

    pub fn acting(&self, make: MakeEngine) -> Result<Acting> {
        let mut acting = Acting::new(self.network.clone(), make)?;
        acting.load(self.parameters.get()?, self.scaling()).map(|()| acting)
    }

    pub fn weights_sum(&self) -> Result<String> {
        Ok(sha256(bytemuck::cast_slice(self.parameters.get()?)))
    }

    pub fn scaling(&self) -> Scaling {
        self.network.inputs.scaling(self.observations.as_ref())
    }

    /// 1, unless a reader of format 1 would act otherwise.
    fn format(&self) -> u32 {
        let first = InputLayout::new(&self.network.spaces.observation, &self.network.settings, Rules::FIRST);
        let differs =
            self.network.inputs.has_unusual_images() || first.scaling(self.observations.as_ref()) != self.scaling();
        let Network { encoder, head, settings, .. } = &*self.network;
        if differs || encoder.is_some() || *head != Head::Stochastic || settings.layer_norm { 2 } else { 1 }
    }

    fn acting_sum(&self, metadata: &HashMap<String, String>) -> String {
        let mut bytes = format!("{}{}{}", metadata["spaces"], metadata["network"], self.origin.rules.0).into_bytes();
        bytes.extend(metadata.get("head").into_iter().flat_map(|head| head.bytes()));
        for moments in self.observations.iter().chain([&self.returns]) {
            bytes.extend(
                [&[moments.count][..], &moments.mean, &moments.variance].concat().iter().flat_map(|x| x.to_le_bytes()),
            );
        }
        sha256(&bytes)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut tensors = Vec::new();
        for parameter in &self.network.parameters {
            let bytes = bytemuck::cast_slice(&self.parameters.get()?[parameter.at.clone()]);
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
            (FORMAT_KEY.into(), self.format().to_string()),
            ("spaces".into(), serde_json::to_string(&self.network.spaces)?),
            ("network".into(), serde_json::to_string(&self.network.settings)?),
            ("config".into(), self.config.clone()),
            ("origin".into(), serde_json::to_string(&self.origin)?),
            (WEIGHTS_SUM.into(), self.weights_sum()?),
            (CONFIG_SUM.into(), sha256(self.config.as_bytes())),
        ]);
        if self.network.head != Head::Stochastic {
            metadata.insert("head".into(), serde_json::to_string(&self.network.head)?);
        }
        metadata.insert(ACTING_SUM.into(), self.acting_sum(&metadata));
        if let Some(encoder) = &self.network.encoder {
            metadata.insert("encoder".into(), serde_json::to_string(encoder)?);
        }
        metadata.extend(self.step.map(|step| ("step".into(), step.to_string())));
        metadata.extend(self.score.map(|score| ("eval_return_mean".into(), score.to_string())));
        Ok(safetensors::serialize(tensors, Some(metadata))?)
    }

    pub fn from_bytes(bytes: &[u8], blueprints: &[Blueprint]) -> Result<Self> {
        let unreadable = |error| anyhow!("{}", why_unreadable(bytes, error));
        let metadata = SafeTensors::read_metadata(bytes).map_err(unreadable)?.1.metadata().clone().unwrap_or_default();
        let tensors = SafeTensors::deserialize(bytes).map_err(unreadable)?;
        match metadata.get(FORMAT_KEY).and_then(|format| format.parse::<u32>().ok()) {
            Some(1..=NEWEST_FORMAT) => {}
            Some(format) => {
                bail!(
                    "it has format {format}, and this troupe reads formats up to {NEWEST_FORMAT}\n  fix: upgrade troupe"
                )
            }
            None => bail!("it is a safetensors file, but no policy of troupe's\n  fix: {OURS}"),
        }
        let field = |key: &str| metadata.get(key).with_context(|| format!("its metadata has no `{key}`"));
        let tensor = |name: &str, dtype, shape: &[usize]| {
            let found = tensors.tensor(name).with_context(|| format!("it has no tensor `{name}`"))?;
            ensure!((found.dtype(), found.shape()) == (dtype, shape), "its tensor `{name}` is not {dtype} {shape:?}");
            Ok(found.data())
        };
        let damaged =
            |key: &str| format!("it is damaged: the `{key}` in its metadata cannot be read\n  fix: {ANOTHER_COPY}");
        let settings: troupe_common::config::Network =
            serde_json::from_str(field("network")?).map_err(|_| anyhow!(damaged("network")))?;
        let spaces = serde_json::from_str(field("spaces")?).map_err(|_| anyhow!(damaged("spaces")))?;
        let origin: Origin = serde_json::from_str(metadata.get("origin").map_or("{}", String::as_str))
            .map_err(|_| anyhow!(damaged("origin")))?;
        ensure!(
            origin.rules <= Rules::NEWEST,
            "it was trained by a later troupe, under other rules\n  fix: upgrade troupe"
        );
        settings.check()?;
        let encoder = metadata.get("encoder").map(|text| serde_json::from_str(text)).transpose();
        let encoder = encoder.map_err(|_| anyhow!(damaged("encoder")))?;
        let head = metadata.get("head").map_or(Ok(Head::Stochastic), |text| serde_json::from_str(text));
        let head = head.map_err(|_| anyhow!(damaged("head")))?;
        let network = Network::around(head, encoder, &spaces, &settings, origin.rules, blueprints)?;
        let mut parameters = Vec::new();
        for parameter in &network.parameters {
            parameters.extend(bytemuck::pod_collect_to_vec::<u8, f32>(tensor(
                &parameter.name,
                Dtype::F32,
                &parameter.shape,
            )?));
        }
        let moments = |name: &str, width: usize| -> Result<Moments> {
            let read = |field: &str, len| {
                tensor(&format!("normalizer.{name}.{field}"), Dtype::F64, &[len]).map(bytemuck::pod_collect_to_vec)
            };
            let found =
                Moments { count: read("count", 1)?[0], mean: read("mean", width)?, variance: read("variance", width)? };
            let is_possible = found.mean.iter().all(|x| x.is_finite()) && found.variance.iter().all(|x| *x >= 0.0);
            ensure!(
                is_possible,
                "it is damaged: its normaliser of {name} holds an impossible number\n  fix: {ANOTHER_COPY}"
            );
            Ok(found)
        };
        let normalizes = tensors.tensor("normalizer.observations.count").is_ok();
        let policy = Self {
            parameters: Later::now(parameters),
            observations: normalizes.then(|| moments("observations", network.inputs.features)).transpose()?,
            returns: moments("returns", 1)?,
            config: field("config")?.clone(),
            score: metadata.get("eval_return_mean").and_then(|score| score.parse().ok()),
            step: metadata.get("step").and_then(|step| step.parse().ok()),
            network: Arc::new(network),
            origin,
        };
        policy.verify(&metadata).map(|()| policy)
    }

    /// Files of the first release have only the weights' checksum.
    fn verify(&self, metadata: &HashMap<String, String>) -> Result<()> {
        let is_wrong = |key: &str, sum: String| {
            metadata.contains_key(WEIGHTS_SUM) && metadata.get(key).is_some_and(|own| *own != sum)
        };
        for (key, what, sum) in [
            (WEIGHTS_SUM, "weights", self.weights_sum()?),
            (ACTING_SUM, "normaliser, spaces or network settings", self.acting_sum(metadata)),
        ] {
            ensure!(
                !is_wrong(key, sum),
                "it is damaged: its {what} do not match the checksum `{key}`\n  \
                 fix: {ANOTHER_COPY}; if you edited it, take `{WEIGHTS_SUM}` out of its metadata"
            );
        }
        if is_wrong(CONFIG_SUM, sha256(self.config.as_bytes())) {
            say::warning("the config in this policy file has been edited or damaged since it was saved");
        }
        Ok(())
    }
}

const OURS: &str = "name a run's folder, its policy.safetensors or best.safetensors, or a checkpoint";
const ANOTHER_COPY: &str = "use another copy, or one of the run's checkpoints";

fn why_unreadable(bytes: &[u8], error: safetensors::SafeTensorError) -> String {
    match bytes {
        [] => format!("it is empty\n  fix: {ANOTHER_COPY}"),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => format!("it is cut off or damaged ({error})\n  fix: {ANOTHER_COPY}"),
        [b'P', b'K', 3, 4, ..] => {
            format!(
                "it is a zip archive, as Stable-Baselines3 and PyTorch save, and troupe reads only its own\n  fix: {OURS}"
            )
        }
        _ => format!("it is not a safetensors file, so it is no policy of troupe's\n  fix: {OURS}"),
    }
}
