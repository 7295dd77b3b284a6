//! The cores that a process may really use.

use std::collections::{BTreeMap, BTreeSet};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::{Hardware, Launcher};

/// Within this thread's affinity and its cgroup's quota.
pub fn usable() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn count(set: &CpuSet) -> usize {
    (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count()
}

/// This thread's cores, or none if the system will not say.
pub(crate) fn affinity() -> Vec<usize> {
    let own = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| own.is_set(cpu) == Ok(true)).collect()
}

/// The cores that each host's ranks have between them. Ranks with the same cores are taken to share one quota.
pub fn by_host(all_hardware: &[Hardware]) -> BTreeMap<String, usize> {
    let mut hosts = BTreeMap::<&str, Vec<&Hardware>>::new();
    all_hardware.iter().for_each(|own| hosts.entry(&own.host).or_default().push(own));
    let count = |ranks: &[&Hardware]| match ranks.iter().all(|own| own.affinity == ranks[0].affinity) {
        true => ranks[0].cores,
        false => ranks.iter().flat_map(|own| &own.affinity).collect::<BTreeSet<_>>().len(),
    };
    hosts.iter().map(|(&host, ranks)| (host.into(), count(ranks))).collect()
}

/// This thread's cores, in so many shares. With more shares than cores, they take turns.
pub fn shares(count: usize) -> Vec<Vec<usize>> {
    let all = affinity();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_cores_are_those_of_all_its_ranks_within_a_shared_quota() {
        let rank = |host: &str, cores, affinity: &[usize]| Hardware {
            host: host.into(),
            cores,
            affinity: affinity.into(),
            ..Hardware::default()
        };
        let bound = [0, 1, 2, 2].map(|core| rank("bound", 1, &[core]));
        let limited = [(); 3].map(|()| rank("limited", 2, &[0, 1, 2, 3]));
        let found = by_host(&[&bound[..], &limited].concat());
        assert_eq!(found, [("bound".into(), 3), ("limited".into(), 2)].into());
    }
}
