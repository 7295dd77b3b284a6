//! Replacing files so that a crash leaves the old or the new.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use troupe_common::say;

/// The pauses before a failed write's second try, and its last.
pub(crate) const PAUSES: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(7)];

pub(crate) fn announce_retry(error: &anyhow::Error, pause: Duration) {
    say::warning(format_args!("{error:#}; it is tried again in {} s", pause.as_secs()));
}

/// Outlasts a disk that is full, or a file server that is away, for a few seconds.
pub fn retry<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    for pause in PAUSES {
        match write() {
            Err(error) => announce_retry(&error, pause),
            written => return written,
        }
        std::thread::sleep(pause);
    }
    write()
}

/// Some file systems cannot sync a directory, and have no need to.
fn sync_folder(folder: &Path) -> std::io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced,
    }
}

/// With `sync`, the new file also outlives a power cut.
pub fn replace(path: &Path, parts: &[&[u8]], sync: bool) -> Result<()> {
    replace_with_mode(path, parts, sync, 0o666)
}

/// Only its owner can read it.
pub(crate) fn replace_privately(path: &Path, parts: &[&[u8]], sync: bool) -> Result<()> {
    // One that a crash has left would keep its mode.
    let _ = fs::remove_file(path.with_added_extension("partial"));
    replace_with_mode(path, parts, sync, 0o600)
}

fn replace_with_mode(path: &Path, parts: &[&[u8]], sync: bool, mode: u32) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&partial)?;
        parts.iter().try_for_each(|part| file.write_all(part))?;
        if sync {
            file.sync_all()?;
        }
        fs::rename(&partial, path)?;
        path.parent().filter(|_| sync).map_or(Ok(()), sync_folder)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    replace(path, &[&serde_json::to_vec_pretty(value)?, b"\n"], false)
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}
