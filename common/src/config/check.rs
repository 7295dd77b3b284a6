//! The range of each setting.

use std::fmt::Display;

use super::{Backend, Config, Lag, Memory, Network};
use crate::error::Refusal;
use crate::{limits, refuse};

fn whole(key: &str, value: usize, low: usize, high: usize) -> Result<(), Refusal> {
    require(key, value, (low..=high).contains(&value), format_args!("from {low} to {high}"))
}

fn require(key: &str, value: impl Display, holds: bool, wanted: impl Display) -> Result<(), Refusal> {
    if !holds {
        refuse!("`{key}` is {value}, which is out of range\n  fix: use a value {wanted}");
    }
    Ok(())
}

impl Network {
    pub fn check(&self) -> Result<(), Refusal> {
        whole("the length of network.hidden", self.hidden.len(), 0, 64)?;
        self.hidden.iter().try_for_each(|&size| whole("network.hidden", size, 1, 1 << 16))?;
        whole("network.memory_size", self.memory_size, 1, 1 << 14)?;
        let convolutions = self.convolutions.iter().flatten().flatten();
        convolutions.copied().try_for_each(|size| whole("network.convolutions", size, 1, 4096))?;
        // A policy file keeps them as JSON.
        let as_json = serde_json::to_value(&self.encoder_args).and_then(serde_json::from_value::<toml::Table>);
        if as_json.is_err() {
            refuse!("`network.encoder_args` holds a number that is not finite\n  fix: pass a large one, or None");
        }
        Ok(())
    }
}

impl Config {
    fn check_replay(&self) -> Result<(), Refusal> {
        let Self { algo, replay, explore, .. } = self;
        if self.network.memory != Memory::None {
            refuse!(
                "{algo} replays single steps, so it cannot train `network.memory`\n  \
                 fix: use --algo ppo, or stack frames with the wrapper gymnasium.wrappers:FrameStackObservation"
            );
        }
        if self.network.custom.is_some() {
            refuse!(
                "`network.custom` gives a policy and a state's value, which {algo} cannot use\n  fix: use --algo ppo, or `network.encoder`"
            );
        }
        whole("replay.size", replay.size as usize, 1, 1 << 40)?;
        whole("replay.batch", replay.batch, 1, 1 << 20)?;
        whole("replay.n_step", replay.n_step, 1, 1000)?;
        whole("train.target_every", self.train.target_every as usize, 1, 1 << 53)?;
        require(
            "replay.ratio",
            replay.ratio,
            replay.ratio > 0.0 && replay.ratio <= 1000.0,
            "above 0, and at most 1000",
        )?;
        require("train.tau", self.train.tau, self.train.tau > 0.0 && self.train.tau <= 1.0, "above 0, and at most 1")?;
        let shares = [
            ("explore.start", explore.start),
            ("explore.fraction", explore.fraction),
            ("explore.noise", explore.noise),
        ];
        shares
            .into_iter()
            .try_for_each(|(key, value)| require(key, value, (0.0..=1.0).contains(&value), "from 0 to 1"))?;
        let holds = (0.0..=explore.start).contains(&explore.end);
        require("explore.end", explore.end, holds, format_args!("from 0 to explore.start, which is {}", explore.start))
    }

    pub(super) fn check(&self) -> Result<(), Refusal> {
        let (network, train) = (&self.network, &self.train);
        if self.env.is_empty() {
            refuse!("`env` is empty\n  fix: name an environment, as in --env CartPole-v1");
        }
        for (key, path) in [("out", &self.out), ("init_from", &self.init_from)] {
            if path.as_ref().is_some_and(|path| path.as_os_str().is_empty()) {
                refuse!("`{key}` is empty\n  fix: name a folder, or leave it out; a shell variable may be unset");
            }
        }
        whole("steps", self.steps as usize, 1, 1 << 53)?;
        whole("envs", self.envs, 1, limits::ENVS)?;
        whole("rollout.length", self.rollout.length, 1, limits::BATCH_STEPS / self.envs)?;
        whole("rollout.group", self.rollout.group.unwrap_or(1), 1, limits::ENVS)?;
        whole("max_lag", self.max_lag as usize, 1, limits::LAG as usize)?;
        if let Lag::Fixed(lag) = self.lag {
            whole("lag", lag as usize, 0, limits::LAG as usize)?;
        }
        network.check()?;
        if self.learns_by_torch() && (network.custom.is_some() || train.backend == Backend::Candle) {
            refuse!(
                "`network.encoder` and train.backend = torch need PyTorch, and `network.custom` and train.backend = candle \
                 need candle\n  fix: keep to one of the two"
            );
        }
        if self.algo.replays() {
            self.check_replay()?;
        }
        whole("train.epochs", train.epochs, 1, 10_000)?;
        let most = self.batch_steps();
        require(
            "train.minibatches",
            train.minibatches,
            (1..=most).contains(&train.minibatches),
            format_args!("from 1 to {most}, the steps in one update (envs × rollout.length)"),
        )?;
        whole("train.threads", train.threads.unwrap_or(1), 1, 1024)?;
        whole("eval.episodes", self.eval.episodes, 1, limits::EPISODES)?;
        whole("eval.max_steps", self.eval.max_steps as usize, 1, 1 << 53)?;
        whole("checkpoint.keep", self.checkpoint.keep, 1, 1_000_000)?;
        for (key, value, low, high) in [
            ("train.gamma", train.gamma, 0.0, 1.0),
            ("train.lambda", train.lambda, 0.0, 1.0),
            ("train.lr", train.lr, 0.0, 10.0),
            ("train.entropy", train.entropy, 0.0, 1e6),
            ("train.value_coef", train.value_coef, 0.0, 1e6),
            ("network.log_std_init", network.log_std_init, -20.0, 10.0),
        ] {
            require(key, value, (low..=high).contains(&value), format_args!("from {low} to {high}"))?;
        }
        for (key, value) in [
            ("train.clip", Some(train.clip)),
            ("train.max_grad_norm", Some(train.max_grad_norm)),
            ("train.target_kl", train.target_kl),
            ("train.value_clip", train.value_clip),
            ("train.reward_clip", train.reward_clip),
        ] {
            value.map_or(Ok(()), |value| require(key, value, value > 0.0, "above 0"))?;
        }
        if let Some(value) = self.stop_at_return {
            require("stop_at_return", value, value.is_finite(), "that is finite")?;
        }
        for (key, span) in [("timeout.actor", self.timeout.actor), ("timeout.learner", self.timeout.learner)] {
            require(key, span, span.0.as_secs() >= 1, "of 1s or more")?;
        }
        if let Some(wrapper) =
            self.wrappers.iter().find(|wrapper| !wrapper.get("name").is_some_and(toml::Value::is_str))
        {
            refuse!(
                "the wrapper {} has no name\n  fix: write it as {{ name = \"gymnasium.wrappers:TimeLimit\", max_episode_steps = 100 }}",
                toml::Value::from(wrapper.clone())
            );
        }
        Ok(())
    }
}
