//! Starting children that cannot outlive us or hold a launcher's descriptors. The FFI for it is here.
//!
//! This crate knows nothing of what the children do.
#![allow(unsafe_code)]

mod following;
pub mod python;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
pub use nix::sys::signal::Signal;
use nix::unistd::{self, Pid};
use procfs::FromRead;
use procfs::process::Stat;

/// The descriptor under which a child finds the first one that it was handed.
const FIRST_HANDED: RawFd = 3;

/// How far a child is set apart from its parent.
#[derive(Clone, Copy, PartialEq)]
pub enum Apart {
    Session,
    Group,
}

/// What `/proc` says of a process, unless it hides it.
pub fn look_up(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// Whether the process still runs. One that `/proc` hides from us does, until the kernel says otherwise.
pub fn is_alive(pid: u32) -> bool {
    let exists = nix::sys::signal::kill(Pid::from_raw(pid as i32), None) != Err(nix::errno::Errno::ESRCH);
    exists && look_up(pid).is_none_or(|stat| stat.state != 'Z')
}

/// Starts `command` as the leader of its own session or group.
///
/// It gets `handed` as descriptors 3, 4, … and no other beyond the standard three, and `on_death`
/// when the calling *thread* ends. So call this from a thread that lives as long as the child should.
/// It starts with SIGUSR1 ignored, since Slurm sends that to every process of a step, however young.
pub fn spawn(command: &mut Command, apart: Apart, handed: &[BorrowedFd], on_death: Signal) -> io::Result<Child> {
    following::release();
    let first_free = FIRST_HANDED + handed.len() as RawFd;
    // Copies above the targets, so that placing one cannot close another.
    let copy = |fd| -> io::Result<OwnedFd> {
        let raw = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(first_free))?;
        // SAFETY: `fcntl` has just made this descriptor, and nothing else holds it.
        Ok(unsafe { OwnedFd::from_raw_fd(raw) })
    };
    let copies = handed.iter().map(copy).collect::<io::Result<Vec<_>>>()?;
    let sources: Vec<RawFd> = copies.iter().map(AsRawFd::as_raw_fd).collect();
    let open: Vec<RawFd> = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    let parent = unistd::getpid();
    let prepare = move || {
        match apart {
            Apart::Session => drop(unistd::setsid()?),
            Apart::Group => unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?,
        }
        nix::sys::prctl::set_pdeathsig(on_death)?;
        // SAFETY: ignoring a signal installs no handler.
        unsafe { nix::sys::signal::signal(Signal::SIGUSR1, nix::sys::signal::SigHandler::SigIgn) }?;
        if unistd::getppid() != parent {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        for &fd in open.iter().filter(|&&fd| fd >= first_free) {
            // SAFETY: setting a flag touches no memory, and fails harmlessly on a closed descriptor.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        for (target, &source) in (FIRST_HANDED..).zip(&sources) {
            // SAFETY: `source` is open, and what `target` was in this forked child is not used again.
            nix::errno::Errno::result(unsafe { libc::dup2(source, target) })?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec, `prepare` makes only system calls: it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// A file for a child's output, which needs no folder and no disk.
pub fn memory_file() -> io::Result<std::fs::File> {
    Ok(nix::sys::memfd::memfd_create(c"troupe", nix::sys::memfd::MFdFlags::MFD_CLOEXEC)?.into())
}

/// A copy of the descriptor that [`spawn`] handed to this process at `position`.
pub fn handed(position: usize) -> io::Result<OwnedFd> {
    inherited(FIRST_HANDED + position as RawFd)
}

/// A copy of a descriptor that the parent left open.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: duplicating touches no memory, and fails on a descriptor that is not open.
    let raw = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 16) };
    let raw = nix::errno::Errno::result(raw)?;
    // SAFETY: the call above has just made this descriptor, and nothing else holds it.
    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
}

/// Has this thread, and all that it starts from now on, wait their turn on a busy core when they wake.
///
/// Otherwise each message would interrupt some thread's arithmetic, which others then wait for.
pub fn prefer_throughput() {
    // SAFETY: both calls are about this thread, and the second only reads a local. A refusal costs some speed.
    unsafe {
        if libc::sched_getscheduler(0) == libc::SCHED_OTHER {
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
    }
}

/// Sends a signal to a child, which may have exited already.
pub fn signal(child: &Child, signal: Signal) {
    let _ = nix::sys::signal::kill(Pid::from_raw(child.id() as i32), signal);
}

/// Kills every other process that `is_target`, and waits briefly for them to go.
fn kill_each(is_target: impl Fn(&Stat) -> bool) {
    let deadline = Instant::now() + Duration::from_secs(5);
    loop {
        let all =
            procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
        let left: Vec<Pid> =
            all.filter(&is_target).map(|stat| Pid::from_raw(stat.pid)).filter(|&pid| pid != unistd::getpid()).collect();
        if left.is_empty() {
            return;
        }
        if Instant::now() > deadline {
            return troupe_common::say::warning(format_args!("these processes outlast SIGKILL: {left:?}"));
        }
        for pid in left {
            let _ = nix::sys::signal::kill(pid, Signal::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Frees the process's entry, if it has ended and this process is its parent.
fn reap(stat: &Stat) {
    if stat.state == 'Z' && stat.ppid == unistd::getpid().as_raw() {
        let _ = nix::sys::wait::waitpid(Pid::from_raw(stat.pid), Some(nix::sys::wait::WaitPidFlag::WNOHANG));
    }
}

/// Kills all that is left in the session or group that `leader` leads. The caller waits for the leader itself.
pub fn kill_all(leader: u32, apart: Apart) {
    kill_each(|stat| {
        let is_member = leader as i32 == if apart == Apart::Group { stat.pgrp } else { stat.session };
        if is_member && stat.pid != leader as i32 && leader != std::process::id() {
            reap(stat);
        }
        is_member && stat.state != 'Z'
    });
}

/// Makes this process the parent of any descendant that loses its own, until the result is dropped.
/// That kills and reaps its children in other sessions, so not even a simulator that made itself a
/// daemon is left. Those in its own are the shell's, such as the `tee` of `2> >(tee log)`.
pub fn adopt_orphans() -> impl Drop {
    struct Guardian;
    impl Drop for Guardian {
        fn drop(&mut self) {
            let session = look_up(std::process::id()).map(|own| own.session);
            kill_each(|stat| {
                let is_ours = stat.ppid == unistd::getpid().as_raw() && Some(stat.session) != session;
                if is_ours {
                    reap(stat);
                }
                is_ours
            });
        }
    }
    let _ = nix::sys::prctl::set_child_subreaper(true);
    Guardian
}

/// The child's status, if it exits within `patience`.
pub fn wait(child: &mut Child, patience: Duration) -> Option<ExitStatus> {
    let deadline = Instant::now() + patience;
    loop {
        match child.try_wait() {
            Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            done => return done.ok().flatten(),
        }
    }
}

/// `was killed by SIGSEGV`, or `exited with status 3`.
pub fn describe(status: ExitStatus) -> String {
    match status.signal().map(Signal::try_from) {
        Some(Ok(signal)) => format!("was killed by {signal}"),
        Some(Err(_)) => format!("ended ({status})"),
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    }
}

const DEBUGGING: &str = "TROUPE_DEBUG";
static IS_DEBUGGING: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

/// From now on this process's descendants get its stdin, so that a debugger in a Python worker can read it.
pub fn start_debugging() {
    IS_DEBUGGING.store(true, std::sync::atomic::Ordering::Relaxed);
}

/// Gives a child no stdin, unless the run is being debugged.
pub fn hand_on_terminal(command: &mut Command) -> &mut Command {
    if IS_DEBUGGING.load(std::sync::atomic::Ordering::Relaxed) || std::env::var_os(DEBUGGING).is_some() {
        command.stdin(std::process::Stdio::inherit()).env(DEBUGGING, "1")
    } else {
        command.stdin(std::process::Stdio::null())
    }
}
