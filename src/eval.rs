//! `troupe eval` and `troupe export`: using a trained policy, on the CPU whatever it was trained on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use troupe_actor::Evaluation;
use troupe_common::config::{Config, Settings};
use troupe_common::metrics::mean_and_deviation;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::{origin, refuse, say};
use troupe_envs::{Environments, Fault, FaultKind, Group, Setup, Supplies};
use troupe_policy::{Manner, Policy};
use troupe_runs::{is_policy_name, open_policy, run_folder_of};

use crate::video::Video;
use crate::{Troupe, check, cli, device};

/// Keys and tables that playing a policy reads.
const READ: [&str; 7] = ["env", "env_args", "wrappers", "preset", "seed", "eval", "timeout"];

/// The run's own settings under the user's. Another environment brings its own arguments and wrappers.
fn settle(policy: &Policy, file: &Path, options: &cli::Eval) -> Result<(Config, Setup)> {
    let (trained, mut asked) = (Config::from_toml(&policy.config, "the policy's config")?, Settings::default());
    options.environment.apply(&mut asked);
    let is_same = asked.text("env").is_none_or(|env| env == trained.env);
    let mut config = if is_same { trained.settings().overlay(&asked) } else { asked.clone() }.resolve()?;
    config.envs = trained.envs;
    let is_read = |key: &&str| READ.contains(&key.split('.').next().unwrap_or(key)) || *key == "rollout.isolate";
    for key in asked.keys().filter(|key| !is_read(key)) {
        say::warning(format_args!("`{key}` has no effect on playing a policy"));
    }

    let folder = run_folder_of(file, &trained);
    let is_trusted = options.trust || folder.is_some();
    let mut origin = policy.origin.clone();
    origin.settle(folder.as_ref().map_or(Path::new("."), |folder| &folder.0));
    let setup = Setup {
        rules: origin.details.read_by,
        // A file from elsewhere must not pick the directory whose code counts as the user's.
        directory: origin.workplace(asked.has("env")).filter(|_| is_trusted && is_same),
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
    let (policy, file) = open_policy(&options.run, &program.networks)?;
    let (mut config, setup) = settle(&policy, &file, options)?;
    let mut video = options.video.as_deref().map(Video::new).transpose()?;
    let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
    if video.is_some() && supplies.is_python(&config.env) {
        config.env_args.insert("render_mode".into(), "rgb_array".into());
    }
    let mut acting = policy.acting(&device::on_cpu)?;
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
    let (file, step) = (file.to_string_lossy(), step(&policy, &config));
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

pub fn export(program: &Troupe, options: &cli::Export) -> Result<u8> {
    let (policy, _) = open_policy(&options.run, &program.networks)?;
    if is_policy_name(&options.onnx) {
        refuse!(
            "{} has the name of a policy file, and could overwrite one\n  fix: end it in .onnx",
            options.onnx.display()
        );
    }
    crate::output::write(&options.onnx, &policy.to_onnx(options.int64)?)?;
    say::result(format_args!("wrote {}: {}", options.onnx.display(), policy.network.spaces)).map(|()| 0)
}
