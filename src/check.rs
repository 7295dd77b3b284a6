//! `troupe check`: does an environment keep to the Gymnasium API, and does this install learn?

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use troupe_common::actions::ActionLayout;
use troupe_common::config::{Config, Settings};
use troupe_common::error::{Refusal, no_temporary_file};
use troupe_common::origin::Rules;
use troupe_common::seed::{Purpose, Rng};
use troupe_common::{refusal, say};
use troupe_envs::{Environments, Fault, FaultKind, Group, Setup, Supplies};
use troupe_launch::supervisor::own_command;
use troupe_policy::Network;
use troupe_runs::Folder;

use crate::probe_tasks::{TASKS, Task};
use crate::torch::{Processor, Torch, encoder_request};
use crate::{Troupe, cli};

/// A play ends at the first of these.
const STEPS: usize = 5000;
const TIME: Duration = Duration::from_secs(3);

pub fn main(program: &Troupe, options: &cli::Check) -> Result<u8> {
    let mut settings = Settings::default();
    options.environment.apply(&mut settings)?;
    if !settings.has("env") {
        return install(&settings);
    }
    let config = settings.resolve()?;
    let supplies = Supplies { python: options.environment.python.resolve(), registered: program.envs.clone() };
    say::note(format_args!(
        "checking {}, allowing {} to create it (timeout.start) and {} for each step (timeout.env_step)",
        config.env, config.timeout.start, config.timeout.env_step
    ));
    let setup = Setup { rules: Rules::NEWEST, ..Setup::default() };
    let mut environments = Environments::load(&config, &supplies, setup, Default::default()).map_err(error)?;
    let torch = Torch::new(supplies.python, Processor::ONE_CORE, false);
    let checked = environment(program, &torch, &config, &mut environments);
    environments.take_notices().iter().for_each(say::warning);
    checked.map(|()| 0)
}

fn environment(program: &Troupe, torch: &Torch, config: &Config, environments: &mut Environments) -> Result<()> {
    let first = Player::new(environments, config, 0)?;
    let spaces = environments.spaces().expect("an instance was made").clone();
    let request = || encoder_request(config, &spaces, Rules::NEWEST, None);
    let encoder = config.network.encoder.as_ref().map(|_| torch.encoder(config, request(), None)).transpose()?;
    let network = Network::of(config, encoder, &spaces, Rules::NEWEST, &program.networks)?;
    let first = first.play(environments, None, None)?;
    say::result(format_args!("{} (preset {})\nspaces: {spaces}", config.env, config.preset))?;
    network.notes().iter().try_for_each(say::result)?;
    let (steps, episodes) = (first.hashes.len(), first.scores.len());
    say::result(format_args!("API: passed the Gymnasium API check, over {steps} random steps"))?;
    say::result(match episodes {
        0 => "episodes: none ended, so training may have no returns to report; the TimeLimit wrapper ends them".into(),
        _ => format!(
            "episodes: {episodes}, with a mean return of {}",
            say::number(first.scores.iter().sum::<f64>() / episodes as f64)
        ),
    })?;
    let again = Player::new(environments, config, 0)?.play(environments, Some(steps), None)?;
    let parting = first.parts_from(&again);
    say::result(match parting {
        None => "seed: the same seed and actions repeat exactly".into(),
        Some(step) => format!(
            "seed: does NOT repeat from step {step}, so runs will not either\n  fix: call super().reset(seed=seed), and draw only on self.np_random"
        ),
    })?;
    let speed = steps as f64 / first.time.min(again.time).as_secs_f64();
    say::result(format_args!("speed: {speed:.0} steps/s for one instance, resets included"))?;

    let (beside, other) = (Player::new(environments, config, 0)?, Player::new(environments, config, 1)?);
    let beside = beside.play(environments, Some(steps), Some(other))?;
    let fix = "--set rollout.isolate=true gives each instance its own process; or keep all state in `self`";
    say::result(match (parting, first.parts_from(&beside)) {
        (None, None) => "instances: two side by side do not disturb each other".into(),
        (None, Some(step)) => bail!(
            "instances of {} share state: with a second one beside it, an instance plays differently from step {step}\n  fix: {fix}",
            config.env
        ),
        (Some(_), _) => {
            format!("instances: whether they share state cannot be tested until the seed repeats. If they do, {fix}")
        }
    })
}

pub fn error(fault: Fault) -> anyhow::Error {
    let text = format!("{}\n{}", fault.what, fault.detail);
    if fault.kind == FaultKind::Unusable { refusal!("{}", text.trim_end()) } else { anyhow!("{}", text.trim_end()) }
}

/// An instance that takes random legal actions.
struct Player {
    group: Group,
    actions: ActionLayout,
    rng: Rng,
    /// Of all that each step saw and gave.
    hashes: Vec<u64>,
    scores: Vec<f64>,
    time: Duration,
}

impl Player {
    fn new(environments: &mut Environments, config: &Config, index: usize) -> Result<Self> {
        let mut group = Group::new(index, vec![troupe_common::seed::environment(config.seed, index, 0, 0)], Vec::new());
        environments.open(&mut [&mut group]);
        group.fault.take().map_or(Ok(()), |fault| Err(error(fault)))?;
        Ok(Self {
            group,
            actions: ActionLayout::new(environments.spaces().expect("an instance was made")),
            rng: Rng::at(config.seed, Purpose::Check, &[index as u64]),
            hashes: Vec::new(),
            scores: Vec::new(),
            time: Duration::ZERO,
        })
    }

    fn step(&mut self, environments: &mut Environments) -> Result<()> {
        let (group, mut hasher) = (&mut self.group, DefaultHasher::new());
        (&group.observations, &group.masks).hash(&mut hasher);
        self.actions.random(&group.masks, &mut self.rng, &mut group.samples);
        let began = Instant::now();
        environments.step(&mut [group]);
        self.time += began.elapsed();
        group.fault.take().map_or(Ok(()), |fault| Err(error(fault)))?;
        (group.rewards[0].to_bits(), &group.terminated, &group.truncated).hash(&mut hasher);
        self.hashes.push(hasher.finish());
        self.scores.extend(group.episodes.iter().map(|episode| episode.score));
        Ok(())
    }

    /// Plays for `steps` steps if that is given, in turn with `other`, and closes both.
    fn play(mut self, environments: &mut Environments, steps: Option<usize>, mut other: Option<Self>) -> Result<Self> {
        while steps.map_or(self.hashes.len() < STEPS && self.time < TIME, |steps| self.hashes.len() < steps) {
            match &mut other {
                Some(other) => self.step(environments).and_then(|()| other.step(environments)).map_err(|error| {
                    anyhow!("with two instances side by side: {error:#}\n  fix: if they share state, --set rollout.isolate=true")
                })?,
                None => self.step(environments)?,
            }
        }
        other.iter().chain([&self]).for_each(|player| environments.close(&player.group));
        Ok(self)
    }

    /// The first step, counted from 1, at which the two differ.
    fn parts_from(&self, other: &Self) -> Option<usize> {
        self.hashes.iter().zip(&other.hashes).position(|(a, b)| a != b).map(|step| step + 1)
    }
}

/// Trains each probe task as any run is trained, in real processes and on the device that `train` picks.
fn install(settings: &Settings) -> Result<u8> {
    settings.resolve()?;
    let (folder, mut failures) = (tempfile::tempdir().map_err(|error| Refusal(no_temporary_file(&error)))?, 0);
    let config = folder.path().join("settings.toml");
    std::fs::write(&config, settings.to_toml())?;
    for (number, task) in TASKS.iter().enumerate() {
        let (found, device) = solve(task, &config, &folder.path().join(number.to_string()))?;
        let (key, low, high) = task.answer;
        let is_right = (low..=high).contains(&found);
        failures += usize::from(!is_right);
        say::result(format_args!(
            "{}  {} ({key} {found:.2} on {device}; expected {low} to {high})",
            if is_right { "ok    " } else { "FAILED" },
            task.what
        ))?;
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
    let folder = Folder(out.into());
    let metrics = std::fs::read_to_string(folder.metrics_file())?;
    let last: serde_json::Value = serde_json::from_str(metrics.lines().last().unwrap_or_default())?;
    Ok((last[task.answer.0].as_f64().context("the run has no metrics")?, folder.summary()?.device))
}
