//! `troupe eval`: playing a trained policy, on the CPU whatever it was trained on.

use std::time::{Duration, Instant};

use anyhow::Result;
use troupe_actor::Evaluation;
use troupe_common::config::{Config, Settings};
use troupe_common::metrics::mean_and_deviation;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::{origin, refuse, say};
use troupe_envs::{Environments, Fault, FaultKind, Group, Setup, Supplies};
use troupe_policy::{Manner, Policy};

use crate::stored::Stored;
use crate::torch::{Processor, Torch};
use crate::video::Video;
use crate::{Troupe, check, cli, device};

/// Keys and tables that playing a policy reads.
const READ: [&str; 8] = ["env", "env_args", "wrappers", "code", "preset", "seed", "eval", "timeout"];

/// The run's own settings under the user's. Another environment brings its own arguments and wrappers.
fn settle(stored: &Stored, trained: &Config, options: &cli::Eval) -> Result<(Config, Setup)> {
    let mut asked = Settings::default();
    options.environment.apply(&mut asked)?;
    let is_same = asked.text("env").is_none_or(|env| env == trained.env);
    let mut config = if is_same { trained.settings().overlay(&asked) } else { asked.clone() }.resolve()?;
    config.envs = trained.envs;
    let is_read = |key: &&str| READ.contains(&key.split('.').next().unwrap_or(key)) || *key == "rollout.isolate";
    for key in asked.keys().filter(|key| !is_read(key)) {
        say::warning(format_args!("`{key}` has no effect on playing a policy"));
    }

    let is_trusted = stored.is_trusted();
    let setup = Setup {
        rules: stored.policy.origin.details.read_by,
        directory: stored.directory(asked.has("env")).filter(|_| is_same),
        distrusts_env: !is_trusted && !asked.has("env"),
        distrusts_wrappers: !is_trusted && is_same && !asked.has("wrappers"),
        most_row_bytes: None,
    };
    Ok((config, setup))
}

/// A file of the first release does not say, but its normaliser has counted each step of a run that began from nothing.
fn step(policy: &Policy, config: &Config) -> Option<u64> {
    let counted = policy.observations.as_ref().map_or(policy.returns.count, |moments| moments.count) as u64;
    policy.step.or(Some(counted).filter(|&count| count > 0 && config.init_from.is_none()))
}

pub fn main(program: &Troupe, options: &cli::Eval) -> Result<u8> {
    let stored = Stored::open(program, &options.policy)?;
    let Stored { policy, file, .. } = &stored;
    let trained = stored.config()?;
    let (mut config, setup) = settle(&stored, &trained, options)?;
    let mut video = options.video.as_deref().map(Video::new).transpose()?;
    let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
    if video.is_some() && supplies.is_python(&config.env) {
        config.env_args.insert("render_mode".into(), "rgb_array".into());
    }
    let torch = Torch::new(supplies.python.clone(), Processor::ONE_CORE, false);
    torch.revive(policy, &Config { timeout: config.timeout, ..trained }, stored.directory(false).as_deref())?;
    let mut acting = policy.acting(&|plan, network| match network.encoder {
        Some(_) => Ok(Box::new(torch.engine(plan)?)),
        None => device::on_cpu(plan, network),
    })?;
    if let Some(directory) = &setup.directory {
        origin::announce_workplace(directory);
    }
    let mut environments = Environments::load(&config, &supplies, setup, Default::default()).map_err(check::error)?;
    let episodes = options.episodes.map_or(config.eval.episodes, |episodes| episodes as usize);
    let evaluation = Evaluation {
        index: config.envs,
        seed: options.seed.unwrap_or(Rng::at(config.seed, Purpose::FreshEpisodes, &[]).next_u64()),
        episodes,
        max_steps: config.eval.max_steps,
        manner: if options.sample { Manner::Sampled } else { Manner::Greedy },
        abandon: &Default::default(),
    };
    let mut shown = Instant::now();
    let mut watch = |environments: &mut Environments, group: &Group, done: usize| {
        if shown.elapsed() > Duration::from_secs(5) {
            shown = Instant::now();
            say::note(format_args!("playing episode {} of {episodes}", done + 1));
        }
        let Some(video) = video.as_mut().filter(|_| done == 0) else { return Ok(()) };
        video
            .add(&environments.render(group)?)
            .map_err(|error| Fault::new(FaultKind::Failed, error.context("cannot write the video")))
    };
    let played = evaluation.play(&mut environments, &mut acting, &mut watch);
    environments.take_notices().iter().for_each(say::warning);
    if let Some(files) = environments.details().and_then(|details| details.changed_code(&policy.origin.details)) {
        say::warning(format_args!("the environment's code has changed since this policy was trained: {files}"));
    }
    let returns = match played {
        Err(fault) if video.is_some() && fault.what.contains("argument 'render_mode'") => {
            refuse!(
                "{} cannot render: it takes no `render_mode`\n  fix: accept render_mode=\"rgb_array\" and return frames from render(), or leave out --video",
                config.env
            )
        }
        played => played.map_err(check::error)?,
    };
    video.map(Video::finish).transpose()?;
    let (mean, deviation) = mean_and_deviation(&returns);
    let (file, step) = (file.to_string_lossy(), step(policy, &config));
    if options.json {
        say::result(serde_json::json!({
            "episodes": episodes,
            "return_mean": mean,
            "return_std": deviation,
            "returns": returns,
            "policy": file,
            "step": step,
        }))?;
    } else {
        say::result(format_args!(
            "{}: mean return {} ± {} over {}, played by {file}{}",
            config.env,
            say::number(mean),
            say::number(deviation),
            say::count(episodes, "episode"),
            step.map_or(String::new(), |step| format!(" (step {step})"))
        ))?;
    }
    Ok(0)
}
