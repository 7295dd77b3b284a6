//! The range of each setting.

use std::fmt::Display;

use super::{Backend, Config, Critic, Curriculum, Lag, Memory, Network};
use crate::error::Refusal;
use crate::{limits, lineup, refuse};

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
        if let Some((name, offset)) = self.offsets.iter().find(|(_, offset)| !offset.is_finite()) {
            require(&format!("network.offsets.{name}"), offset, false, "that is finite")?;
        }
        // A policy file keeps them as JSON.
        let as_json = serde_json::to_value(&self.encoder_args).and_then(serde_json::from_value::<toml::Table>);
        if as_json.is_err() {
            refuse!("`network.encoder_args` holds a number that is not finite\n  fix: pass a large one, or None");
        }
        Ok(())
    }
}

impl Curriculum {
    fn check(&self) -> Result<(), Refusal> {
        let keys = [
            ("call", self.call.is_some()),
            ("levels", !self.levels.is_empty()),
            ("threshold", self.threshold.is_some()),
        ];
        if let Some((key, _)) = keys.iter().find(|(_, is_set)| !is_set).filter(|_| keys.iter().any(|own| own.1)) {
            refuse!(
                "`curriculum.{key}` is not set\n  fix: a curriculum needs `call`, `levels` and `threshold`, as in \
                 call = \"set_level\", levels = [1, 2, 3], threshold = 0.8"
            );
        }
        let metric = &self.metric;
        let is_named = metric.split_once('.').is_some_and(|(table, _)| matches!(table, "info" | "returns"));
        if !is_named && !matches!(metric.as_str(), "return_mean" | "length_mean" | "pool_score") {
            refuse!(
                "`curriculum.metric` is `{metric}`, which is no figure of a training episode\n  \
                 fix: use return_mean, length_mean, pool_score, returns.POLICY, or a key of `info` as in info.{metric}"
            );
        }
        self.threshold.map_or(Ok(()), |own| require("curriculum.threshold", own, own.is_finite(), "that is finite"))?;
        whole("curriculum.episodes", self.episodes, 1, limits::EPISODES)
    }
}

impl Config {
    fn check_agents(&self) -> Result<(), Refusal> {
        let Self { algo, network, self_play, .. } = self;
        for (name, patterns) in &self.policies {
            if name.is_empty() || !name.chars().all(lineup::is_plain) || patterns.is_empty() {
                refuse!(
                    "`policies.{name}` cannot be used\n  fix: name a policy with letters, digits, _ and -, and list \
                     its agents, as in team = [\"agent_*\"]"
                );
            }
        }
        let conflicts = [
            (algo.replays() || self.clones(), format!("--algo {algo}"), "--algo ppo, appo or impala"),
            (network.shared, "network.shared = true".into(), "network.shared = false"),
            (network.custom.is_some(), "`network.custom`".into(), "the built-in network"),
        ];
        if let Some((_, what, fix)) = conflicts.iter().find(|own| own.0 && network.critic == Critic::State) {
            refuse!("network.critic = state does not go with {what}\n  fix: use {fix}, or network.critic = own");
        }
        whole("self_play.pool", self_play.pool, 0, limits::POOL)?;
        whole("self_play.every", self_play.every as usize, 1, 1 << 53)?;
        require("self_play.share", self_play.share, (0.0..=1.0).contains(&self_play.share), "from 0 to 1")
    }

    fn check_cloning(&self) -> Result<(), Refusal> {
        match (self.clones(), self.data.is_empty()) {
            (true, true) => {
                refuse!("--algo bc has no demonstrations\n  fix: add --data FILE.npz, or a Minari ID or folder")
            }
            (false, false) => {
                refuse!("{} does not learn from `data`\n  fix: use --algo bc, or leave --data out", self.algo)
            }
            _ => {}
        }
        if self.clones() && (self.curriculum.call.is_some() || self.stop_at_return.is_some()) {
            refuse!(
                "--algo bc plays no training episodes, so it has no curriculum and no `stop_at_return`\n  fix: leave them out"
            );
        }
        if !self.has_env() && self.eval.every > 0 {
            refuse!("`eval.every` needs an environment\n  fix: name one with --env");
        }
        if self.train.warmup > 0 && self.network.custom.is_some() {
            refuse!("`train.warmup` cannot tell a custom network's critic from its policy\n  fix: set it to 0");
        }
        Ok(())
    }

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
        let masks = &self.rollout.masks;
        let place = masks.strip_prefix("not ").unwrap_or(masks).split_once('.').filter(|(_, name)| !name.is_empty());
        if !matches!(masks.as_str(), "auto" | "none") && !matches!(place, Some(("observation" | "info" | "env", _))) {
            refuse!(
                "`rollout.masks` cannot be {masks:?}\n  fix: use auto, none, observation.KEY, info.KEY or env.NAME, \
                 with `not` before the place if 1 means blocked"
            );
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
        self.check_agents()?;
        self.check_cloning()?;
        self.curriculum.check()?;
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
        let mut wrappers = self.wrappers.iter().chain(self.eval.wrappers.iter().flatten());
        if let Some(wrapper) = wrappers.find(|wrapper| !wrapper.get("name").is_some_and(toml::Value::is_str)) {
            refuse!(
                "the wrapper {} has no name\n  fix: write it as {{ name = \"gymnasium.wrappers:TimeLimit\", max_episode_steps = 100 }}",
                toml::Value::from(wrapper.clone())
            );
        }
        Ok(())
    }
}
