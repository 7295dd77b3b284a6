//! Which folder a run gets, and with which config: a new one, or that of the run which it resumes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use troupe_common::config::{Config, Settings, is_among};
use troupe_common::error::Refusal;
use troupe_common::origin::Rules;
use troupe_common::{refuse, say};
use troupe_policy::{Blueprint, Head, Policies, Policy};

use crate::folder::{CONFIG, POLICY};
use crate::{Checkpoint, Folder, Summary, lock, open_policy, run_folder_of};

/// Keys and tables that a resume may change.
const CHANGEABLE: [&str; 18] = [
    "steps",
    "rollout.oversubscribe",
    "save",
    "data",
    "curriculum",
    "self_play",
    "train",
    "eval",
    "log",
    "checkpoint",
    "timeout",
    "device",
    "place",
    "stop_after",
    "stop_at_return",
    "out",
    "replay",
    "explore",
];

/// After cloning: the most updates of a warm-up, and `train.target_kl`.
const WARMUP_UPDATES: u64 = 20;
const CLONES_KL: f64 = 0.01;

/// Keys and tables that would have left a finished run as it is.
const OF_NO_CONSEQUENCE: [&str; 9] = [
    "rollout.oversubscribe",
    "steps",
    "stop_at_return",
    "stop_after",
    "out",
    "device",
    "place",
    "timeout",
    "checkpoint",
];

pub struct Claim {
    pub folder: Folder,
    pub config: Config,
    /// Held until every copy of it is closed, so it dies with its holders.
    pub lock: File,
    /// The summary of a run that has nothing left to do.
    pub done: Option<Summary>,
}

/// Takes the run's folder, and changes nothing in one that holds a run. `asked` is what the settings resolve to.
pub fn claim(settings: &Settings, asked: &Config, blueprints: &[Blueprint]) -> Result<Claim, Refusal> {
    let mut config = asked.clone();
    let mut lock = None;
    if let Some(folder) = asked.out.clone().filter(|folder| folder.is_dir()).map(Folder) {
        check_owner(&folder)?;
        let held = lock::take(&folder)?;
        if let Some(checkpoint) = Checkpoint::newest(&folder, blueprints)?.0 {
            let config = resumed_config(&folder, settings, asked, &checkpoint)?;
            let done = done(&folder, &config, &checkpoint.policies)?;
            return Ok(Claim { folder, config, lock: held, done });
        }
        config = restarted_config(&folder, settings, asked)?;
        lock = Some(held);
    }
    if adopt(settings, &mut config, blueprints)? {
        let kl = config.train.target_kl.map_or("none".into(), |kl| kl.to_string());
        say::note(format_args!(
            "the policy was cloned, so only its critic learns for the first {} steps (train.warmup), and train.target_kl is {kl}",
            config.train.warmup
        ));
    }
    let folder = match config.out.clone().map(Folder) {
        Some(folder) => fs::create_dir_all(&folder.0).map_err(|error| folder.unwritable(error)).map(|()| folder)?,
        None => new_folder(&config.env)?,
    };
    let lock = lock.map_or_else(|| lock::take(&folder), Ok)?;
    Ok(Claim { folder, config, lock, done: None })
}

/// The config that [`claim`] would give, with nothing locked, written or said.
pub fn foresee(settings: &Settings, asked: &Config, blueprints: &[Blueprint]) -> Result<Config, Refusal> {
    if let Some(folder) = asked.out.clone().filter(|folder| folder.is_dir()).map(Folder) {
        check_owner(&folder)?;
        if folder.has_work() {
            return merged(&folder, &folder.config()?, settings, asked);
        }
    }
    let mut config = asked.clone();
    adopt(settings, &mut config, blueprints).map(|_| config)
}

/// Takes over what `init_from` decides, and says whether that is a cloned policy which is to learn from rewards.
fn adopt(settings: &Settings, config: &mut Config, blueprints: &[Blueprint]) -> Result<bool, Refusal> {
    let Some(source) = &config.init_from else { return Ok(false) };
    let (policies, file) = open_policy(source, blueprints)?;
    adopt_network(policies.first(), settings, config)?;
    adopt_encoder(policies.first(), &file, settings, config)?;
    let trained = Config::from_toml(&policies.first().config, "the policy's config")?;
    let is_clone = trained.clones() && !config.clones();
    if config.policies.is_empty() {
        config.policies = trained.policies;
    }
    if is_clone {
        spare_clone(settings, config);
    }
    Ok(is_clone)
}

/// Whether the run in `folder` has nothing left to do. If so, it names the settings that would have changed it.
pub fn is_done(folder: &Folder, config: &Config) -> bool {
    let is_done = folder.summary().is_ok_and(|summary| summary.is_done(config));
    let changes = folder.config().ok().filter(|_| is_done).map(|stored| stored.differences(config)).unwrap_or_default();
    let matters = |key: &str| !is_among(&OF_NO_CONSEQUENCE, key);
    let changes: Vec<String> = changes.into_iter().filter(|(key, _)| matters(key)).map(|(_, text)| text).collect();
    if !changes.is_empty() {
        say::warning(format_args!(
            "the run in {folder} has ended, so this is not applied: {}\n  fix: name another folder with --out, or raise --steps",
            changes.join("; ")
        ));
    }
    is_done
}

/// The summary of a run that has nothing left to do.
fn done(folder: &Folder, config: &Config, policy: &Policies) -> Result<Option<Summary>, Refusal> {
    let done = folder.summary().ok().filter(|_| is_done(folder, config));
    if done.is_some() && !folder.has(POLICY) {
        folder.write_policy(POLICY, policy).map_err(Refusal::of)?;
        say::note(format_args!(
            "{} was missing, and is restored from the last checkpoint",
            folder.file(POLICY).display()
        ));
    }
    Ok(done)
}

/// For a folder with no checkpoint.
fn restarted_config(folder: &Folder, settings: &Settings, asked: &Config) -> Result<Config, Refusal> {
    if folder.has(POLICY) {
        refuse!(
            "{folder} holds a policy and no checkpoint, so it cannot be resumed\n  fix: use --init-from {folder} with another --out"
        );
    }
    if folder.has_work() {
        let stored = folder.config()?;
        let init_from = asked.init_from.clone().or(stored.init_from.clone());
        let config = Config { init_from, ..merged(folder, &stored, settings, asked)? };
        say::note(format_args!("the run in {folder} ended before its first checkpoint, so it starts again"));
        Ok(config)
    } else if folder.has(CONFIG) && !settings.has("env") {
        // Nothing was trained, so anything may change.
        let Config { device, place, stop_after, out, .. } = asked.clone();
        Ok(Config { device, place, stop_after, out, ..folder.config()?.settings().overlay(settings).resolve()? })
    } else {
        Ok(asked.clone())
    }
}

fn new_folder(env: &str) -> Result<Folder, Refusal> {
    let id = env.rsplit([':', '/']).next().unwrap_or(env).trim_matches(['<', '>']).chars().take(60);
    let name: String = id.map(|c| if c.is_alphanumeric() || "-_.".contains(c) { c } else { '_' }).collect();
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':', 'Z'], "").replace('T', "-");
    fs::create_dir_all("runs").map_err(|error| Folder("runs".into()).unwritable(error))?;
    let mut folder = Path::new("runs").join(format!("{name}-{time}"));
    for number in 2.. {
        match fs::create_dir(&folder) {
            Ok(()) => break,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                folder.set_file_name(format!("{name}-{time}-{number}"))
            }
            Err(error) => return Err(Folder(folder).unwritable(error)),
        }
    }
    Ok(Folder(folder))
}

fn check_owner(folder: &Folder) -> Result<(), Refusal> {
    if folder.is_a_runs() {
        return Ok(());
    }
    let mut entries = fs::read_dir(&folder.0).map_err(|error| folder.unwritable(error))?.flatten();
    match entries.find(|entry| entry.file_name() != "lost+found") {
        Some(entry) => refuse!(
            "{folder} is not a run's folder, and holds other files, such as {}\n  fix: name a new or empty folder with --out",
            entry.file_name().display()
        ),
        None => Ok(()),
    }
}

/// The stored config under the user's settings. Where and for how long to run is `asked` anew each time.
fn merged(folder: &Folder, stored: &Config, settings: &Settings, asked: &Config) -> Result<Config, Refusal> {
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

fn refuse_changes(folder: &Folder, old: &Config, new: &Config) -> Result<(), Refusal> {
    let is_fixed = |key: &str| matches!(key, "replay.n_step" | "self_play.pool") || !is_among(&CHANGEABLE, key);
    let fixed: Vec<String> =
        old.differences(new).into_iter().filter(|(key, _)| is_fixed(key)).map(|(_, text)| text).collect();
    if !fixed.is_empty() {
        let fixed = fixed.join("\n  ");
        refuse!(
            "the run in {folder} cannot be resumed with these changes:\n  {fixed}\n  fix: leave them out, or name another folder with --out"
        );
    }
    Ok(())
}

fn resumed_config(
    folder: &Folder,
    settings: &Settings,
    asked: &Config,
    checkpoint: &Checkpoint,
) -> Result<Config, Refusal> {
    let stored = folder.config()?;
    let mut settings = settings.clone();
    if checkpoint.policies.first().origin.rules == Rules::FIRST {
        settings = settings.by_first_rules(&stored);
    }
    let config = merged(folder, &stored, &settings, asked)?;
    // The user may have edited `config.toml` itself.
    let trained = Config::from_toml(&checkpoint.policies.first().config, "the checkpoint's config")?;
    refuse_changes(folder, &trained, &config)?;
    for what in stored.code.changes(&config.code) {
        say::warning(format_args!(
            "the script's {what}, or a value that it uses, has changed since the run in {folder} was last trained\n  \
             fix: if this is meant to be a new run, give it another `out`"
        ));
    }
    if let Some(source) = &asked.init_from {
        say::note(format_args!(
            "--init-from {} is not used: {folder} holds a run, which goes on from its own checkpoint",
            source.display()
        ));
    }
    Ok(config)
}

/// A run that starts from a policy has that policy's network.
fn adopt_network(policy: &Policy, settings: &Settings, config: &mut Config) -> Result<(), Refusal> {
    let trained_by = policy.network.head.algorithm();
    if trained_by != Head::of(config).algorithm() {
        refuse!(
            "--init-from names a policy for {}, which {} cannot train\n  fix: use --algo {trained_by}",
            trained_by.to_uppercase(),
            config.algo
        );
    }
    let asked = config.clone();
    (config.network, config.normalize.observations) = (policy.network.settings.clone(), policy.observations.is_some());
    if let Some((_, text)) = config.differences(&asked).into_iter().find(|(key, _)| settings.has(key)) {
        refuse!(
            "--init-from takes the network from the policy, and this would change it: {text}\n  fix: leave that setting out"
        );
    }
    Ok(())
}

/// A cloned policy comes with a critic that knows nothing, whose advantages would undo it.
fn spare_clone(settings: &Settings, config: &mut Config) {
    let batch = config.batch_steps() as u64;
    if !settings.has("train.warmup") && config.network.custom.is_none() {
        config.train.warmup = (config.updates() / 10).clamp(1, WARMUP_UPDATES) * batch;
    }
    if !settings.has("train.target_kl") {
        config.train.target_kl = Some(CLONES_KL);
    }
}

/// An encoder is code, so it is taken only from a run's folder, or from the user.
fn adopt_encoder(policy: &Policy, file: &Path, settings: &Settings, config: &mut Config) -> Result<(), Refusal> {
    let Some(name) = config.network.encoder.as_ref().filter(|_| !settings.has("network.encoder")) else {
        return Ok(());
    };
    let Some(folder) = run_folder_of(file, &Config::from_toml(&policy.config, "the policy's config")?) else {
        refuse!(
            "{} is outside its run's folder, and asks to run the encoder {name:?}\n  \
             fix: if you trust it, set network.encoder to that yourself",
            file.display()
        )
    };
    config.code.encoder = folder.config()?.code.encoder;
    Ok(())
}
