//! Running a sweep's runs on this machine, some at a time, each with its share of the cores and GPUs.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;
use troupe_common::error::no_temporary_file;
use troupe_common::roles::DeviceSpec;
use troupe_common::say;
use troupe_launch::supervisor::{Supervisor, own_command};
use troupe_launch::{Launcher, cores};
use troupe_process::{self as process, Apart, Signal};
use troupe_runs::{Folder, Outcome};

use super::grid::Planned;
use crate::cli;
use crate::commands::status;
use crate::roles::probe;

const POLL: Duration = Duration::from_millis(20);
const NOTICE: Duration = Duration::from_secs(30);

/// One of the places that runs take in turn.
struct Place {
    cores: Vec<usize>,
    gpu: Option<String>,
}

struct Running<'a> {
    run: &'a Planned,
    child: Child,
    place: Place,
    /// The first that it reads.
    _settings: NamedTempFile,
}

fn places(jobs: usize, runs: &[Planned], python: &Path) -> Vec<Place> {
    let wants_gpu = jobs > 1 && runs.iter().any(takes_any_gpu);
    let gpus = if wants_gpu { probe::look(python).gpus } else { Vec::new() };
    let mut gpus = gpus.iter().filter(|gpu| gpu.usable).cycle();
    cores::shares(jobs).into_iter().map(|cores| Place { cores, gpu: gpus.next().map(|gpu| gpu.uuid.clone()) }).collect()
}

fn takes_any_gpu(run: &Planned) -> bool {
    run.settings.resolve().is_ok_and(|config| {
        matches!(config.device, DeviceSpec::Auto | DeviceSpec::Cuda)
            && config.place.is_empty()
            && crate::roles::device::cpu_only(&config).is_none()
    })
}

/// Beside the run's folder, which must be empty at first.
fn log_of(out: &Path, run: &Planned) -> PathBuf {
    out.join(&run.name).with_added_extension("log")
}

fn start<'a>(options: &cli::Train, out: &Path, run: &'a Planned, place: Place, python: &Path) -> Result<Running<'a>> {
    let mut settings = NamedTempFile::new().map_err(|error| anyhow::anyhow!(no_temporary_file(&error)))?;
    settings.write_all(run.settings.to_toml().as_bytes())?;
    let path = log_of(out, run);
    let log = fs::create_dir_all(path.parent().unwrap_or(out))
        .and_then(|()| File::options().append(true).create(true).open(&path));
    let log = log.with_context(|| format!("cannot write {}", path.display()))?;
    let mut command = own_command("train");
    command.arg(settings.path()).arg("--python").arg(python).env_remove("SLURM_STEP_NUM_TASKS");
    for (flag, value) in [
        ("--device", place.gpu.as_ref().filter(|_| takes_any_gpu(run)).map(|uuid| format!("cuda:{uuid}"))),
        ("--actors", options.ranks.actors.map(|actors| actors.to_string())),
        ("--listen", options.listen.as_ref().map(ToString::to_string)),
        ("--metrics-listen", options.run.metrics_listen.as_ref().map(ToString::to_string)),
    ] {
        command.args(value.iter().flat_map(|value| [flag, value]));
    }
    command.envs(options.token.read()?.map(|token| ("TROUPE_TOKEN", token)));
    command.stdout(log.try_clone()?).stderr(log);
    let child = cores::within(&place.cores, || process::spawn(&mut command, Apart::Session, &[], Signal::SIGTERM));
    Ok(Running { run, child: child.context("cannot start a run")?, place, _settings: settings })
}

/// Its last error, as its log has it.
fn error_of(out: &Path, run: &Planned) -> Option<String> {
    let log = fs::read(log_of(out, run)).ok()?;
    Some(String::from_utf8_lossy(&log).lines().rev().find_map(|line| line.strip_prefix("error: "))?.into())
}

fn show_progress(out: &Path, running: &[Running]) {
    for Running { run, .. } in running {
        let folder = Folder(out.join(&run.name));
        if let Ok(status) = troupe_runs::Status::of_folder(&folder) {
            let waiting =
                status.summary.waiting_for.as_ref().map_or(String::new(), |own| format!("; waiting for {own}"));
            let line = troupe_learner::progress_line(&status.summary, status.placement.ranks.len() - 1);
            say::note(format_args!("  {}: {line}{waiting}", run.name.display()));
        }
    }
}

pub fn run_all(
    options: &cli::Sweep,
    out: &Path,
    runs: &[Planned],
    mut waiting: Vec<&Planned>,
    python: &Path,
    launcher: Option<&Launcher>,
) -> Result<u8> {
    waiting.reverse();
    let mut ended = runs.len() - waiting.len();
    let mut free = places(options.jobs.min(waiting.len().max(1)), runs, python);
    say::note(format_args!(
        "{} to train, {} at a time; {ended} already done",
        say::count(waiting.len(), "run"),
        free.len()
    ));
    let stop = Supervisor::new(launcher)?.stop_signal();
    let mut running: Vec<Running> = Vec::new();
    let mut failed = Vec::new();
    let mut unfinished = 0;
    let mut shown = Instant::now();
    let mut has_told = false;
    while !running.is_empty() || !waiting.is_empty() && stop.get().is_none() {
        if stop.get().is_some() && !std::mem::replace(&mut has_told, true) {
            running.iter().for_each(|own| process::signal(&own.child, Signal::SIGTERM));
        }
        while let Some(run) = waiting.pop_if(|_| !free.is_empty() && stop.get().is_none()) {
            running.push(start(&options.train, out, run, free.remove(0), python)?);
        }
        for mut over in running.extract_if(.., |own| !matches!(own.child.try_wait(), Ok(None))) {
            let (folder, exit) = (Folder(out.join(&over.run.name)), over.child.wait()?);
            ended += 1;
            match folder
                .summary()
                .ok()
                .filter(|summary| exit.success() || has_told && summary.status == Outcome::Stopped)
            {
                Some(summary) => {
                    unfinished += usize::from(summary.status == Outcome::Stopped);
                    say::result(format_args!("[{ended}/{}] {}", runs.len(), status::result_line(&summary, &folder)))?;
                }
                None if has_told => unfinished += 1,
                None => {
                    let why = error_of(out, over.run).filter(|_| exit.code().is_some());
                    let why = why.unwrap_or_else(|| format!("it {}", process::describe(exit)));
                    say::result(format_args!(
                        "[{ended}/{}] failed: {why}; see {}",
                        runs.len(),
                        log_of(out, over.run).display()
                    ))?;
                    failed.push(over.run.name.display().to_string());
                }
            }
            free.push(over.place);
        }
        if shown.elapsed() > NOTICE {
            shown = Instant::now();
            show_progress(out, &running);
        }
        std::thread::sleep(POLL);
    }
    if !failed.is_empty() {
        bail!(
            "{} of {} runs failed: {}\n  fix: see their logs; the same command tries them again, and no finished one",
            failed.len(),
            runs.len(),
            say::some_of(&failed)
        );
    }
    match unfinished + waiting.len() {
        0 => say::note(format_args!("all runs are done; `troupe report {}` compares them", out.display())),
        left => say::note(format_args!("{left} of {} runs are unfinished; the same command goes on", runs.len())),
    }
    Ok(stop.get().map_or(0, |signal| 128 + signal))
}
