//! Checkpoints on a timer, written while the next update runs.

use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use troupe_common::{config, say};

use super::checkpoint::Checkpoint;

const MOST_FAILURES: u32 = 3;
const RETRY: Duration = Duration::from_secs(10);

pub struct Saver<'a> {
    folder: PathBuf,
    settings: &'a config::Checkpoint,
    on_saved: &'a dyn Fn(),
    writing: Option<JoinHandle<Result<()>>>,
    due: Instant,
    failures: u32,
}

impl<'a> Saver<'a> {
    pub fn new(folder: PathBuf, settings: &'a config::Checkpoint, on_saved: &'a dyn Fn()) -> Self {
        Self { folder, settings, on_saved, writing: None, due: Instant::now() + settings.every.0, failures: 0 }
    }

    /// Starts writing one if it is time and the last is done. An error means that they keep failing.
    pub fn poll(&mut self, make: impl FnOnce() -> Result<Checkpoint>) -> Result<()> {
        if let Some(done) = self.writing.take_if(|writing| writing.is_finished()) {
            match done.join().unwrap_or_else(|_| Err(anyhow!("its thread panicked"))) {
                Ok(()) => {
                    self.failures = 0;
                    (self.on_saved)();
                }
                Err(error) if self.failures + 1 == MOST_FAILURES => {
                    return Err(failure(error, "three checkpoints in a row have failed"));
                }
                Err(error) => {
                    say::warning(format_args!("a checkpoint failed, and is tried again: {error:#}"));
                    (self.failures, self.due) = (self.failures + 1, self.due.min(Instant::now() + RETRY));
                }
            }
        }
        if self.writing.is_none() && Instant::now() >= self.due {
            let (checkpoint, folder, keep) = (make()?, self.folder.clone(), self.settings.keep);
            self.writing = Some(
                std::thread::Builder::new().name("checkpoint".into()).spawn(move || checkpoint.save(&folder, keep))?,
            );
            self.due = Instant::now() + self.settings.every.0;
        }
        Ok(())
    }

    /// Waits for the one being written. Its failure does not count, as the caller is about to write its own.
    pub fn settle(&mut self) {
        self.writing.take().map(JoinHandle::join);
    }

    pub fn save_last(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.settle();
        checkpoint.save(&self.folder, self.settings.keep).map_err(|error| failure(error, "the last checkpoint failed"))
    }
}

fn failure(error: anyhow::Error, what: &str) -> anyhow::Error {
    anyhow!("{what}: {error:#}\n  fix: make room, then run the same command to go on from the last good one")
}
