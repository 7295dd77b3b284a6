//! Checkpoints on a timer, written while the next update runs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use troupe_common::config;
use troupe_policy::Policies;

use crate::files::{PAUSES, announce_retry, retry};
use crate::folder::POLICY;
use crate::{Checkpoint, Folder};

pub struct Saver<'a> {
    folder: Folder,
    settings: &'a config::Checkpoint,
    on_saved: &'a dyn Fn(),
    writing: Option<JoinHandle<Result<()>>>,
    due: Instant,
    failures: usize,
}

impl<'a> Saver<'a> {
    pub fn new(folder: Folder, settings: &'a config::Checkpoint, on_saved: &'a dyn Fn()) -> Self {
        Self { folder, settings, on_saved, writing: None, due: Instant::now() + settings.every.0, failures: 0 }
    }

    /// Whether it is time for one, and the last is done. An error means that they keep failing.
    pub fn is_due(&mut self) -> Result<bool> {
        if let Some(done) = self.writing.take_if(|writing| writing.is_finished()) {
            match done.join().unwrap_or_else(|_| Err(anyhow!("its thread panicked"))) {
                Ok(()) => {
                    self.failures = 0;
                    (self.on_saved)();
                }
                Err(error) => {
                    self.failures += 1;
                    let Some(&pause) = PAUSES.get(self.failures - 1) else {
                        return Err(failure(error, "three checkpoints in a row have failed"));
                    };
                    announce_retry(&error, pause);
                    self.due = Instant::now() + pause;
                }
            }
        }
        Ok(self.writing.is_none() && Instant::now() >= self.due)
    }

    pub fn start(&mut self, checkpoint: Checkpoint) -> Result<()> {
        let folder = self.folder.clone();
        let keep = self.settings.keep;
        self.writing =
            Some(std::thread::Builder::new().name("checkpoint".into()).spawn(move || checkpoint.save(&folder, keep))?);
        self.due = Instant::now() + self.settings.every.0;
        Ok(())
    }

    /// Waits for the one being written. Its failure does not count, as the caller is about to write its own.
    fn settle(&mut self) {
        self.writing.take().map(JoinHandle::join);
    }

    /// Does `work`. If `is_urgent` comes to hold meanwhile, `whole` is saved at once on another thread, and `saved` is called.
    pub fn guarding<T>(
        &mut self,
        whole: &Checkpoint,
        is_urgent: impl Fn() -> bool + Sync,
        saved: impl FnOnce() + Send,
        work: impl FnOnce() -> T,
    ) -> T {
        let (working, done) = mpsc::channel::<()>();
        let (folder, keep, writing, is_urgent) = (&self.folder, self.settings.keep, &mut self.writing, &is_urgent);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while done.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
                    if is_urgent() {
                        writing.take().map(JoinHandle::join);
                        // If this fails, the checkpoint that follows the work says why.
                        return whole.save(folder, keep).map_or((), |()| saved());
                    }
                }
            });
            let result = work();
            drop(working);
            result
        })
    }

    /// With no checkpoint: for a callback that reads it, or for a run that has no state to resume from.
    pub fn save_policy_alone(&mut self, policy: &Policies) -> Result<()> {
        self.settle();
        retry(|| self.folder.write_policy(POLICY, policy))
    }

    pub fn save_last(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.settle();
        let save = || checkpoint.save(&self.folder, self.settings.keep);
        let saved = if self.failures > PAUSES.len() { save() } else { retry(save) };
        saved.map_err(|error| failure(error, "the last checkpoint failed"))
    }
}

fn failure(error: anyhow::Error, what: &str) -> anyhow::Error {
    anyhow!("{what}: {error:#}\n  fix: make room, then run the same command to go on from the last good one")
}
