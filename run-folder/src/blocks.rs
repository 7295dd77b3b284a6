//! A replay buffer's full blocks, which checkpoints share. Each is a file that is named by its SHA-256.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use troupe_common::error::Refusal;
use troupe_common::parts::{Block, Parts};

use crate::Folder;
use crate::checkpoint::read_part;
use crate::files::replace;
use crate::folder::{CHECKPOINTS, REPLAY};

/// The part of a checkpoint that names its blocks.
const PART: &str = "blocks";
/// The ending of the files in which release 0.1 listed them again.
const STORED_LIST: &str = ".blocks";

type Sums = BTreeMap<String, Vec<String>>;

fn directory(folder: &Folder) -> PathBuf {
    folder.file(CHECKPOINTS).join(REPLAY)
}

/// Adds the part that names its blocks, if it has any.
pub(crate) fn list(parts: &mut Parts) -> Result<()> {
    let sums = parts.blocks.iter().map(|(name, blocks)| (name, blocks.iter().map(|own| own.sum()).collect()));
    let sums: BTreeMap<_, Vec<&str>> = sums.collect();
    if !sums.is_empty() {
        parts.put(PART, serde_json::to_vec(&sums)?);
    }
    Ok(())
}

/// Writes those that are new. The checkpoint itself must come after.
pub(crate) fn write(folder: &Folder, parts: &Parts) -> Result<()> {
    if parts.blocks.is_empty() {
        return Ok(());
    }
    let directory = directory(folder);
    fs::create_dir_all(&directory).with_context(|| format!("cannot make {}", directory.display()))?;
    for block in parts.blocks.values().flatten() {
        let file = directory.join(block.sum());
        if !file.metadata().is_ok_and(|own| own.len() == block.bytes.len() as u64) {
            replace(&file, &[&block.bytes], true)?;
        }
    }
    Ok(())
}

/// Removes the blocks that none of these checkpoints needs. While one of them cannot be read, all stay.
pub(crate) fn sweep(folder: &Folder, checkpoints: &[(u64, PathBuf)]) -> Result<()> {
    let Ok(entries) = fs::read_dir(directory(folder)) else { return Ok(()) };
    let mut needed = HashSet::new();
    for (_, file) in checkpoints {
        let read = || anyhow::Ok(read_part(file, PART)?.map(|part| serde_json::from_slice::<Sums>(&part)).transpose()?);
        let Ok(sums) = read() else { return Ok(()) };
        needed.extend(sums.into_iter().flat_map(Sums::into_values).flatten().map(|sum| directory(folder).join(sum)));
    }
    let is_ours = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(".partial");
        name.ends_with(STORED_LIST) && name.starts_with("update-")
            || name.len() == 64 && name.bytes().all(|own| own.is_ascii_hexdigit())
    };
    let mut unused = entries.flatten().map(|entry| entry.path()).filter(|file| is_ours(file) && !needed.contains(file));
    unused.try_for_each(fs::remove_file).context("cannot remove an old part of the replay buffer")
}

/// Fills in the blocks that a checkpoint's parts name.
pub(crate) fn read(folder: &Folder, parts: &mut Parts) -> Result<()> {
    let Some(sums) = parts.named.get(PART) else { return Ok(()) };
    for (name, sums) in serde_json::from_slice::<Sums>(sums)? {
        let read = |sum: &String| {
            let file = directory(folder).join(sum);
            let checked = || {
                let block = Block::new(fs::read(&file)?);
                ensure!(block.sum() == sum, "it does not match its checksum");
                Ok(block)
            };
            checked().map_err(|error| {
                Refusal(format!(
                    "cannot read {}, a part of the replay buffer: {error}\n  \
                     fix: restore it, or resume with an empty buffer by --set replay.save=false",
                    file.display()
                ))
            })
        };
        parts.blocks.insert(name, sums.iter().map(read).collect::<Result<_, _>>()?);
    }
    Ok(())
}
