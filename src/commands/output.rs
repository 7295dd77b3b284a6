//! Files that the user names for a command's result.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;
use troupe_common::error::Refusal;

fn unwritable(path: &Path, error: std::io::Error) -> Refusal {
    let cause = match error.kind() {
        ErrorKind::NotFound => "its folder does not exist".into(),
        kind => kind.to_string(),
    };
    Refusal(format!(
        "cannot write {}: {cause}\n  fix: name a file in a folder that you may write to, and that has room",
        path.display()
    ))
}

/// A file to fill and then rename to `path`, so that a failure spoils nothing that was there.
pub fn beside(path: &Path) -> Result<NamedTempFile, Refusal> {
    let mut builder = tempfile::Builder::new();
    builder
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(path))
        .map_err(|error| unwritable(path, error))
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<(), Refusal> {
    // Renaming would replace a device such as /dev/stdout.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) || path.is_symlink() {
        return std::fs::write(path, bytes).map_err(|error| unwritable(path, error));
    }
    let mut partial = beside(path)?;
    partial
        .write_all(bytes)
        .and_then(|()| partial.as_file().sync_all())
        .and_then(|()| Ok(partial.persist(path).map(drop)?))
        .map_err(|error| unwritable(path, error))
}
