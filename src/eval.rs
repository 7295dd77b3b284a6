//! `troupe eval` and `troupe export`: using a trained policy, on the CPU whatever it was trained on.

use std::time::{Duration, Instant};

use anyhow::Result;
use troupe_actor::Evaluation;
use troupe_common::config::{Config, Settings};
use troupe_common::{refuse, say};
use troupe_envs::{Environments, Fault, FaultKind, Supplies};
use troupe_learner::report::mean_and_deviation;
use troupe_policy::{Acting, Policy};

use crate::video::Video;
use crate::{Troupe, check, cli, device};

/// The run's own settings under the user's. Another environment brings its own arguments and wrappers.
fn config(policy: &Policy, options: &cli::Eval) -> Result<Config> {
    let (trained, mut asked) = (Config::from_toml(&policy.config, "the policy's config")?, Settings::default());
    options.environment.apply(&mut asked);
    let is_same = asked.text("env").is_none_or(|env| env == trained.env);
    let mut config = if is_same { trained.settings().overlay(&asked) } else { asked }.resolve()?;
    config.envs = trained.envs;
    Ok(config)
}

pub fn main(program: &Troupe, options: &cli::Eval) -> Result<u8> {
    let policy = Policy::open(&options.run, &program.networks)?;
    let (mut config, mut video) = (config(&policy, options)?, options.video.as_deref().map(Video::new).transpose()?);
    let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
    if video.is_some() && supplies.is_python(&config.env) {
        config.env_args.insert("render_mode".into(), "rgb_array".into());
    }
    let mut acting = Acting::new(policy.network.clone(), &|network, purpose| device::on_cpu(network, purpose, 1))?;
    acting.load(&policy.parameters, policy.scaling())?;
    let mut environments = Environments::load(&config, &supplies, Default::default()).map_err(check::error)?;
    let (episodes, abandon) =
        (options.episodes.map_or(config.eval.episodes, |episodes| episodes as usize), &Default::default());
    let (seed, max_steps) = (options.seed.unwrap_or(config.seed), config.eval.max_steps);
    let evaluation = Evaluation { index: config.envs, seed, episodes, max_steps, is_greedy: !options.sample, abandon };
    let mut shown = Instant::now();
    let played = evaluation.play(&mut environments, &mut acting, &mut |environments, group, done| {
        if shown.elapsed() > Duration::from_secs(5) {
            shown = Instant::now();
            say::note(format_args!("playing episode {} of {episodes}", done + 1));
        }
        let Some(video) = video.as_mut().filter(|_| done == 0) else { return Ok(()) };
        video
            .add(&environments.render(group)?)
            .map_err(|error| Fault::new(FaultKind::Failed, error.context("cannot write the video")))
    });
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
    if options.json {
        say::result(
            serde_json::json!({ "episodes": episodes, "return_mean": mean, "return_std": deviation, "returns": returns }),
        );
    } else {
        say::result(format_args!(
            "{}: mean return {mean:.2} ± {deviation:.2} over {}",
            config.env,
            say::count(episodes, "episode")
        ));
    }
    Ok(0)
}

pub fn export(program: &Troupe, options: &cli::Export) -> Result<u8> {
    let policy = Policy::open(&options.run, &program.networks)?;
    if options.onnx.extension().is_some_and(|extension| extension == "safetensors") {
        refuse!("{} is named as a policy is, and could replace one\n  fix: end it in .onnx", options.onnx.display());
    }
    crate::output::write(&options.onnx, &policy.to_onnx()?)?;
    say::result(format_args!("wrote {}: {}", options.onnx.display(), policy.network.spaces));
    Ok(0)
}
