//! A run's settings. `keys.toml` has every key, and `presets.toml` the tuned values.

mod check;
mod evaluation;
mod families;
mod keys;
pub mod literal;
mod notices;
mod presets;
mod resolve;
pub mod secrets;
mod text;
mod unknown;
mod values;
mod waivers;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::families::{FAMILIES, Family, Source};
pub use self::keys::{Key, Kind, Resume};
pub use self::notices::Circumstances;
pub use self::resolve::{Settings, from_home};
pub use self::text::{Difference, is_among};
pub use self::values::{GpuMemory, Lag, Span, count};
use self::values::{automatic, optional};
pub use self::waivers::Waiver;
use crate::calls::Call;
use crate::roles::DeviceSpec;
use crate::trajectory::Groups;

/// The `env` of a run that clones with no environment.
const NO_ENV: &str = "none";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub env: String,
    pub preset: String,
    /// A built-in's name, or else what names the user's own, which `algo_base` then has the family of.
    pub algo: String,
    #[serde(default, with = "automatic", skip_serializing_if = "Option::is_none")]
    pub algo_base: Option<String>,
    pub steps: u64,
    pub seed: u64,
    pub envs: usize,
    pub lag: Lag,
    pub max_lag: u64,
    pub device: DeviceSpec,
    pub place: Vec<String>,
    #[serde(with = "optional")]
    pub stop_at_return: Option<f64>,
    #[serde(with = "optional")]
    pub stop_after: Option<Span>,
    #[serde(with = "optional")]
    pub init_from: Option<PathBuf>,
    #[serde(with = "automatic")]
    pub out: Option<PathBuf>,
    pub allow: Vec<Waiver>,
    /// Demonstrations.
    pub data: Vec<String>,
    pub wrappers: Vec<toml::Table>,
    pub env_args: toml::Table,
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    pub algo_args: toml::Table,
    /// Each one's patterns of agents' names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub policies: BTreeMap<String, Vec<String>>,
    pub rollout: Rollout,
    pub network: Network,
    pub train: Train,
    pub replay: Replay,
    pub explore: Explore,
    pub self_play: SelfPlay,
    pub curriculum: Curriculum,
    pub normalize: Normalize,
    pub checkpoint: Checkpoint,
    pub save: Save,
    pub eval: Eval,
    pub log: Log,
    pub timeout: Timeout,
    #[serde(default, skip_serializing_if = "Code::is_empty")]
    pub code: Code,
}

/// The functions, classes and objects of a script that `troupe.train` was given. `python/troupe/_code.py` writes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Code {
    /// For `env`, `env_args` and `wrappers`.
    pub env: String,
    pub encoder: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub algo: String,
}

impl Code {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// What a text starts with, before the label that holds its pickle. There are three, with `/` between them: of the
    /// code, of the code with any run's seed, and as release 0.1 computed it, which stored only that one.
    pub fn fingerprints(text: &str) -> &str {
        text.split(':').next().unwrap_or_default()
    }

    pub fn has_pickle(text: &str) -> bool {
        text.contains(':')
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replay {
    /// Transitions.
    pub size: u64,
    pub start: u64,
    pub batch: usize,
    /// Gradient steps for each environment step.
    pub ratio: f64,
    pub n_step: usize,
    pub save: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Explore {
    /// DQN's ε goes from `start` to `end` over this `fraction` of the run's steps.
    pub start: f64,
    pub end: f64,
    pub fraction: f64,
    /// The standard deviation of TD3's action noise.
    pub noise: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SelfPlay {
    /// Earlier versions kept, or 0 for no self-play.
    pub pool: usize,
    /// Steps between them.
    pub every: u64,
    /// Of the games, those against one of them.
    pub share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Curriculum {
    #[serde(with = "optional")]
    pub call: Option<String>,
    pub levels: Vec<toml::Value>,
    pub metric: String,
    #[serde(with = "optional")]
    pub threshold: Option<f64>,
    /// That the metric is the mean of.
    pub episodes: usize,
}

impl Curriculum {
    /// The call that sets the level at this position, if there is such a one.
    pub fn call(&self, level: usize, version: u64) -> Option<Call> {
        let arguments = format!(r#"{{"arguments":[{}],"keywords":{{}}}}"#, literal::to_json(self.levels.get(level)?));
        Some(Call { version, method: self.call.clone()?, arguments })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub length: usize,
    #[serde(with = "automatic")]
    pub group: Option<usize>,
    pub isolate: bool,
    pub vector: bool,
    /// `auto`, `none`, or where the mask is. `python/troupe/_host/masks.py` reads it.
    pub masks: String,
    #[serde(with = "automatic")]
    pub oversubscribe: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub hidden: Vec<usize>,
    #[serde(default, with = "automatic", skip_serializing_if = "Option::is_none")]
    pub critic_hidden: Option<Vec<usize>>,
    #[serde(default = "two")]
    pub critics: usize,
    pub activation: Activation,
    pub shared: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub layer_norm: bool,
    #[serde(default, skip_serializing_if = "Critic::is_own")]
    pub critic: Critic,
    pub memory: Memory,
    pub memory_size: usize,
    pub log_std_init: f64,
    pub channels: Channels,
    /// Filters, kernel size and stride of each convolution. `None` fits them to each image.
    #[serde(with = "automatic")]
    pub convolutions: Option<Vec<[usize; 3]>>,
    /// A network that the program registered, in place of the built-in one.
    #[serde(with = "optional")]
    pub custom: Option<String>,
    /// A PyTorch module that reads the observation, in place of the convolutions.
    #[serde(default, with = "optional", skip_serializing_if = "Option::is_none")]
    pub encoder: Option<String>,
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    pub encoder_args: toml::Table,
    /// Subtracted from numbers of the observation before they become float32s, by names such as `observation[3]`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub offsets: BTreeMap<String, f64>,
}

/// The critics of a stored policy that does not say.
fn two() -> usize {
    2
}

/// What the value is estimated from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Critic {
    #[default]
    Own,
    /// The environment's `state()`, beside the agent's own observation.
    State,
}

impl Critic {
    fn is_own(&self) -> bool {
        *self == Self::Own
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    Tanh,
    Relu,
    Elu,
    Silu,
    Gelu,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Memory {
    None,
    Lstm,
    Gru,
}

/// Which axis of an image holds its channels. With `None`, no observation is an image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channels {
    Auto,
    First,
    Last,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Train {
    pub epochs: usize,
    pub minibatches: usize,
    pub optimizer: Optimizer,
    pub lr: f64,
    #[serde(with = "automatic")]
    pub critic_lr: Option<f64>,
    pub betas: [f64; 2],
    pub adam_epsilon: f64,
    pub weight_decay: f64,
    pub gamma: f64,
    pub lambda: f64,
    pub rho_clip: f64,
    pub c_clip: f64,
    pub clip: f64,
    pub entropy: f64,
    pub value_coef: f64,
    pub max_grad_norm: f64,
    pub lr_schedule: Schedule,
    pub clip_schedule: Schedule,
    #[serde(with = "optional")]
    pub target_kl: Option<f64>,
    #[serde(with = "optional")]
    pub value_clip: Option<f64>,
    #[serde(with = "optional")]
    pub reward_clip: Option<f64>,
    /// Steps in which only the critic learns. The learning rate then rises from 0 over as many again.
    pub warmup: u64,
    pub tau: f64,
    pub target_every: u64,
    #[serde(with = "automatic")]
    pub temperature: Option<f64>,
    pub initial_temperature: f64,
    #[serde(with = "automatic")]
    pub target_entropy: Option<f64>,
    pub smoothing: f64,
    pub smoothing_clip: f64,
    pub backend: Backend,
    #[serde(with = "automatic")]
    pub threads: Option<usize>,
    #[serde(with = "optional")]
    pub gpu_memory: Option<GpuMemory>,
    pub precision: Precision,
    pub graphs: bool,
    #[serde(with = "automatic")]
    pub implicit_convolutions: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    Adam,
    Muon,
}

/// Of the learner's large matrix products.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Auto,
    Bf16,
    Tf32,
    F32,
}

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Schedule {
    /// The share of a setting that is left, once the share `progress` of the run's steps is done.
    pub fn left(self, progress: f64) -> f64 {
        match self {
            Self::Constant => 1.0,
            Self::Linear => (1.0 - progress).max(0.0),
            Self::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * progress.min(1.0)).cos(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Native,
    Candle,
    Torch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Normalize {
    pub observations: bool,
    pub rewards: bool,
    #[serde(with = "optional")]
    pub largest_return: Option<f64>,
    pub advantages: bool,
    /// Whether the observations' statistics stay as they are.
    pub frozen: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub every: Span,
    pub keep: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Save {
    /// Steps between policies that are kept for good, or 0 for none.
    pub every: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eval {
    /// Steps, or 0 for never.
    pub every: u64,
    pub episodes: usize,
    pub max_steps: u64,
    /// With `None`, training's.
    #[serde(with = "optional")]
    pub env_args: Option<toml::Table>,
    #[serde(with = "optional")]
    pub wrappers: Option<Vec<toml::Table>>,
    pub level: EvalLevel,
}

/// The curriculum's level that evaluation plays.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EvalLevel {
    /// The last, unless evaluation has arguments or wrappers of its own. A new run with those settles it when it starts.
    Auto,
    Last,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Log {
    /// Steps between lines, or 0 to thin them by the clock.
    pub every: u64,
    /// Patterns of the keys of `info` that are summed over each episode.
    pub sum: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timeout {
    pub env_step: Span,
    pub actor: Span,
    pub learner: Span,
    pub start: Span,
}

impl Config {
    /// The default size depends on `envs` alone, so that results do not depend on the actors.
    pub fn groups(&self) -> Groups {
        if self.learns_from_data() {
            // Its one environment only shows the spaces.
            return Groups { envs: self.has_env().into(), size: 1 };
        }
        // A vector environment or an encoder takes one group at a time, and each call costs much whatever its size.
        let least = match (self.rollout.vector, &self.network.encoder) {
            (true, _) => self.envs.div_ceil(self.envs.div_ceil(16).min(4)),
            (_, Some(_)) => self.envs.div_ceil(4).min(16),
            _ => 1,
        };
        let size = self.rollout.group.unwrap_or(self.envs.div_ceil(16).max(least));
        Groups { envs: self.envs, size: size.min(self.envs) }
    }

    /// Whether a host may put more launched actors to work than it has cores, as environments that wait need.
    pub fn oversubscribes(&self) -> bool {
        self.rollout.oversubscribe.unwrap_or_else(|| !presets::only_computes(&self.env))
    }

    pub fn has_env(&self) -> bool {
        !(self.learns_from_data() && self.env == NO_ENV)
    }

    pub fn learns_by_torch(&self) -> bool {
        self.network.encoder.is_some() || self.train.backend == Backend::Torch
    }

    /// Environment steps in one update, but for those in which a vector environment only resets.
    pub fn batch_steps(&self) -> usize {
        self.envs * self.rollout.length
    }

    /// Updates in the whole run.
    pub fn updates(&self) -> u64 {
        self.steps.div_ceil(self.batch_steps() as u64)
    }

    /// The text of `config.toml`.
    pub fn to_toml(&self) -> String {
        self.to_table().to_string()
    }

    /// A policy's file leaves these keys out at their defaults. A config must not, or its preset would fill them in.
    fn to_table(&self) -> toml::Table {
        let mut table = toml::Table::try_from(self).expect("a config is made from TOML values");
        let network = table["network"].as_table_mut().expect("it is a struct");
        for name in ["critic_hidden", "layer_norm", "critic"] {
            let default = Settings::default_of(&format!("network.{name}")).expect("it is a key");
            network.entry(name).or_insert(default.clone());
        }
        table
    }
}

/// For a field that takes a resolved config to another process. JSON alone could not hold every TOML value.
pub mod as_toml {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Config;

    pub fn serialize<S: Serializer>(config: &Config, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&config.to_toml())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Config, D::Error> {
        toml::from_str(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl Default for Config {
    fn default() -> Self {
        Settings::default().resolve().expect("the defaults are valid")
    }
}
