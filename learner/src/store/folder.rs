//! Which folder a run gets, and with which config: a new one, or that of the run which it resumes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use troupe_common::config::{Config, Settings};
use troupe_common::error::Refusal;
use troupe_common::origin::Rules;
use troupe_common::{refuse, say};
use troupe_policy::Policy;
use troupe_policy::autograd::Blueprint;

use super::checkpoint::{Checkpoint, open_policy};
use super::lock::{self, LOCK};
use crate::report::{Outcome, Summary};

/// Keys and tables that a resume may change.
const CHANGEABLE: [&str; 10] =
    ["steps", "train", "eval", "checkpoint", "timeout", "device", "place", "stop_after", "stop_at_return", "out"];

pub struct Claim {
    pub folder: PathBuf,
    pub config: Config,
    /// Held until every copy of it is closed, so it dies with its holders.
    pub lock: File,
    /// The summary of a run that has nothing left to do.
    pub done: Option<Summary>,
}

pub(super) fn unwritable(folder: &Path, error: std::io::Error) -> Refusal {
    Refusal(format!(
        "cannot write to the folder {}: {error}\n  fix: name one that you may write to with --out",
        folder.display()
    ))
}

/// Takes the run's folder, and changes nothing in one that holds a run.
pub fn claim(settings: &Settings, blueprints: &[Blueprint]) -> Result<Claim, Refusal> {
    let mut config = settings.resolve()?;
    let mut lock = None;
    if let Some(folder) = config.out.clone().filter(|folder| folder.is_dir()) {
        check_owner(&folder)?;
        let held = lock::take(&folder)?;
        if let Some(checkpoint) = Checkpoint::newest(&folder, blueprints)?.0 {
            let asked = config;
            let config = resumed_config(&folder, settings, &asked, &checkpoint)?;
            if let Some(source) = &asked.init_from {
                say::note(format_args!(
                    "--init-from {} is not used: {} holds a run, which goes on from its own checkpoint",
                    source.display(),
                    folder.display()
                ));
            }
            let done =
                super::read_json::<Summary>(&folder.join("summary.json")).ok().filter(|summary| match summary.status {
                    Outcome::Finished => summary.steps >= config.steps,
                    Outcome::Solved => config.stop_at_return.is_some_and(|target| summary.return_mean >= Some(target)),
                    _ => false,
                });
            let policy = folder.join("policy.safetensors");
            if done.is_some() && !policy.exists() {
                checkpoint
                    .state
                    .policy
                    .to_bytes()
                    .and_then(|bytes| super::replace(&policy, &[&bytes], true))
                    .map_err(Refusal::of)?;
                say::note(format_args!("{} was missing, and is restored from the last checkpoint", policy.display()));
            }
            return Ok(Claim { folder, config, lock: held, done });
        }
        if folder.join("policy.safetensors").exists() {
            let folder = folder.display();
            refuse!(
                "{folder} holds a policy and no checkpoint, so it cannot be resumed\n  fix: use --init-from {folder} with another --out"
            );
        }
        if has_work(&folder) {
            let stored = stored_config(&folder)?;
            let init_from = config.init_from.clone().or(stored.init_from.clone());
            config = Config { init_from, ..merged(&folder, &stored, settings, &config)? };
            say::note(format_args!(
                "the run in {} ended before its first checkpoint, so it starts again",
                folder.display()
            ));
        } else if folder.join("config.toml").exists() && !settings.has("env") {
            // Nothing was trained, so anything may change.
            let Config { device, place, stop_after, out, .. } = config;
            config = Config {
                device,
                place,
                stop_after,
                out,
                ..stored_config(&folder)?.settings().overlay(settings).resolve()?
            };
        }
        lock = Some(held);
    }
    if let Some(source) = &config.init_from {
        adopt_network(&open_policy(source, blueprints)?.0, settings, &mut config)?;
    }
    let folder = match &config.out {
        Some(folder) => {
            fs::create_dir_all(folder).map(|()| folder.clone()).map_err(|error| unwritable(folder, error))?
        }
        None => new_folder(&config.env)?,
    };
    let lock = lock.map_or_else(|| lock::take(&folder), Ok)?;
    Ok(Claim { folder, config, lock, done: None })
}

/// Whether any update was ever trained in the folder.
pub fn has_work(folder: &Path) -> bool {
    folder.join("checkpoints").exists()
        || fs::metadata(folder.join("metrics.jsonl")).is_ok_and(|metrics| metrics.len() > 0)
}

fn new_folder(env: &str) -> Result<PathBuf, Refusal> {
    let id = env.rsplit([':', '/']).next().unwrap_or(env).chars().take(60);
    let name: String = id.map(|c| if c.is_alphanumeric() || "-_.".contains(c) { c } else { '_' }).collect();
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':', 'Z'], "").replace('T', "-");
    fs::create_dir_all("runs").map_err(|error| unwritable(Path::new("runs"), error))?;
    let mut folder = Path::new("runs").join(format!("{name}-{time}"));
    for number in 2.. {
        match fs::create_dir(&folder) {
            Ok(()) => break,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                folder.set_file_name(format!("{name}-{time}-{number}"))
            }
            Err(error) => return Err(unwritable(&folder, error)),
        }
    }
    Ok(folder)
}

pub fn is_run_folder(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).exists();
    has(LOCK) || has("placement.json") && has("config.toml") && has("summary.json")
}

/// The folder of the run that wrote this policy file or checkpoint, if the file is still in it.
pub fn run_folder_of(file: &Path, trained: &Config) -> Option<PathBuf> {
    let file = file.canonicalize().ok()?;
    let parent = file.parent()?;
    let folder = if parent.ends_with("checkpoints") { parent.parent()? } else { parent };
    let own = stored_config(folder).ok().filter(|_| is_run_folder(folder))?;
    let is_environment = |key: &str| matches!(key.split('.').next(), Some("env" | "env_args" | "wrappers"));
    own.differences(trained).iter().all(|(key, _)| !is_environment(key)).then(|| folder.into())
}

fn check_owner(folder: &Path) -> Result<(), Refusal> {
    if is_run_folder(folder) {
        return Ok(());
    }
    let mut entries = fs::read_dir(folder).map_err(|error| unwritable(folder, error))?.flatten();
    match entries.find(|entry| entry.file_name() != "lost+found") {
        Some(entry) => refuse!(
            "{} is not a run's folder, and holds other files, such as {}\n  fix: name a new or empty folder with --out",
            folder.display(),
            entry.file_name().display()
        ),
        None => Ok(()),
    }
}

fn stored_config(folder: &Path) -> Result<Config, Refusal> {
    let path = folder.join("config.toml");
    let text =
        fs::read_to_string(&path).map_err(|error| Refusal(format!("cannot read {}: {error}", path.display())))?;
    Config::from_toml(&text, &path.display().to_string())
}

/// The stored config under the user's settings. Where and for how long to run is `asked` anew each time.
fn merged(folder: &Path, stored: &Config, settings: &Settings, asked: &Config) -> Result<Config, Refusal> {
    let Config { device, place, stop_after, out, .. } = asked.clone();
    let mut settings = settings.clone();
    // A later release may pick another preset for the same environment.
    if settings.text("preset") == Some("auto") {
        settings.remove("preset");
    }
    let config = Config {
        device,
        place,
        stop_after,
        out,
        init_from: stored.init_from.clone(),
        ..stored.settings().overlay(&settings).resolve()?
    };
    refuse_changes(folder, stored, &config)?;
    Ok(config)
}

fn refuse_changes(folder: &Path, old: &Config, new: &Config) -> Result<(), Refusal> {
    let is_fixed = |key: &str| !CHANGEABLE.contains(&key.split('.').next().unwrap_or(key));
    let fixed: Vec<String> =
        old.differences(new).into_iter().filter(|(key, _)| is_fixed(key)).map(|(_, text)| text).collect();
    if !fixed.is_empty() {
        let (folder, fixed) = (folder.display(), fixed.join("\n  "));
        refuse!(
            "the run in {folder} cannot be resumed with these changes:\n  {fixed}\n  fix: leave them out, or name another folder with --out"
        );
    }
    Ok(())
}

fn resumed_config(
    folder: &Path,
    settings: &Settings,
    asked: &Config,
    checkpoint: &Checkpoint,
) -> Result<Config, Refusal> {
    let (stored, mut settings) = (stored_config(folder)?, settings.clone());
    if checkpoint.state.policy.origin.rules == Rules::FIRST {
        settings = settings.by_first_rules(&stored);
    }
    let config = merged(folder, &stored, &settings, asked)?;
    // The user may have edited `config.toml` itself.
    let trained = Config::from_toml(&checkpoint.state.policy.config, "the checkpoint's config")?;
    refuse_changes(folder, &trained, &config)?;
    Ok(config)
}

/// A run that starts from a policy has that policy's network.
fn adopt_network(policy: &Policy, settings: &Settings, config: &mut Config) -> Result<(), Refusal> {
    let asked = config.clone();
    (config.network, config.normalize.observations) = (policy.network.settings.clone(), policy.observations.is_some());
    if let Some((_, text)) = config.differences(&asked).into_iter().find(|(key, _)| settings.has(key)) {
        refuse!(
            "--init-from takes the network from the policy, and this would change it: {text}\n  fix: leave that setting out"
        );
    }
    Ok(())
}
