//! Waiting for the user's callback.

use std::time::{Duration, Instant};

use troupe_common::say;

use super::{POLL, Run};
use crate::{Callback, Decisions};

const NOTICE: Duration = Duration::from_secs(30);

impl Run<'_> {
    /// `None` if a signal stops the run first.
    pub(super) fn call_back(
        &mut self,
        callback: &dyn Callback,
        metrics: &serde_json::Value,
        is_python: bool,
    ) -> Option<Decisions> {
        callback.start(metrics, is_python);
        let began = Instant::now();
        let mut notice = NOTICE;
        loop {
            let decisions = callback.decisions(POLL);
            if decisions.is_some() || self.resources.stop.get().is_some() {
                return decisions;
            }
            if began.elapsed() > notice {
                say::note(format_args!("waiting for the callback to return ({} s so far)", notice.as_secs()));
                notice *= 2;
            }
            self.recorder.refresh();
        }
    }
}
