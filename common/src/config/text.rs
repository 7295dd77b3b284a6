//! A config as text, for readers that may be of another release.

use std::collections::BTreeSet;

use toml::{Table, Value};

use super::resolve::{DEFAULTS, ENV_ARGS, is_free};
use super::{Backend, Config, Settings, Train, literal};
use crate::error::Refusal;

/// Keys that the first release would refuse, and that matter only to the learner.
const LEARNERS_OWN: [&str; 6] =
    ["rollout.oversubscribe", "train.precision", "train.graphs", "train.warmup", "log.every", "save.every"];
/// Keys and tables that it would refuse too, and that matter only with a replay buffer.
const OFF_POLICY: [&str; 4] = ["replay", "explore", "train.tau", "train.target_every"];
/// The rest of those that it would refuse.
const LATER: [&str; 7] =
    ["data", "rollout.vector", "self_play", "curriculum", "eval.env_args", "eval.wrappers", "log.sum"];

/// Whether the key or its table is listed.
pub fn is_among(keys: &[&str], key: &str) -> bool {
    keys.contains(&key) || key.split_once('.').is_some_and(|(table, _)| keys.contains(&table))
}

impl Config {
    /// Reads what [`Config::to_toml`] wrote.
    pub fn from_toml(text: &str, origin: &str) -> Result<Self, Refusal> {
        Settings::parse(text, origin)?.resolve()
    }

    fn to_toml_without(&self, is_left_out: impl Fn(&str, &Value) -> bool) -> String {
        let is_kept =
            |key: &str, value: &Value| !(!self.algo.replays() && is_among(&OFF_POLICY, key) || is_left_out(key, value));
        let mut all = Table::try_from(self).expect("a config is made from TOML values");
        all.retain(|key, value| match value {
            Value::Table(table) => {
                table.retain(|name, value| is_kept(&format!("{key}.{name}"), value));
                key == ENV_ARGS || !table.is_empty()
            }
            value => is_kept(key, value),
        });
        all.to_string()
    }

    /// For a policy file. The first release can read it, unless the run sets a later key.
    pub fn to_stored_toml(&self) -> String {
        let usual = self.usual();
        self.to_toml_without(|key, value| {
            let is_later = is_among(&LEARNERS_OWN, key) || is_among(&LATER, key);
            is_later && [&*DEFAULTS, &usual].iter().all(|own| own.get(key) == Some(value))
        })
    }

    pub fn to_toml_for_actors(&self) -> String {
        let train = Train { backend: Backend::Native, ..self.train.clone() };
        Self { train, ..self.clone() }.to_toml_without(|key, value| {
            is_among(&LEARNERS_OWN, key) || is_among(&LATER, key) && DEFAULTS.get(key) == Some(value)
        })
    }

    /// Whether an actor's config has a key that only the actors of this release know.
    pub fn has_later_keys(&self) -> bool {
        let own = self.settings();
        let is_set = |key: &str| is_among(&LATER, key) && own.get(key) != DEFAULTS.get(key);
        own.keys().any(|key| is_set(key) || key == "network.critic") || !self.policies.is_empty()
    }

    /// Reads a learner's config, less the keys of later releases. A learner turns away an actor that would need them.
    pub fn from_learner(text: &str) -> Result<Self, Refusal> {
        let mut settings = Settings::parse(text, "the learner's config")?;
        settings.retain(|key| DEFAULTS.has(key) || is_free(key));
        settings.set("preset", "none".into());
        settings.resolve()
    }

    /// Whether some argument is a tuple, `None` or the like.
    pub fn has_python_values(&self) -> bool {
        self.wrappers.iter().chain([&self.env_args]).flat_map(Table::values).any(literal::has_python)
    }

    /// Every setting, such that resolving them gives this config again.
    pub fn settings(&self) -> Settings {
        Settings::from_table(Table::try_from(self).expect("a config is made from TOML values"))
    }

    /// Every setting as it would be if these keys alone had been set.
    pub fn settings_from(&self, keys: &[&str]) -> Settings {
        let mut bare = self.settings();
        bare.retain(|key| keys.contains(&key));
        bare.resolve().map(|usual| usual.settings()).unwrap_or_default()
    }

    /// Every setting as its environment, preset and algorithm would have it.
    pub fn usual(&self) -> Settings {
        self.settings_from(&["env", "preset", "algo", "data"])
    }

    /// Each key in which `other` differs, with a text such as `train.lr: 0.001 → 0.01`. `code` is left out.
    pub fn differences(&self, other: &Self) -> Vec<(String, String)> {
        let (old, new) = (self.settings(), other.settings());
        let keys: BTreeSet<&str> = old.keys().chain(new.keys()).collect();

        keys.into_iter()
            .filter(|key| !key.starts_with("code."))
            .map(|key| (key, old.show(key), new.show(key)))
            .filter(|(_, old, new)| old != new)
            .map(|(key, old, new)| (key.into(), format!("{key}: {old} → {new}")))
            .collect()
    }
}
