//! Threads that share short bursts of work with the caller.
//!
//! A minibatch takes a fraction of a millisecond, less than waking a sleeping thread may. So helpers
//! stay awake briefly after a burst, and the caller never waits for one that has not begun.
#![allow(unsafe_code, reason = "it lends work on the stack to threads that outlive it")]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const STAY_AWAKE: Duration = Duration::from_micros(200);

/// Called with the number of the thread: 0 for the caller's.
type Burst<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Shared {
    /// Points to a `Burst` on the caller's stack, or is null.
    burst: AtomicPtr<()>,
    bursts: AtomicUsize,
    /// Helpers that may be using `burst`.
    inside: AtomicUsize,
    closed: AtomicBool,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new(), busy: AtomicBool::new(false) };
        for number in 1..threads {
            let shared = pool.shared.clone();
            pool.helpers.push(thread::Builder::new().name("kernels".into()).spawn(move || help(&shared, number))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    pub fn for_each<W: Send, T: Send>(
        &self,
        workers: &mut [W],
        tasks: &mut [T],
        work: impl Fn(&mut W, usize, &mut T) + Sync,
    ) {
        if tasks.len() < 2 || workers.len() < 2 || self.busy.swap(true, SeqCst) {
            return tasks.iter_mut().enumerate().for_each(|(i, task)| work(&mut workers[0], i, task));
        }
        let (worker_count, task_count) = (workers.len(), tasks.len());
        let [taken, front, back] = [0; 3].map(AtomicUsize::new);
        let (workers, tasks) = (AtomicPtr::new(workers.as_mut_ptr()), AtomicPtr::new(tasks.as_mut_ptr()));
        let burst: Burst = &|thread| {
            while thread < worker_count && taken.fetch_add(1, SeqCst) < task_count {
                // From both ends, so that a task tends to stay with the thread whose cache has its memory.
                let i = if thread % 2 == 0 {
                    front.fetch_add(1, SeqCst)
                } else {
                    task_count - 1 - back.fetch_add(1, SeqCst)
                };
                // SAFETY: both are in range. Each thread has its own number, and `taken` keeps the ends from meeting.
                let (worker, task) =
                    unsafe { (&mut *workers.load(SeqCst).add(thread), &mut *tasks.load(SeqCst).add(i)) };
                work(worker, i, task);
            }
        };
        let _end = EndOfBurst(self);
        self.shared.burst.store((&raw const burst).cast_mut().cast(), SeqCst);
        self.shared.bursts.fetch_add(1, SeqCst);
        self.helpers.iter().take(task_count - 1).for_each(|helper| helper.thread().unpark());
        burst(0);
    }
}

/// Keeps the caller's stack alive, in a panic too, until no helper can be using it.
struct EndOfBurst<'a>(&'a Pool);

impl Drop for EndOfBurst<'_> {
    fn drop(&mut self) {
        self.0.shared.burst.store(std::ptr::null_mut(), SeqCst);
        while self.0.shared.inside.load(SeqCst) > 0 {
            thread::yield_now();
        }
        self.0.busy.store(false, SeqCst);
    }
}

fn help(shared: &Shared, number: usize) {
    let (mut seen, mut last_work) = (0, Instant::now());
    while !shared.closed.load(SeqCst) {
        let bursts = shared.bursts.load(SeqCst);
        if bursts == seen {
            if last_work.elapsed() < STAY_AWAKE {
                thread::yield_now()
            } else {
                thread::park()
            }
            continue;
        }
        seen = bursts;
        shared.inside.fetch_add(1, SeqCst);
        // SAFETY: the caller nulls the pointer and then waits for `inside` to reach 0, so one that
        // is read after raising `inside` stays valid until that is lowered.
        if let Some(burst) = unsafe { shared.burst.load(SeqCst).cast::<Burst>().as_ref() }
            && std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| burst(number))).is_err()
        {
            // The caller would otherwise use a result with a task missing.
            std::process::abort();
        }
        shared.inside.fetch_sub(1, SeqCst);
        last_work = Instant::now();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_of_every_burst_runs_once() {
        let pool = Pool::new(5).unwrap();
        let (mut done, mut tasks) = ([0; 4], [0; 13]);
        for _ in 0..2000 {
            pool.for_each(&mut done, &mut tasks, |done, i, task| (*done, *task) = (*done + 1, *task + i));
        }
        assert_eq!(done.iter().sum::<usize>(), 13 * 2000);
        assert_eq!(tasks, std::array::from_fn(|i| i * 2000));
    }
}
