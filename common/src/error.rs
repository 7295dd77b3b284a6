//! The one distinction between errors that users' scripts see: refused (exit 2) or failed (exit 1).

use std::fmt;

use serde::{Deserialize, Serialize};

/// An error found before any work was done. Its text names the cause and, after `fix:`, the cure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal(pub String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

impl Refusal {
    /// Any error as a refusal, with the text of all its causes.
    pub fn of(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }

    pub fn cause_and_fix(&self) -> (&str, &str) {
        self.0.split_once("\n  fix: ").unwrap_or((&self.0, ""))
    }
}

/// A [`Refusal`] from format arguments, converted to the error type at hand.
#[macro_export]
macro_rules! refusal {
    ($($text:tt)*) => { ::core::convert::From::from($crate::error::Refusal(format!($($text)*))) };
}

/// Returns early with a [`Refusal`].
#[macro_export]
macro_rules! refuse {
    ($($text:tt)*) => { return Err($crate::refusal!($($text)*)) };
}

/// The process's exit status for an error.
pub fn exit_status(error: &anyhow::Error) -> u8 {
    if error.is::<Refusal>() { 2 } else { 1 }
}

/// The fix for an error that comes from this process's limits, and not from what it was trying to do.
pub fn shortage(error: &std::io::Error) -> Option<&'static str> {
    match error.raw_os_error()? {
        libc::EMFILE | libc::ENFILE => Some(
            "no file descriptors are left: raise `ulimit -n`, or with rollout.isolate spread --envs over more actors",
        ),
        libc::EAGAIN => Some("no more processes may be started: raise `ulimit -u`, or lower --envs"),
        libc::ENOMEM => Some("there is no memory left: free some, or lower --envs"),
        _ => None,
    }
}

/// The message for a temporary file or folder that could not be made.
pub fn no_temporary_file(error: &std::io::Error) -> String {
    let fix = shortage(error).unwrap_or("set TMPDIR to a folder that you may write to, and that has room");
    format!("cannot make a temporary file in {}: {error}\n  fix: {fix}", std::env::temp_dir().display())
}

/// The candidate that `typed` most resembles, if any is close.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let likeness = |known: &str| strsim::normalized_damerau_levenshtein(&typed, &known.to_lowercase());
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|best| likeness(best) >= 0.6)
}
