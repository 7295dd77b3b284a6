//! `troupe check`: does an environment keep its contract, and does this install learn?

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use troupe_common::actions::ActionLayout;
use troupe_common::config::{Config, Settings};
use troupe_common::seed::{Purpose, Rng};
use troupe_common::{refusal, say};
use troupe_envs::{Environments, Fault, FaultKind, Group, Supplies};
use troupe_launch::supervisor::own_command;
use troupe_policy::{Distribution, Network};

use crate::probe_tasks::{TASKS, Task};
use crate::{Troupe, cli};

/// A play ends at the first of these.
const STEPS: usize = 5000;
const TIME: Duration = Duration::from_secs(3);

pub fn main(program: &Troupe, options: &cli::Check) -> Result<u8> {
    let mut settings = Settings::default();
    options.environment.apply(&mut settings);
    if !settings.has("env") {
        return install(&settings);
    }
    let config = settings.resolve()?;
    let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
    say::note(format_args!(
        "making {}, with up to {} for that (timeout.start) and {} for a step",
        config.env, config.timeout.start, config.timeout.env_step
    ));
    let mut environments = Environments::load(&config, &supplies, Default::default()).map_err(error)?;
    let first = play(&mut environments, &config, None)?;
    let spaces = environments.spaces().expect("an instance was made").clone();
    let network = Network::new(&spaces, &config.network, &program.networks)?;
    say::result(format_args!("{} (preset {})\nspaces: {spaces}", config.env, config.preset));
    network.notes().iter().for_each(say::result);
    let again = play(&mut environments, &config, Some(first.hashes.len()))?;
    let (steps, episodes) = (first.hashes.len(), first.scores.len());
    say::result(format_args!("contract: kept for {steps} random steps"));
    say::result(match episodes {
        0 => "episodes: none ended, so there may be no returns to report; the TimeLimit wrapper ends them".into(),
        _ => format!(
            "episodes: {episodes}, with a mean return of {:.2}",
            first.scores.iter().sum::<f64>() / episodes as f64
        ),
    });
    say::result(match first.hashes.iter().zip(&again.hashes).position(|(a, b)| a != b) {
        None => "seed: the same seed and actions repeat exactly".into(),
        Some(step) => format!(
            "seed: does NOT repeat from step {}, so runs will not either\n  fix: call super().reset(seed=seed), and draw only on self.np_random",
            step + 1
        ),
    });
    say::result(format_args!(
        "speed: {:.0} steps/s for one instance, resets included",
        steps as f64 / first.time.min(again.time).as_secs_f64()
    ));
    Ok(0)
}

pub fn error(fault: Fault) -> anyhow::Error {
    let text = format!("{}\n{}", fault.what, fault.detail);
    if fault.kind == FaultKind::Unusable { refusal!("{}", text.trim_end()) } else { anyhow!("{}", text.trim_end()) }
}

struct Play {
    /// Of all that each step saw and gave.
    hashes: Vec<u64>,
    scores: Vec<f64>,
    time: Duration,
}

/// Takes random legal actions in a new instance, for `steps` steps if that is given.
fn play(environments: &mut Environments, config: &Config, steps: Option<usize>) -> Result<Play> {
    let mut group = Group::new(0, vec![troupe_common::seed::environment(config.seed, 0, 0, 0)], Vec::new());
    environments.open(&mut [&mut group]);
    group.fault.take().map_or(Ok(()), |fault| Err(error(fault)))?;
    let distribution = Distribution::new(&ActionLayout::new(environments.spaces().expect("an instance was made")));
    let (uniform, mut rng) = (vec![0.0; distribution.width], Rng::at(config.seed, Purpose::Check, &[]));
    let mut play = Play { hashes: Vec::new(), scores: Vec::new(), time: Duration::ZERO };
    while steps.map_or(play.hashes.len() < STEPS && play.time < TIME, |steps| play.hashes.len() < steps) {
        let mut hasher = DefaultHasher::new();
        (&group.observations, &group.masks).hash(&mut hasher);
        distribution.sample(&uniform, &group.masks, &mut rng, &mut group.samples);
        let began = Instant::now();
        environments.step(&mut [&mut group]);
        play.time += began.elapsed();
        group.fault.take().map_or(Ok(()), |fault| Err(error(fault)))?;
        (group.rewards[0].to_bits(), &group.terminated, &group.truncated).hash(&mut hasher);
        play.hashes.push(hasher.finish());
        play.scores.extend(group.episodes.iter().map(|episode| episode.score));
    }
    environments.close(&group);
    Ok(play)
}

/// Trains each probe task as any run is trained, in real processes and on the device that `train` picks.
fn install(settings: &Settings) -> Result<u8> {
    settings.resolve()?;
    let (folder, mut failures) = (tempfile::tempdir()?, 0);
    let config = folder.path().join("config.toml");
    std::fs::write(&config, settings.to_toml())?;
    for (number, task) in TASKS.iter().enumerate() {
        let (found, device) = solve(task, &config, &folder.path().join(number.to_string()))?;
        let (key, low, high) = task.answer;
        let is_right = (low..=high).contains(&found);
        failures += usize::from(!is_right);
        say::result(format_args!(
            "{}  {} ({key} {found:.2} on {device}; {low} to {high} is right)",
            if is_right { "ok    " } else { "FAILED" },
            task.what
        ));
    }
    ensure!(
        failures == 0,
        "{} did not learn\n  fix: try --set device=cpu, and see `troupe doctor`",
        say::count(failures, "probe task")
    );
    Ok(0)
}

fn solve(task: &Task, config: &std::path::Path, out: &std::path::Path) -> Result<(f64, String)> {
    let mut command = own_command("train");
    command
        .arg(config)
        .args(["--env", &task.env(), "--steps", "16k", "--actors", "1", "--stop-after", "5m", "--out"])
        .arg(out);
    for setting in
        ["rollout.length=24", "train.epochs=4", "train.minibatches=2", "network.hidden=[32]", "train.lr=0.003"]
            .iter()
            .chain(task.settings)
    {
        command.args(["--set", setting]);
    }
    let output = command.env_remove("SLURM_STEP_NUM_TASKS").output()?;
    ensure!(
        output.status.success(),
        "the probe task {} failed:\n{}",
        task.env(),
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    let metrics = std::fs::read_to_string(out.join("metrics.jsonl"))?;
    let last: serde_json::Value = serde_json::from_str(metrics.lines().last().unwrap_or_default())?;
    Ok((
        last[task.answer.0].as_f64().context("the run has no metrics")?,
        troupe_learner::report::Status::of_folder(out)?.summary.device,
    ))
}
