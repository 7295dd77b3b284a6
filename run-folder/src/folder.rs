//! The names in a run's folder, and its small files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use troupe_common::config::Config;
use troupe_common::error::Refusal;

use crate::files::{read_json, replace, write_json};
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
/// It also marks the folder as a run's.
pub(crate) const LOCK: &str = "troupe.lock";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder(pub PathBuf);

impl std::fmt::Display for Folder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.display().fmt(f)
    }
}

impl Folder {
    /// The run whose own config this file is.
    pub fn of_config(file: &Path) -> Option<Self> {
        let parent = file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Some(Self(parent.into())).filter(|folder| file.ends_with(CONFIG) && folder.is_a_runs())
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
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
        replace(&self.file(CONFIG), &[config.to_toml().as_bytes()], true)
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
        self.before.iter().try_for_each(|(path, bytes)| replace(path, &[bytes], true))
    }
}
