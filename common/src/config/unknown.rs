//! What to say of a key that troupe does not have.

use super::keys::KEYS;
use crate::error::{Refusal, nearest};

/// Stable-Baselines3's and CleanRL's names that are no one key of `keys.toml`, and what to set in their place.
const OTHERS: &[(&str, &str)] = &[
    ("n_steps num_steps", "`rollout.length`, or `replay.n_step` for the target's horizon"),
    (
        "batch_size minibatch_size",
        "`train.minibatches` with PPO, which is envs × rollout.length ÷ the size of a minibatch, or `replay.batch` with \
         SAC, TD3 and DQN",
    ),
    ("train_freq train_frequency", "`rollout.length`, with `replay.ratio` for the gradient steps"),
    ("gradient_steps utd", "`replay.ratio`, which is the gradient steps for each environment step"),
    ("target_update_interval target_network_frequency", "`train.target_every`, which counts gradient steps"),
    ("anneal_lr", "`train.lr_schedule`, which is `linear` or `constant`"),
    ("ent_coef entropy_coef", "`train.entropy` with PPO, or `train.temperature` with SAC"),
    ("save_freq", "`save.every`, or `checkpoint.every`, which is a duration"),
    ("frame_stack", "`wrappers`, with gymnasium.wrappers:FrameStackObservation"),
];

/// Their names that have no counterpart, and why.
const ABSENT: [(&str, &str); 3] = [
    ("use_sde sde_sample_freq", "troupe has no gSDE"),
    ("policy", "the network follows from the spaces and from `network`"),
    ("verbose progress_bar", "progress always goes to stderr"),
];

pub(super) fn refusal<'a>(key: &str, known: impl Iterator<Item = &'a str> + Clone) -> Refusal {
    if let Some(inner) = known.clone().find(|known| known.split_once('.').is_some_and(|(table, _)| table == key)) {
        return Refusal(format!("`{key}` is a table, not a value\n  fix: set one of its keys, such as `{inner}`"));
    }
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase().replace('-', "_");
    let is_named = |(names, _): &&(&str, &str)| names.split(' ').any(|known| known == last(key));
    if let Some((_, why)) = ABSENT.iter().find(is_named) {
        return Refusal(format!("there is no setting `{key}`: {why}\n  fix: leave it out"));
    }
    let misplaced = known.clone().find(|known| last(known) == last(key));
    let renamed =
        KEYS.iter().find(|(_, known)| known.elsewhere.contains(&last(key))).map(|(name, _)| format!("`{name}`"));
    let ours = renamed.or(OTHERS.iter().find(is_named).map(|(_, ours)| ours.to_string()));
    let fix = match (ours, misplaced.or_else(|| nearest(key, known))) {
        (Some(ours), _) => {
            format!("use {ours}; docs/migrating.md maps Stable-Baselines3's and CleanRL's settings")
        }
        (None, Some(close)) => format!("did you mean `{close}`? docs/reference.md lists them all"),
        (None, None) => "docs/reference.md lists them all; an environment's own go under `env_args`".into(),
    };
    Refusal(format!("there is no setting `{key}`\n  fix: {fix}"))
}
