//! The names in a run's folder, and its small files.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use troupe_common::config::Config;
use troupe_common::error::Refusal;
use troupe_common::origin::Origin;
use troupe_policy::Policies;

use crate::files::{read_json, replace, replace_privately, write_json};
use crate::{Placement, Summary};

pub(crate) const CONFIG: &str = "config.toml";
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const PLACEMENT: &str = "placement.json";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const POLICY: &str = "policy.safetensors";
pub(crate) const BEST: &str = "best.safetensors";
pub(crate) const DISCARDED_BEST: &str = "discarded-best.safetensors";
pub(crate) const SAVED: &str = "saved";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
/// In the checkpoints' folder.
pub(crate) const REPLAY: &str = "replay";
pub(crate) const SEAL: &str = "seal";
/// It also marks the folder as a run's.
pub(crate) const LOCK: &str = "troupe.lock";

/// The path of the run that this process writes, and the lock file that it holds there.
static FOLLOWED: OnceLock<(PathBuf, File)> = OnceLock::new();

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder(pub PathBuf);

impl std::fmt::Display for Folder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path().display().fmt(f)
    }
}

impl Folder {
    /// The run whose own config this file is.
    pub fn of_config(file: &Path) -> Option<Self> {
        let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Some(Self(parent.into())).filter(|folder| file.ends_with(CONFIG) && folder.is_a_runs())
    }

    /// From now on this process finds the folder by its open lock file, so a run goes on whole when its folder is renamed.
    pub fn follow(&self, lock: File) {
        FOLLOWED.get_or_init(|| (self.0.clone(), lock));
    }

    /// Where it is now.
    pub fn path(&self) -> PathBuf {
        let moved = || {
            let (_, lock) = FOLLOWED.get().filter(|(path, _)| *path == self.0)?;
            let held = lock.metadata().ok()?;
            let is_there =
                |file: &Path| file.metadata().is_ok_and(|own| (own.dev(), own.ino()) == (held.dev(), held.ino()));
            let now = (!is_there(&self.0.join(LOCK)))
                .then(|| fs::read_link(format!("/proc/self/fd/{}", lock.as_raw_fd())))?;
            Some(now.ok().filter(|file| is_there(file))?.parent()?.to_owned())
        };
        moved().unwrap_or_else(|| self.0.clone())
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.file(name).exists()
    }

    pub fn is_a_runs(&self) -> bool {
        self.has(LOCK) || [PLACEMENT, CONFIG, SUMMARY].into_iter().all(|name| self.has(name))
    }

    /// Whether any update was ever trained in it.
    pub fn has_work(&self) -> bool {
        self.has(CHECKPOINTS) || fs::metadata(self.file(METRICS)).is_ok_and(|metrics| metrics.len() > 0)
    }

    pub(crate) fn unwritable(&self, error: std::io::Error) -> Refusal {
        Refusal(format!("cannot write to the folder {self}: {error}\n  fix: name one that you may write to with --out"))
    }

    pub fn config(&self) -> Result<Config, Refusal> {
        let path = self.file(CONFIG);
        let text =
            fs::read_to_string(&path).map_err(|error| Refusal(format!("cannot read {}: {error}", path.display())))?;
        Config::from_toml(&text, &path.display().to_string())
    }

    pub fn write_config(&self, config: &Config) -> Result<()> {
        let text = config.to_toml();
        // As it will be read back.
        self.seal_config(&Config::from_toml(&text, CONFIG)?)?;
        let write = if config.has_secrets() { replace_privately } else { replace };
        write(&self.file(CONFIG), &[text.as_bytes()], true)
    }

    /// What its newest policy says of the run's code and history or, where only the small files were copied, its summary.
    pub fn origin(&self) -> Origin {
        let of_summary = || {
            let Summary { code, changes, waived, .. } = self.summary().unwrap_or_default();
            let mut origin = Origin { changes, waived, ..Origin::default() };
            origin.details.sources = code;
            origin
        };
        File::open(self.file(POLICY)).ok().and_then(|file| Policies::read_origin(file).ok()).unwrap_or_else(of_summary)
    }

    pub fn summary(&self) -> Result<Summary> {
        read_json(&self.file(SUMMARY))
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        write_json(&self.file(SUMMARY), summary)
    }

    /// On a full disk, only the old file's own blocks have room for the new one.
    pub fn write_last_summary(&self, summary: &Summary) -> Result<()> {
        self.write_summary(summary)
            .or_else(|error| fs::write(self.file(SUMMARY), serde_json::to_vec(summary)?).map_err(|_| error))
    }

    /// For an actor that is not troupe's own to trust.
    pub fn write_authority(&self, pem: &str) -> Result<()> {
        replace(&self.file("authority.pem"), &[pem.as_bytes()], false)
    }

    pub fn placement(&self) -> Result<Placement> {
        read_json(&self.file(PLACEMENT))
    }

    pub fn write_placement(&self, placement: &Placement) -> Result<()> {
        write_json(&self.file(PLACEMENT), placement)
    }

    /// One line of JSON for each logged update.
    pub fn metrics_file(&self) -> PathBuf {
        self.file(METRICS)
    }
}

/// What a learner writes first, as it was before. A run that is refused for its spaces must change nothing.
pub struct Undo {
    folder: Folder,
    before: Vec<(PathBuf, Vec<u8>)>,
}

impl Undo {
    pub fn new(folder: &Folder, is_resumed: bool) -> Self {
        let paths = [CONFIG, SUMMARY, PLACEMENT].map(|name| folder.file(name)).into_iter().filter(|_| is_resumed);
        Self {
            folder: folder.clone(),
            before: paths.filter_map(|path| fs::read(&path).ok().map(|bytes| (path, bytes))).collect(),
        }
    }

    pub fn roll_back(self) -> Result<()> {
        if self.before.is_empty() && !self.folder.has_work() {
            // Or the next command would start from these settings.
            fs::remove_file(self.folder.file(CONFIG))?;
        }
        self.before.iter().try_for_each(|(path, bytes)| {
            let is_private = path.metadata().is_ok_and(|own| own.mode() & 0o077 == 0);
            let write = if is_private { replace_privately } else { replace };
            write(path, &[bytes], true)
        })
    }
}
