//! What the dispatcher tells the main thread, the user and the run's status.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use anyhow::Result;
use troupe_common::say;
use troupe_runs::Status;

use super::News;

const MOST_TEXTS: usize = 100;

pub struct Messenger {
    news: mpsc::Sender<Result<News>>,
    status: Arc<Mutex<Status>>,
    has_failed: bool,
    shown: BTreeSet<String>,
}

impl Messenger {
    pub fn new(news: mpsc::Sender<Result<News>>, status: Arc<Mutex<Status>>) -> Self {
        Self { news, status, has_failed: false, shown: BTreeSet::new() }
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().expect("no holder panics")
    }

    pub fn tell(&self, news: News) {
        // A main thread that no longer listens is about to say that the run is over.
        let _ = self.news.send(Ok(news));
    }

    /// Ends the run. Only the first error counts.
    pub fn fail(&mut self, error: anyhow::Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let _ = self.news.send(Err(error));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Whether this text is to be shown, which it is once, and only among the first hundred.
    pub fn is_new(&mut self, text: &str) -> bool {
        self.shown.len() < MOST_TEXTS && self.shown.insert(text.into())
    }

    /// For a text that an actor may have written.
    pub fn warn_once(&mut self, text: &str) {
        let text: String = text.chars().filter(|&c| c == '\n' || !c.is_control()).take(2000).collect();
        if self.is_new(&text) {
            say::warning(text);
        }
    }
}
