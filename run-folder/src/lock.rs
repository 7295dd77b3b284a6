//! Keeping a second run out of a folder, and telling a live run from a killed one.
//!
//! On GPFS, BeeGFS and Lustre with `localflock`, a lock may hold on one host only. So there are two kinds of
//! lock, and from another host a free one proves nothing until the run's summary has stopped changing.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use troupe_common::error::Refusal;
use troupe_common::{private, say};

use crate::folder::{LOCK, SUMMARY};
use crate::{Folder, Outcome, Placement};

/// A live learner touches its summary many times in this.
const STALE: Duration = Duration::from_secs(30);
/// Two runs that start within this both sign before either looks.
const SIGNING: Duration = Duration::from_secs(1);

fn whole_file(kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

fn lock_range(file: &File, kind: libc::c_int) -> Result<(), TryLockError> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&whole_file(kind))) {
        Ok(_) => Ok(()),
        Err(Errno::EAGAIN | Errno::EACCES) => Err(TryLockError::WouldBlock),
        Err(error) => Err(TryLockError::Error(error.into())),
    }
}

/// Takes the range lock, which reaches further, and the `flock`, which some file systems have alone.
fn try_both(file: &File) -> Result<(), TryLockError> {
    match (lock_range(file, libc::F_WRLCK), file.try_lock()) {
        (Err(TryLockError::WouldBlock), Ok(())) => {
            file.unlock().map_err(TryLockError::Error).and(Err(TryLockError::WouldBlock))
        }
        (Err(TryLockError::WouldBlock), _) => Err(TryLockError::WouldBlock),
        // Where one kind is made of the other, as on SMB, it may be our own that is in the way.
        (Ok(()), Err(TryLockError::WouldBlock)) => lock_range(file, libc::F_UNLCK).and_then(|()| file.try_lock()),
        (Ok(()), _) => Ok(()),
        (Err(_), whole) => whole,
    }
}

/// The file holds both locks until every copy of it is closed.
pub(crate) fn take(folder: &Folder) -> Result<File, Refusal> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(folder.file(LOCK));
    let (file, began) = (file.map_err(|error| folder.unwritable(error))?, Instant::now());
    let in_use = |sign: &str| {
        let fix = "stop that run, or name another folder with --out";
        Refusal(format!("another run is using {}: {sign}\n  fix: {fix}", folder))
    };
    let is_locked = loop {
        match try_both(&file) {
            Ok(()) => break true,
            // A run that was just killed takes a moment to go.
            Err(TryLockError::WouldBlock) if began.elapsed() < Duration::from_secs(3) => {
                std::thread::sleep(Duration::from_millis(20))
            }
            Err(TryLockError::WouldBlock) => return Err(in_use("it holds the folder's lock")),
            Err(TryLockError::Error(error)) => {
                say::note(format_args!("{folder} cannot be locked ({error}), so its files show whether it is in use"));
                break false;
            }
        }
    };
    if let Some(host) = live_host(folder, is_locked) {
        return Err(in_use(&format!("its learner on {host} keeps updating summary.json")));
    }
    if !is_locked && !is_last_to_sign(folder).map_err(|error| folder.unwritable(error))? {
        return Err(in_use("it has just started there too"));
    }
    Ok(file)
}

/// Of runs that start at once in a folder with no locks, this holds for one.
fn is_last_to_sign(folder: &Folder) -> std::io::Result<bool> {
    let (file, signature) = (folder.file(LOCK), private::random_hex(16));
    let age = file.metadata()?.modified()?.elapsed().unwrap_or_default();
    // A run that signed a moment ago has no summary yet.
    if file.metadata()?.len() > 0 && age < SIGNING * 3 && folder.summary().is_err() {
        return Ok(false);
    }
    std::fs::write(&file, &signature)?;
    std::thread::sleep(SIGNING);
    Ok(std::fs::read(&file)? == signature.as_bytes())
}

/// Opening a file makes a network file system ask its server.
fn last_sign_of_life(folder: &Folder) -> Option<SystemTime> {
    File::open(folder.file(SUMMARY)).ok()?.metadata().ok()?.modified().ok()
}

fn is_stale(folder: &Folder) -> bool {
    last_sign_of_life(folder).is_none_or(|time| time.elapsed().is_ok_and(|age| age > STALE))
}

impl Folder {
    /// Keeps the summary fresh through an update of any length.
    pub fn show_life(&self) {
        let _ = File::options().write(true).open(self.file(SUMMARY)).map(|file| file.set_modified(SystemTime::now()));
    }
}

fn other_host(placement: &Placement) -> Option<String> {
    let host = &placement.learner()?.host;
    (nix::unistd::gethostname().ok()? != **host).then(|| host.clone())
}

/// The host on which a learner shows life that the lock does not rule out, if one does. Finding out can take a while.
fn live_host(folder: &Folder, is_locked: bool) -> Option<String> {
    let summary = folder.summary().ok()?;
    let other = folder.placement().ok().and_then(|placement| other_host(&placement));
    let host = other.or((!is_locked).then(|| "this host".into()))?;
    if summary.status != Outcome::Running || is_stale(folder) {
        return None;
    }
    say::note(format_args!("waiting up to {} s to see whether the run on {host} is still alive", STALE.as_secs()));
    let (first, began) = (last_sign_of_life(folder), Instant::now());
    while !is_stale(folder) && began.elapsed() < STALE {
        if last_sign_of_life(folder) != first {
            return Some(host);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    None
}

/// Whether a run whose summary says `running` is known to be dead.
pub(crate) fn was_killed(folder: &Folder, placement: &Placement) -> bool {
    let Ok(file) = File::open(folder.file(LOCK)) else { return is_stale(folder) };
    let mut asked = whole_file(libc::F_RDLCK);
    let has_range =
        fcntl(&file, FcntlArg::F_OFD_GETLK(&mut asked)).is_ok() && libc::c_int::from(asked.l_type) != libc::F_UNLCK;
    match file.try_lock_shared() {
        _ if has_range => false,
        Err(TryLockError::WouldBlock) => false,
        Ok(()) if other_host(placement).is_none() => true,
        _ => is_stale(folder),
    }
}
