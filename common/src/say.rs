//! Lines for the user, on stderr, around a progress line that redraws itself.
//!
//! A failed write is ignored: stderr goes away with `mpiexec`, and the run must still clean up.

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

static ON_TERMINAL: AtomicBool = AtomicBool::new(false);
const CLEAR_LINE: &str = "\r\x1b[K";

/// Says that stderr ends on a terminal. A role cannot find that out: its stderr may be a launcher's pipe.
pub fn set_terminal(on: bool) {
    ON_TERMINAL.store(on, Ordering::Relaxed);
}

pub fn on_terminal() -> bool {
    ON_TERMINAL.load(Ordering::Relaxed)
}

/// One write, so that processes which share stderr do not cut each other's lines.
fn write(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn note(text: impl Display) {
    let clear = if on_terminal() { CLEAR_LINE } else { "" };
    write(&format!("{clear}{text}\n"));
}

pub fn warning(text: impl Display) {
    note(format_args!("warning: {text}"));
}

pub fn error(error: &anyhow::Error) {
    note(format_args!("error: {error:#}"));
}

/// A line that the next one replaces on a terminal, and a plain line elsewhere.
pub fn progress(text: impl Display) {
    if on_terminal() {
        // With wrapping off, a narrow terminal cuts the line and does not scroll.
        write(&format!("{CLEAR_LINE}\x1b[?7l{text}\x1b[?7h"));
    } else {
        note(text);
    }
}

/// A result, on stdout.
pub fn result(text: impl Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// `1 actor`, `3 actors`.
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// A size in decimal units, such as `1.5 GB`.
pub fn bytes(n: u64) -> String {
    bytesize::ByteSize(n).display().si().to_string()
}
