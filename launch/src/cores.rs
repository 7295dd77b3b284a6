//! The cores that a process may really use.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::Launcher;

/// Within this thread's affinity and its cgroup's quota.
pub fn usable() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn count(set: &CpuSet) -> usize {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count()
}

/// This thread's cores, in so many shares. With more shares than cores, they take turns.
pub fn shares(count: usize) -> Vec<Vec<usize>> {
    let own = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let all: Vec<usize> = (0..CpuSet::count()).filter(|&cpu| own.is_set(cpu) == Ok(true)).collect();
    let share = |number: usize| {
        let [start, end] = [number, number + 1].map(|edge| edge * all.len() / count);
        all.get(start..end.max(start + 1)).unwrap_or_default().to_vec()
    };
    (0..count).map(share).collect()
}

/// A child that `start` makes may use only these cores.
pub fn within<T>(cores: &[usize], start: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    let me = Pid::from_raw(0);
    let before = sched_getaffinity(me)?;
    let mut narrow = CpuSet::new();
    cores.iter().try_for_each(|&core| narrow.set(core))?;
    sched_setaffinity(me, &narrow)?;
    let started = start();
    sched_setaffinity(me, &before)?;
    started
}

/// Undoes a binding that Open MPI made unasked: with two ranks, it pins each to one core.
///
/// Returns the launcher's own number of cores, if the rank is still left with fewer.
pub fn widen(launcher: &Launcher) -> Option<usize> {
    let (pid, me) = (launcher.process()?, Pid::from_raw(0));
    let theirs = sched_getaffinity(Pid::from_raw(pid as i32)).ok()?;
    let own = sched_getaffinity(me).ok()?;
    // A wrapper such as `taskset` may have narrowed it further, and a launcher's options show in either place.
    let is_direct = pid == launcher.parent;
    let mut evidence =
        procfs::process::Process::new(pid as i32).and_then(|own| own.cmdline()).ok()?.join("\0").to_lowercase();
    let options =
        std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()).to_lowercase());
    evidence.extend(options.filter(|option| option.contains("_mca_")));
    let was_asked = [
        "-bind-to",
        "binding_policy",
        "cpu-set",
        "cpu_set",
        "cpu-list",
        "cpu_list",
        "rankfile",
        ":pe=",
        "cpus-per",
        "taskset",
        "numactl",
    ]
    .iter()
    .any(|word| evidence.contains(word));
    if launcher.name() == "openmpi" && is_direct && !was_asked && sched_setaffinity(me, &theirs).is_ok() {
        return None;
    }
    (count(&own) < count(&theirs)).then(|| count(&theirs))
}
