//! Waiting for the user's callback.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::libc::SIGUSR1;
use troupe_common::say;

use super::{POLL, Run};
use crate::{Answer, Callback, Decisions};

const NOTICE: Duration = Duration::from_secs(30);
/// How long a callback has once a signal has come that may soon be followed by SIGKILL.
const LAST_CHANCE: Duration = Duration::from_millis(100);

impl Run<'_> {
    /// `None` if it does not finish: it raises, or a signal stops the run first.
    pub(super) fn call_back(
        &mut self,
        callback: &dyn Callback,
        metrics: &serde_json::Value,
        is_python: bool,
        mut write_policy: impl FnMut() -> Result<()>,
        mut values: impl FnMut() -> Result<serde_json::Value>,
    ) -> Result<Option<Decisions>> {
        callback.start(metrics, is_python);
        let began = Instant::now();
        let mut notice = NOTICE;
        loop {
            match callback.answer(POLL) {
                Some(Answer::Decided(decisions)) => return Ok(Some(decisions)),
                Some(Answer::Interrupted) => return Ok(None),
                Some(Answer::Policy) => write_policy().map(|()| callback.say_policy_is_written())?,
                Some(Answer::Values) => callback.show_values(&values()?),
                None if is_urgent(self.resources.stop.get()) && began.elapsed() > LAST_CHANCE => return Ok(None),
                None => {}
            }
            if began.elapsed() > notice {
                say::note(format_args!("waiting for the callback to return ({} s so far)", notice.as_secs()));
                notice *= 2;
            }
            self.recorder.refresh();
        }
    }
}

/// Launchers forward SIGUSR1 with no deadline.
pub(super) fn is_urgent(signal: Option<u8>) -> bool {
    signal.is_some_and(|signal| i32::from(signal) != SIGUSR1)
}
