//! Settings that a stored config may hold, but that may not do what a user who types them means.

use std::collections::BTreeSet;

use toml::Value;

use super::{Algorithm, Config, Lag, Memory, Settings, Span, Waiver, values};
use crate::error::Refusal;
use crate::refuse;

const ON_POLICY: [&str; 12] = [
    "train.epochs",
    "train.minibatches",
    "train.lambda",
    "train.clip",
    "train.clip_schedule",
    "train.entropy",
    "train.value_coef",
    "train.target_kl",
    "train.value_clip",
    "network.shared",
    "network.log_std_init",
    "normalize.advantages",
];

const FOR_REWARDS: [&str; 14] = [
    "lag",
    "rollout.group",
    "train.gamma",
    "train.lambda",
    "train.clip",
    "train.clip_schedule",
    "train.entropy",
    "train.value_coef",
    "train.target_kl",
    "train.value_clip",
    "train.reward_clip",
    "train.warmup",
    "normalize.rewards",
    "normalize.advantages",
];

/// What is known of a run once its environment has been made.
pub struct Circumstances {
    pub has_images: bool,
    pub has_real_actions: bool,
    pub is_on_gpu: bool,
    pub is_python: bool,
}

/// A bare number of seconds above this is more likely a number of steps.
const LONGEST_BARE_INTERVAL: i64 = 3600;

impl Settings {
    /// Refuses what was typed for a time and reads as steps, or the other way round.
    pub fn refuse_ambiguities(&self) -> Result<(), Refusal> {
        for (key, longest) in [("checkpoint.every", LONGEST_BARE_INTERVAL), ("stop_after", 999_999)] {
            let Some(value) = self.get(key) else { continue };
            // `10m` is minutes, and `10M` is months.
            let count = values::count(value).filter(|_| !value.as_str().is_some_and(|text| text.ends_with('m')));
            if let (true, Ok(span)) = (count > Some(longest), Span::try_from(value.clone())) {
                refuse!(
                    "`{key}` is a time, so {value} would be {span}, and not a number of steps\n  \
                     fix: give it a unit, as in 90s, 10m or 2h; `steps` and `save.every` count steps"
                );
            }
        }
        for key in ["eval.every", "save.every", "log.every", "self_play.every"] {
            if let Some(value @ Value::String(text)) = self.get(key)
                && let Some(steps) = values::count(value).filter(|_| text.ends_with('m'))
            {
                refuse!(
                    "`{key}` counts steps, so {value} would be {steps} steps, and not minutes\n  \
                     fix: write {} for millions of steps; `checkpoint.every` is a time",
                    text.to_uppercase()
                );
            }
        }
        Ok(())
    }
}

impl Config {
    /// The mean return over all agents says nothing of how well one plays against the others.
    pub fn refuse_zero_sum_target(&self) -> Result<(), Refusal> {
        self.refuse(
            Waiver::ZeroSumTarget,
            "`stop_at_return` is held to the mean over all agents, which is always 0 in a zero-sum game",
            "leave it out, and judge the run by `troupe eval --opponent random`",
        )
    }

    /// Where the settings, taken together, will not do what they seem to.
    pub fn warnings(&self) -> Vec<String> {
        let steps = self.updates() * self.batch_steps() as u64;
        let cases = [
            (self.eval.every > steps, "eval.every is more than the run's steps, so there will be no evaluation".into()),
            (self.save.every > steps, "save.every is more than the run's steps, so saved/ will stay empty".into()),
            (
                self.train.warmup >= steps && self.algo != Algorithm::Dqn && !self.clones(),
                "train.warmup is as large as the run's steps, so only the critic will learn".into(),
            ),
        ];
        let own = cases.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text);
        own.chain(self.replay_warnings().into_iter().map(String::from)).collect()
    }

    /// Where the replay buffer's settings leave nothing to learn from.
    fn replay_warnings(&self) -> Vec<&'static str> {
        let replay = &self.replay;
        let learning_steps = (self.updates() * self.batch_steps() as u64).saturating_sub(replay.start);
        let cases = [
            (learning_steps == 0, "replay.start is as large as the run's steps, so nothing will be learned"),
            (
                learning_steps > 0 && learning_steps as f64 * replay.ratio < 1.0,
                "replay.ratio is so low that the run takes no gradient step, so nothing will be learned",
            ),
            (
                replay.size < replay.batch as u64,
                "replay.size is less than replay.batch, so each minibatch repeats its rows",
            ),
            (
                replay.size < replay.start,
                "replay.size is less than replay.start, so the first steps are never learned from",
            ),
        ];
        cases.into_iter().filter(|(applies, _)| *applies && self.algo.replays()).map(|(_, text)| text).collect()
    }

    /// A notice for each setting that differs from the preset's, and has no effect on this run.
    pub fn unused(&self, run: &Circumstances) -> Vec<String> {
        let settings = self.settings();
        // A preset's count of minibatches is cut to fit a small batch, so the batch's size counts too.
        let usual = self.settings_from(&["env", "preset", "algo", "data", "envs", "rollout.length"]);
        let custom = self.network.custom.is_some();
        let replays = self.algo.replays();
        let cases: [(&[&str], bool, &str); 24] = [
            (
                &["network.channels", "network.convolutions"],
                !run.has_images
                    && (self.network.channels != super::Channels::None || self.network.convolutions.is_some()),
                "no part of the observation is read as an image",
            ),
            (
                &[
                    "network.hidden",
                    "network.activation",
                    "network.shared",
                    "network.convolutions",
                    "network.layer_norm",
                ],
                custom,
                "the network is `network.custom`",
            ),
            (&["network.convolutions"], self.network.encoder.is_some(), "`network.encoder` reads the images"),
            (&["network.encoder_args"], self.network.encoder.is_none(), "there is no `network.encoder`"),
            (&["train.graphs"], run.is_on_gpu && self.learns_by_torch(), "PyTorch runs the update"),
            (&["network.memory_size"], self.network.memory == Memory::None, "`network.memory` is none"),
            (&["network.log_std_init"], !run.has_real_actions, "no action is continuous"),
            (
                &["replay.size", "replay.start", "replay.batch", "replay.ratio", "replay.n_step", "replay.save"],
                !replays,
                "only SAC, TD3 and DQN have a replay buffer",
            ),
            (&["train.tau", "train.target_every"], !replays, "only SAC, TD3 and DQN have target networks"),
            (
                &["explore.start", "explore.end", "explore.fraction"],
                self.algo != Algorithm::Dqn,
                "only DQN is ε-greedy",
            ),
            (&["explore.noise"], self.algo != Algorithm::Td3, "only TD3 adds action noise"),
            (&["train.entropy"], self.algo == Algorithm::Sac, "SAC always learns its temperature"),
            (&ON_POLICY, replays, "it is for PPO, APPO and IMPALA"),
            (&["rollout.masks"], !run.is_python, "the environment is not a Python one"),
            (&FOR_REWARDS, self.clones(), "behaviour cloning reads no rewards, and has no actors"),
            (&["self_play.every", "self_play.share"], self.self_play.pool == 0, "`self_play.pool` is 0"),
            (
                &["curriculum.metric", "curriculum.episodes"],
                self.curriculum.call.is_none(),
                "there is no `curriculum.call`",
            ),
            (&["log.sum"], !run.is_python, "the environment is not a Python one"),
            (&["max_lag"], self.lag != Lag::Free, "`lag` is not `free`"),
            (&["train.clip", "train.clip_schedule"], self.algo == Algorithm::Impala, "IMPALA does not clip the ratio"),
            (&["train.gpu_memory", "train.precision", "train.graphs"], !run.is_on_gpu, "the learner is on the CPU"),
            (
                &["train.gpu_memory", "train.precision", "train.graphs"],
                run.is_on_gpu && (custom || self.train.backend == super::Backend::Candle),
                "candle computes in f32, with no graphs and no cap",
            ),
            (&["train.threads"], run.is_on_gpu, "the learner is on a GPU"),
            (&["rollout.isolate"], !run.is_python, "the environment is not a Python one"),
        ];
        let applying = cases.into_iter().filter(|(_, applies, _)| *applies);
        let keys = applying.flat_map(|(keys, _, why)| keys.iter().map(move |key| (key, why)));
        let mut told = BTreeSet::new();
        keys.filter(|(key, _)| settings.get(key) != usual.get(key) && told.insert(*key))
            .map(|(key, why)| format!("`{key}` = {} has no effect, because {why}", settings.show(key)))
            .collect()
    }
}
