//! What to say of a key that troupe does not have.

use crate::error::{Refusal, nearest};

/// Stable-Baselines3's and CleanRL's names, as `docs/migrating.md` maps them, and what to set in their place.
const OTHERS: [(&str, &str); 44] = [
    ("total_timesteps n_timesteps", "`steps`"),
    ("n_envs num_envs", "`envs`"),
    ("env_id", "`env`"),
    ("algorithm", "`algo`"),
    ("features_extractor_class", "`network.encoder`"),
    ("features_extractor_kwargs", "`network.encoder_args`"),
    ("env_kwargs", "`env_args`"),
    ("n_steps num_steps", "`rollout.length`, or `replay.n_step` for the target's horizon"),
    (
        "batch_size minibatch_size",
        "`train.minibatches` with PPO, which is envs × rollout.length ÷ the size of a minibatch, or `replay.batch` with \
         SAC, TD3 and DQN",
    ),
    ("num_minibatches n_minibatches", "`train.minibatches`"),
    ("buffer_size", "`replay.size`"),
    ("learning_starts", "`replay.start`"),
    ("train_freq train_frequency", "`rollout.length`, with `replay.ratio` for the gradient steps"),
    ("gradient_steps utd", "`replay.ratio`, which is the gradient steps for each environment step"),
    ("target_update_interval target_network_frequency", "`train.target_every`, which counts gradient steps"),
    ("policy_delay policy_frequency", "`train.target_every`"),
    ("exploration_initial_eps start_e", "`explore.start`"),
    ("exploration_final_eps end_e", "`explore.end`"),
    ("exploration_fraction", "`explore.fraction`"),
    ("action_noise exploration_noise noise_std", "`explore.noise`"),
    ("save_replay_buffer", "`replay.save`"),
    ("n_epochs update_epochs", "`train.epochs`"),
    ("learning_rate", "`train.lr`"),
    ("anneal_lr", "`train.lr_schedule`, which is `linear` or `constant`"),
    ("discount", "`train.gamma`"),
    ("gae_lambda", "`train.lambda`"),
    ("clip_range clip_coef", "`train.clip`"),
    ("clip_range_vf clip_vloss", "`train.value_clip`"),
    ("ent_coef entropy_coef", "`train.entropy` with PPO, and nothing with SAC, which always learns its temperature"),
    ("vf_coef", "`train.value_coef`"),
    ("normalize_advantage norm_adv", "`normalize.advantages`"),
    ("norm_obs", "`normalize.observations`"),
    ("norm_reward", "`normalize.rewards`"),
    ("net_arch policy_kwargs", "`network.hidden`"),
    ("activation_fn", "`network.activation`"),
    ("lstm_hidden_size", "`network.memory_size`"),
    ("share_features_extractor", "`network.shared`"),
    ("eval_freq", "`eval.every`"),
    ("n_eval_episodes", "`eval.episodes`"),
    ("save_freq", "`save.every`, or `checkpoint.every`, which is a duration"),
    ("tensorboard_log exp_name", "`out`"),
    ("cuda", "`device`"),
    ("env_wrapper", "`wrappers`"),
    ("frame_stack", "`wrappers`, with gymnasium.wrappers:FrameStackObservation"),
];

/// Their names that have no counterpart, and why.
const ABSENT: [(&str, &str); 5] = [
    ("target_entropy", "SAC's target entropy is always minus the number of action dimensions"),
    (
        "target_policy_noise target_noise_clip policy_noise noise_clip",
        "TD3's target noise is always 0.2, clipped at 0.5",
    ),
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
    let fix = match (OTHERS.iter().find(is_named), misplaced.or_else(|| nearest(key, known))) {
        (Some((_, ours)), _) => {
            format!("use {ours}; docs/migrating.md maps Stable-Baselines3's and CleanRL's settings")
        }
        (None, Some(close)) => format!("did you mean `{close}`? docs/reference.md lists them all"),
        (None, None) => "docs/reference.md lists them all; an environment's own go under `env_args`".into(),
    };
    Refusal(format!("there is no setting `{key}`\n  fix: {fix}"))
}
