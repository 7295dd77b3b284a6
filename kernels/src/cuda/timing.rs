//! The time that each kernel takes, in the file that `TROUPE_KERNEL_TIMES` names.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result};
use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUevent_flags;

use super::api::Failure;
use super::card::{Card, Stream};

#[derive(Default)]
struct Times {
    /// A name, and the events before and after its launch.
    unread: Vec<(String, CudaEvent, CudaEvent)>,
    /// Launches and milliseconds.
    sums: BTreeMap<String, (u64, f64)>,
}

pub(super) struct Timer {
    file: PathBuf,
    times: Mutex<Times>,
}

impl Timer {
    pub fn if_asked_for() -> Option<Self> {
        let file = std::env::var_os("TROUPE_KERNEL_TIMES").filter(|file| !file.is_empty())?;
        Some(Self { file: file.into(), times: Mutex::default() })
    }

    pub fn restart(&self) {
        *self.times.lock().expect("no holder panics") = Times::default();
    }

    /// Waits for the launches so far, and writes a line for each name: that, its launches and their milliseconds.
    pub fn write(&self) -> Result<()> {
        let Times { unread, sums } = &mut *self.times.lock().expect("no holder panics");
        for (name, before, after) in unread.drain(..) {
            let (launches, milliseconds) = sums.entry(name).or_default();
            *launches += 1;
            *milliseconds += f64::from(before.elapsed_ms(&after).map_err(Failure::from)?);
        }
        let lines: String =
            sums.iter().map(|(name, (launches, time))| format!("{name}\t{launches}\t{time}\n")).collect();
        std::fs::write(&self.file, lines)
            .with_context(|| format!("cannot write {} (TROUPE_KERNEL_TIMES)", self.file.display()))
    }
}

impl Card {
    /// Calls `launch`, which puts one kernel or product on the work's stream.
    pub fn timed(
        &self,
        name: impl FnOnce() -> String,
        launch: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let Some(timer) = &self.timer else { return launch() };
        let mark = || self.stream(Stream::Work).record_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC));
        let (before, (), after) = (mark()?, launch()?, mark()?);
        timer.times.lock().expect("no holder panics").unread.push((name(), before, after));
        Ok(())
    }
}
