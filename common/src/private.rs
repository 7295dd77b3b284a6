//! The secrets that troupe makes for its user, in files that only that user can read.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

/// The file of the token that a learner and its actors share when they are given none.
pub const TOKEN: &str = "token";
/// The file of the key that marks a run's folder as this user's.
pub const SEAL_KEY: &str = "key";
pub const FIX: &str = "set XDG_STATE_HOME to a folder that you may write to, and that lasts";

pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("Linux has random numbers");
    random.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn path(name: &str) -> PathBuf {
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    named.unwrap_or_else(|| std::env::home_dir().unwrap_or("/".into()).join(".local/state")).join("troupe").join(name)
}

/// It is made at its first use. Processes that make it at once all get the same.
pub fn secret(name: &str) -> io::Result<String> {
    let path = path(name);
    let read_or_make = || {
        if !path.exists() {
            let folder = path.parent().expect("it is in troupe's folder");
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", random_hex(32)).and_then(|()| file.as_file().sync_all())?;
            match file.persist_noclobber(&path) {
                Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => return Err(failure.error),
                _ => {}
            }
        }
        let text = fs::read_to_string(&path)?;
        Some(text.trim().to_owned()).filter(|secret| !secret.is_empty()).ok_or(io::Error::other("it is empty"))
    };
    read_or_make().map_err(|error| io::Error::new(error.kind(), format!("cannot use {}: {error}", path.display())))
}
