//! Running a role in a child process, with its own mask, and starting it again when it dies.
//!
//! A launcher kills every rank when one dies. So the rank itself does nothing that could.

use std::ffi::OsString;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use troupe_common::roles::{Member, Role, StopSignal};
use troupe_common::say;
use troupe_process::{self as process, Apart, Signal};

use crate::Launcher;
use crate::control::{DONE, PROGRESS};

/// Set by the Python package to the descriptor of its socket.
pub const SCRIPT_LINK: &str = "TROUPE_SCRIPT";
pub const MOST_RESTARTS: u32 = 5;
const TICK: Duration = Duration::from_millis(50);
/// How long a role has to go by itself once nobody waits for its work.
const GRACE: Duration = Duration::from_secs(8);
/// Before its first heartbeat, a role may be loading from a slow file system.
const LOADING: Duration = Duration::from_secs(60);

/// Keeps a SIGUSR1 waiting until there is a [`Supervisor`] to act on it. Call it before any thread is started.
pub fn hold_warning() {
    let _ = SigSet::from(Signal::SIGUSR1).thread_block();
}

/// Has a write past `ulimit -f` fail, as one to a full disk does, where it would kill the process in silence.
pub fn survive_file_limit() {
    let _ = signal_hook::flag::register(nix::libc::SIGXFSZ, Default::default());
}

/// Keeps all signals that stop a run from this process. Call it before any thread is started.
pub fn ignore_stops() {
    let _ = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGUSR1]).thread_block();
}

/// This program again, free of its launcher and of secrets, with `argument` as its command.
pub fn own_command(argument: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    troupe_process::hand_on_terminal(&mut command)
        .arg0(std::env::args_os().next().unwrap_or("troupe".into()))
        .arg(argument)
        .env_remove("TROUPE_TOKEN")
        .env_remove(SCRIPT_LINK);
    for (name, _) in std::env::vars_os() {
        if crate::launcher::PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub struct Launch<'a> {
    pub member: &'a Member,
    /// What messages call it.
    pub name: String,
    pub environment: Vec<(&'static str, OsString)>,
    /// The child finds them through [`process::handed`], from position 1 on.
    pub handed: Vec<BorrowedFd<'a>>,
    /// A child that sends no heartbeat for this long is frozen.
    pub silence: Duration,
}

pub enum End {
    /// The role ended by itself with this status, and has said why.
    Exited(u8),
    /// It died after a stop signal.
    Stopped(u8),
    /// It kept dying; this is how, the last time.
    GaveUp(String),
}

/// What all of one process's supervising threads watch.
pub struct Supervisor {
    stop: StopSignal,
    /// The launcher and the script, if there are any. Once one is gone, nobody waits for the work.
    owners: Vec<u32>,
    /// Set when this process's learner has ended, so that its local actors do not outstay it.
    pub is_over: Arc<AtomicBool>,
}

impl Supervisor {
    /// From now on a stop signal is kept for the role. A second Ctrl-C ends all at once.
    pub fn new(launcher: Option<&Launcher>) -> Result<Self> {
        let (stop, mut signals) =
            (StopSignal::default(), signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGUSR1])?);
        // Under `nohup` it is ignored, and must stay so. It is the first bit of this mask.
        if procfs::process::Process::myself().and_then(|own| own.status()).is_ok_and(|status| status.sigign & 1 == 0) {
            signals.add_signal(SIGHUP)?;
        }
        let caught = stop.0.clone();
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            let mut first = None;
            for signal in signals.forever() {
                // `timeout` sends its signal twice, which is no sign of impatience.
                if signal == SIGINT && first.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(1) {
                    std::process::exit(128 + SIGINT);
                }
                caught.store(signal as usize, Ordering::Relaxed);
            }
        })?;
        SigSet::from(Signal::SIGUSR1).thread_unblock()?;
        let script = std::env::var_os(SCRIPT_LINK).map(|_| std::os::unix::process::parent_id());
        let owners = launcher.and_then(Launcher::process).into_iter().chain(script).collect();
        Ok(Self { stop, owners, is_over: Arc::default() })
    }

    pub fn stop_signal(&self) -> StopSignal {
        self.stop.clone()
    }

    /// Call it from a thread that outlives the child: the child is told when that thread ends.
    pub fn run(&self, launch: &Launch, job: &impl serde::Serialize) -> Result<End> {
        let (job, name) = (serde_json::to_string(job)? + "\n", &launch.name);
        let mut restarts = 0;
        loop {
            let (mut socket, theirs) = UnixStream::pair()?;
            let mut command = own_command(&format!("__{}", launch.member.role));
            command
                .env("CUDA_VISIBLE_DEVICES", launch.member.gpu_uuid.as_deref().unwrap_or_default())
                .envs(launch.environment.clone());
            // The role ends itself when the socket closes. SIGCONT lets it do so even if it is paused.
            let started = process::spawn(
                &mut command,
                Apart::Session,
                &[&[theirs.as_fd()], &launch.handed[..]].concat(),
                Signal::SIGCONT,
            );
            let mut child = started.with_context(|| format!("cannot start the process of {name}"))?;
            drop(theirs);
            socket.set_read_timeout(Some(TICK))?;
            socket.set_write_timeout(Some(LOADING))?;
            let _ = socket.write_all(job.as_bytes());
            let watched = self.watch(&mut child, &mut socket, launch, &mut restarts);
            let status = process::wait(&mut child, if watched.is_ok() { GRACE } else { Duration::ZERO });
            process::kill_all(child.id(), Apart::Session);
            let _ = child.try_wait();
            let how = match (watched, status.and_then(|status| status.code())) {
                (Ok(true), Some(code))
                    if code < 128 || launch.member.role == Role::Learner || launch.member.rank.is_none() =>
                {
                    return Ok(End::Exited(code as u8));
                }
                (Ok(_), _) => status.map_or("stopped answering".into(), process::describe),
                (Err(how), _) => how,
            };
            if let Some(signal) = self.stop.get().or(self.is_abandoned().then_some(SIGTERM as u8)) {
                return Ok(End::Stopped(128 + signal));
            }
            if restarts == MOST_RESTARTS {
                return Ok(End::GaveUp(format!("its process {how}, after {MOST_RESTARTS} restarts with no progress")));
            }
            restarts += 1;
            say::warning(format_args!("{name}: its process {} {how}; restarting it", child.id()));
            std::thread::sleep(TICK * restarts);
        }
    }

    fn is_abandoned(&self) -> bool {
        self.is_over.load(Ordering::Relaxed) || self.owners.iter().any(|&pid| !process::is_alive(pid))
    }

    /// Whether the child said that it was done before it closed the socket, or else why it is to be killed.
    fn watch(
        &self,
        child: &mut Child,
        socket: &mut UnixStream,
        launch: &Launch,
        restarts: &mut u32,
    ) -> Result<bool, String> {
        // A launched actor waits for the learner's word: under a launcher, the first rank to exit ends the rest.
        let follows = launch.member.role == Role::Actor && launch.member.rank.is_some();
        let (mut heard, mut silent, mut is_done, mut is_up) = ([0; 4096], Duration::ZERO, false, false);
        let (mut was_told, mut deadline) = (false, None::<Instant>);
        loop {
            match socket.read(&mut heard) {
                Ok(count @ 1..) => {
                    (silent, is_up, is_done) = (Duration::ZERO, true, is_done || heard[..count].contains(&DONE));
                    *restarts *= u32::from(!heard[..count].contains(&PROGRESS));
                }
                // Ticks are counted, and not the clock, so that a pause of the whole job is no silence.
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => silent += TICK,
                _ => return Ok(is_done),
            }
            if !silent.is_zero() && child.try_wait().is_ok_and(|status| status.is_some()) && silent > 2 * TICK {
                return Ok(is_done);
            }
            if silent >= if is_up { launch.silence } else { LOADING } {
                return Err(format!("was frozen for {:.1} s", silent.as_secs_f64()));
            }
            let (signal, is_abandoned) =
                (self.stop.get().and_then(|signal| Signal::try_from(i32::from(signal)).ok()), self.is_abandoned());
            if is_abandoned || follows && signal.is_some_and(|signal| signal != Signal::SIGUSR1) {
                deadline.get_or_insert(Instant::now() + GRACE);
            }
            if let Some(signal) = signal.filter(|_| !follows).or(is_abandoned.then_some(Signal::SIGTERM))
                && is_up
                && !std::mem::replace(&mut was_told, true)
            {
                if launch.member.role == Role::Learner {
                    say::note(format_args!("{signal}: saving and stopping, once any update in progress is done"));
                }
                process::signal(child, signal);
                process::signal(child, Signal::SIGCONT);
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Err("did not stop in time".into());
            }
        }
    }
}
