//! A run's folder: claiming it, and replacing its files so that a crash leaves the old or the new.

pub mod checkpoint;
mod events;
mod folder;
mod saver;
mod series;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::folder::{Claim, claim, has_work, is_locked};
pub use self::saver::Saver;
pub use self::series::Series;

/// With `sync`, the new file also outlives a power cut.
pub fn replace(path: &Path, parts: &[&[u8]], sync: bool) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let write = || {
        let mut file = File::create(&partial)?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        if sync {
            file.sync_all()?;
        }
        fs::rename(&partial, path)?;
        path.parent().filter(|_| sync).map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    replace(path, &[&serde_json::to_vec_pretty(value)?, b"\n"], false)
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
