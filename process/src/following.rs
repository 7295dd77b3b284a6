//! Keeping a thread on the core of the child that it takes turns with, while cores are short.
//!
//! The two never run at once. On different busy cores, each waits its turn behind a stranger while the core that the
//! other has just left goes idle. On one core they act as one task. The child is never bound, so the kernel still
//! moves the pair to wherever there is room.

use std::cell::Cell;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::Schedstat;

const THIS_THREAD: Pid = Pid::from_raw(0);
/// Cores are short if the child waits for one for this share of the time.
const CROWDED: f64 = 0.1;
/// With longer turns, following gains nothing.
const SHORT: Duration = Duration::from_micros(500);
/// Between looks at both.
const WINDOW: Duration = Duration::from_millis(50);

thread_local! {
    /// The core that this thread is bound to, and those that it had before.
    static BOUND: Cell<Option<(usize, CpuSet)>> = const { Cell::new(None) };
}

/// Gives this thread all its cores back. A child would inherit the binding.
pub(crate) fn release() {
    if let Some((_, before)) = BOUND.take() {
        let _ = sched_setaffinity(THIS_THREAD, &before);
    }
}

fn bind(core: usize) -> nix::Result<()> {
    let before = match BOUND.get() {
        Some((bound, _)) if bound == core => return Ok(()),
        Some((_, before)) => before,
        None => sched_getaffinity(THIS_THREAD)?,
    };
    if before.is_set(core)? {
        let mut only = CpuSet::new();
        only.set(core)?;
        sched_setaffinity(THIS_THREAD, &only)?;
        BOUND.set(Some((core, before)));
    }
    Ok(())
}

/// It changes only the speed, so whatever the system will not say or do is left at that.
pub(crate) struct Following {
    child: u32,
    since: Instant,
    /// The nanoseconds that the child had run by then, and had waited for a core.
    before: [u64; 2],
    turns: u32,
    is_worth_it: bool,
}

impl Following {
    pub fn new(child: u32) -> Self {
        Self { child, since: Instant::now(), before: [0; 2], turns: 0, is_worth_it: false }
    }

    /// Called after each of the child's turns.
    pub fn keep_up(&mut self, childs_core: impl FnOnce() -> usize) {
        self.turns += 1;
        let passed = self.since.elapsed();
        if passed > WINDOW {
            let found = Schedstat::from_file(format!("/proc/{}/schedstat", self.child));
            let before = found.map_or([0; 2], |own| [own.sum_exec_runtime, own.run_delay]);
            let [ran, waited] = [0, 1].map(|i| Duration::from_nanos(before[i].saturating_sub(self.before[i])));
            let is_worth_it = waited > passed.mul_f64(CROWDED) && ran < SHORT * self.turns;
            *self = Self { before, is_worth_it, ..Self::new(self.child) };
        }
        if !self.is_worth_it || bind(childs_core()).is_err() {
            release();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;
    use crate::{Apart, Signal};

    #[test]
    fn a_child_that_is_started_while_following_gets_every_core() {
        let count = || {
            let child = crate::spawn(Command::new("nproc").stdout(Stdio::piped()), Apart::Group, &[], Signal::SIGKILL);
            child.unwrap().wait_with_output().unwrap().stdout
        };
        let all = count();
        bind(nix::sched::sched_getcpu().unwrap()).unwrap();
        assert_eq!(std::thread::available_parallelism().unwrap().get(), 1);
        assert_eq!(count(), all);
    }
}
