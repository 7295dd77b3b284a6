//! Lines for the user, on stderr, around a progress line that redraws itself.
//!
//! A failed write to stderr is ignored: stderr goes away with `mpiexec`, and the run must still clean up.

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

/// A result, on stdout. One that cannot be written is a failure.
pub fn result(text: impl Display) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout();
    let written = writeln!(stdout, "{text}").and_then(|()| stdout.flush());
    written.map_err(|error| {
        anyhow::anyhow!("cannot write the result to stdout: {error}\n  fix: send it somewhere with room")
    })
}

/// A return or another measured number, with two decimals or, if it is small or huge, three significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 | 0.1..1e12 => format!("{value:.2}"),
        size @ 1e-5..0.1 => format!("{value:.*}", (2.0 - size.log10().floor()) as usize),
        _ => format!("{value:.2e}"),
    }
}

/// The first few, and a count of the rest.
pub fn some_of(items: &[String]) -> String {
    match items.split_at_checked(4) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {}", first.join(", "), count(rest.len(), "other")),
        _ => items.join(", "),
    }
}

/// `1 actor`, `3 actors`.
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// A size in decimal units, such as `1.5 GB`.
pub fn bytes(n: u64) -> String {
    bytesize::ByteSize(n).display().si().to_string()
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_number_but_zero_is_shown_as_zero() {
        let shown = [0.0, 476.666, -0.96, 0.05, 1.234e-4, -3e-9, 1e30].map(super::number);
        assert_eq!(shown, ["0.00", "476.67", "-0.96", "0.0500", "0.000123", "-3.00e-9", "1.00e30"]);
    }
}
