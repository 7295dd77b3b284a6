//! Starting children that cannot outlive us or hold a launcher's descriptors. The FFI for it is here.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
pub use nix::sys::signal::Signal;
use nix::unistd::{self, Pid};

/// The descriptor under which a child finds the first one that it was handed.
const FIRST_HANDED: RawFd = 3;

/// How far a child is set apart from its parent.
#[derive(Clone, Copy, PartialEq)]
pub enum Apart {
    Session,
    Group,
}

/// Starts `command` as the leader of its own session or group.
///
/// It gets `handed` as descriptors 3, 4, … and no other beyond the standard three, and `on_death`
/// when the calling *thread* ends. So call this from a thread that lives as long as the child should.
pub fn spawn(command: &mut Command, apart: Apart, handed: &[BorrowedFd], on_death: Signal) -> io::Result<Child> {
    let first_free = FIRST_HANDED + handed.len() as RawFd;
    // Copies above the targets, so that placing one cannot close another.
    let copy = |fd| -> io::Result<OwnedFd> {
        let raw = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(first_free))?;
        // SAFETY: `fcntl` has just made this descriptor, and nothing else holds it.
        Ok(unsafe { OwnedFd::from_raw_fd(raw) })
    };
    let copies = handed.iter().map(copy).collect::<io::Result<Vec<_>>>()?;
    let sources: Vec<RawFd> = copies.iter().map(AsRawFd::as_raw_fd).collect();
    let open: Vec<RawFd> =
        std::fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    let parent = unistd::getpid();
    let prepare = move || {
        match apart {
            Apart::Session => drop(unistd::setsid()?),
            Apart::Group => unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?,
        }
        nix::sys::prctl::set_pdeathsig(on_death)?;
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

/// A copy of the descriptor that [`spawn`] handed to this process at `position`.
pub fn handed(position: usize) -> io::Result<OwnedFd> {
    // SAFETY: duplicating touches no memory, and fails on a descriptor that is not open.
    let raw = unsafe { libc::fcntl(FIRST_HANDED + position as RawFd, libc::F_DUPFD_CLOEXEC, 16) };
    let raw = nix::errno::Errno::result(raw)?;
    // SAFETY: the call above has just made this descriptor, and nothing else holds it.
    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
}

/// Sends a signal to a child, which may have exited already.
pub fn signal(child: &Child, signal: Signal) {
    let _ = nix::sys::signal::kill(Pid::from_raw(child.id() as i32), signal);
}

/// The living processes, other than this one, in the session or group that `leader` leads.
fn members(leader: u32, apart: Apart) -> Vec<Pid> {
    let is_member = |pid: u32| -> Option<bool> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // After the command's name come: state, parent, group, session.
        let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').take(4).collect();
        let led_by = fields.get(if apart == Apart::Group { 2 } else { 3 })?;
        Some(fields[0] != "Z" && led_by.parse() == Ok(leader))
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&pid| pid != std::process::id() && is_member(pid) == Some(true))
        .map(|pid| Pid::from_raw(pid as i32))
        .collect()
}

/// Kills all that is left in the session or group that `leader` leads, and waits briefly for it to go.
pub fn kill_all(leader: u32, apart: Apart) {
    let deadline = Instant::now() + Duration::from_secs(5);
    loop {
        let left = members(leader, apart);
        if left.is_empty() {
            return;
        }
        if Instant::now() > deadline {
            return crate::say::warning(format_args!("these processes outlast SIGKILL: {left:?}"));
        }
        for pid in left {
            let _ = nix::sys::signal::kill(pid, Signal::SIGKILL);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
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
