//! What must be known of an algorithm before its recipe is: whose defaults it takes, and where its rows come from.

use serde::{Deserialize, Serialize};

use super::Config;
use crate::error::{Refusal, nearest};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The last rollout of each environment.
    Rollouts,
    Replay,
    /// The demonstrations of `data`.
    Data,
}

#[derive(Debug)]
pub struct Family {
    pub name: &'static str,
    pub source: Source,
    /// The tables of `presets.toml` that apply, later over earlier.
    pub(super) tables: &'static [&'static str],
    /// The algorithm whose policies it can start from. `None` for the base of a whole new method.
    pub policy_of: Option<&'static str>,
    /// Whether its policy may be the actions' values. It then has no critics, and needs the mask of an episode's end.
    pub values_actions: bool,
    /// Whether it has been seen to learn as well in bf16, which `auto` then picks. DQN does not: see docs/performance.md.
    pub bears_bf16: bool,
}

const fn family(name: &'static str, source: Source, tables: &'static [&'static str], policy: &'static str) -> Family {
    Family {
        name,
        source,
        tables,
        policy_of: Some(policy),
        values_actions: false,
        bears_bf16: matches!(source, Source::Rollouts),
    }
}

const fn base(name: &'static str, source: Source, tables: &'static [&'static str]) -> Family {
    Family { name, source, tables, policy_of: None, values_actions: true, bears_bf16: false }
}

pub const FAMILIES: &[Family] = &[
    family("ppo", Source::Rollouts, &["ppo"], "ppo"),
    family("appo", Source::Rollouts, &["appo"], "ppo"),
    family("impala", Source::Rollouts, &["impala"], "ppo"),
    family("sac", Source::Replay, &["off_policy", "sac"], "sac"),
    Family { bears_bf16: true, ..family("csac", Source::Replay, &["csac"], "csac") },
    family("td3", Source::Replay, &["off_policy", "td3"], "td3"),
    Family { values_actions: true, ..family("dqn", Source::Replay, &["off_policy", "dqn"], "dqn") },
    family("bc", Source::Data, &["bc"], "ppo"),
    base("rollouts", Source::Rollouts, &[]),
    base("replay", Source::Replay, &["off_policy"]),
    base("data", Source::Data, &["bc"]),
];

impl Family {
    pub fn built_in(name: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.policy_of.is_some() && family.name.eq_ignore_ascii_case(name.trim()))
    }

    /// From the settings `algo` and `algo_base`.
    pub(super) fn of(algo: &str, base: &str) -> Result<&'static Self, Refusal> {
        let found = Self::built_in(algo).or(FAMILIES.iter().find(|family| family.name == base));
        found.ok_or_else(|| {
            let names = || FAMILIES.iter().filter(|family| family.policy_of.is_some()).map(|family| family.name);
            let close = nearest(algo, names()).map(|name| format!("did you mean `{name}`? ")).unwrap_or_default();
            let names: Vec<String> = names().map(|name| format!("`{name}`")).collect();
            Refusal(format!(
                "there is no algorithm `{algo}`\n  fix: {close}Use one of {}, or your own as file.py:Class",
                names.join(", ")
            ))
        })
    }
}

impl Config {
    pub fn family(&self) -> &'static Family {
        Family::of(&self.algo, self.algo_base.as_deref().unwrap_or_default()).expect("a config has been checked")
    }

    /// Whether `algo` names a user's class, or one that a Rust program has registered.
    pub fn has_own_algorithm(&self) -> bool {
        self.algo_base.is_some()
    }

    /// As in "PPO" or "Curious".
    pub fn algorithm_name(&self) -> String {
        match self.has_own_algorithm() {
            true => self.algo.rsplit(':').next().unwrap_or_default().trim_matches(['<', '>']).into(),
            false => self.algo.to_uppercase(),
        }
    }

    pub fn replays(&self) -> bool {
        self.family().source == Source::Replay
    }

    pub fn learns_from_data(&self) -> bool {
        self.family().source == Source::Data
    }
}
