//! The ranks of a launch, for the few moments in which they introduce themselves.
//!
//! MPI runs on a thread of its own, because none of its calls has a deadline.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use troupe_common::say;

use crate::Launcher;

const NOTICE: Duration = Duration::from_secs(15);
const FINALIZE: Duration = Duration::from_secs(10);
/// What a relay says for a rank whose script has ended.
const LEFT: &[u8] = b"\"left\"";

/// The MPI that this program was built with, or has loaded for its launcher.
pub fn mpi_library() -> Option<String> {
    #[cfg(any(feature = "mpi", feature = "mpi-runtime"))]
    return crate::mpi_ffi::library();
    #[cfg(not(any(feature = "mpi", feature = "mpi-runtime")))]
    None
}

/// For `--version` and `doctor`.
pub fn mpi_build() -> String {
    match mpi_library() {
        library if cfg!(feature = "mpi-runtime") => format!("loads {}", library.unwrap_or("its launcher's MPI".into())),
        library => format!("built with {}", library.unwrap_or("no MPI".into())),
    }
}

/// Dropping it leaves MPI.
pub struct World {
    pub rank: usize,
    pub size: usize,
    patience: Duration,
    /// `None` for a process that is alone.
    mpi: Option<Mpi>,
}

struct Mpi {
    requests: Sender<Vec<u8>>,
    answers: Receiver<Vec<Vec<u8>>>,
}

impl World {
    /// Readies the environment for [`World::join`]. Call it before any thread is started.
    pub fn prepare(launcher: Option<&Launcher>) {
        if launcher.is_some_and(|launcher| launcher.size != Some(1)) {
            #[cfg(any(feature = "mpi", feature = "mpi-runtime"))]
            crate::mpi_ffi::prepare();
        }
    }

    /// `None` if the launcher's ranks cannot meet, as [`Launcher::mismatch`] explains.
    pub fn join(launcher: Option<&Launcher>, patience: Duration) -> Result<Option<Self>> {
        let alone = Self { rank: 0, size: 1, patience, mpi: None };
        let Some(launcher) = launcher.filter(|launcher| launcher.size != Some(1)) else { return Ok(Some(alone)) };
        if mpi_library().is_none_or(|library| launcher.is_foreign_to(&library)) {
            return Ok(launcher.seems_alone().then_some(alone));
        }
        let ((requests, _asked), (_answer, answers)) = (channel(), channel());
        #[cfg(any(feature = "mpi", feature = "mpi-runtime"))]
        std::thread::Builder::new()
            .name("mpi".into())
            .stack_size(8 << 20)
            .spawn(move || crate::mpi_ffi::serve(_asked, _answer))?;
        let mut world = Self {
            rank: launcher.rank,
            size: launcher.size.unwrap_or(1),
            patience,
            mpi: Some(Mpi { requests, answers }),
        };
        let found: Vec<usize> = world.answer("start MPI")?;
        (world.rank, world.size) = (found[0], found[1]);
        // An MPI that cannot reach the launcher makes each process rank 0 of 1.
        let has_met = launcher.size.map_or(world.size > 1 || !launcher.has_others(), |size| size == world.size);
        Ok(has_met.then_some(world))
    }

    /// Answers each line with every rank's, between tabs. MPI starts only once in a rank, and a script may train
    /// several runs, so each of those meets through this. It returns once all ranks' sockets have closed.
    pub fn relay(self, mut socket: &UnixStream) -> Result<()> {
        let Some(mpi) = &self.mpi else { return Ok(()) };
        let gather = |own: Vec<u8>| anyhow::Ok(mpi.requests.send(own).map(|()| mpi.answers.recv())??);
        for own in BufReader::new(socket).split(b'\n').map_while(Result::ok) {
            let _ = socket.write_all(&[gather(own)?.join(&b'\t'), b"\n".into()].concat());
        }
        while gather(LEFT.into())?.iter().any(|theirs| theirs != LEFT) {}
        Ok(())
    }

    /// The ranks that a [`World::relay`] reaches.
    pub fn through(socket: UnixStream, rank: usize, size: usize, patience: Duration) -> Result<Self> {
        let ((requests, asked), (answer, answers)) = (channel::<Vec<u8>>(), channel());
        let pass_on = move || {
            let mut lines = BufReader::new(&socket).split(b'\n');
            for own in asked {
                (&socket).write_all(&[own, b"\n".into()].concat()).ok()?;
                answer.send(lines.next()?.ok()?.split(|&byte| byte == b'\t').map(Vec::from).collect()).ok()?;
            }
            Some(())
        };
        std::thread::Builder::new().name("ranks".into()).spawn(pass_on)?;
        Ok(Self { rank, size, patience, mpi: Some(Mpi { requests, answers }) })
    }

    /// Every rank's value, in rank order. `what` completes "waiting for all ranks to".
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, own: T, what: &str) -> Result<Vec<T>> {
        let Some(mpi) = &self.mpi else { return Ok(vec![own]) };
        mpi.requests.send(serde_json::to_vec(&own)?)?;
        self.answer(what)
    }

    /// The value that rank `from` has.
    pub fn share<T: Serialize + DeserializeOwned>(&self, from: usize, own: Option<T>, what: &str) -> Result<T> {
        let Some(value) = self.exchange(own, what)?.swap_remove(from) else {
            bail!("rank {from} runs another command")
        };
        Ok(value)
    }

    fn answer<T: DeserializeOwned>(&self, what: &str) -> Result<Vec<T>> {
        let (began, mpi) = (Instant::now(), self.mpi.as_ref().expect("only ranks wait"));
        loop {
            match mpi.answers.recv_timeout(NOTICE.min(self.patience)) {
                Ok(all) if all.iter().any(|theirs| theirs == LEFT) => {
                    bail!(
                        "rank {}: another rank's script has ended\n  fix: have every rank call troupe.train as often",
                        self.rank
                    )
                }
                Ok(all) => match all.iter().map(|one| serde_json::from_slice(one)).collect() {
                    Ok(all) => return Ok(all),
                    Err(error) => bail!(
                        "rank {}: another rank's message cannot be read ({error})\n  fix: run the same troupe and command on all",
                        self.rank
                    ),
                },
                Err(RecvTimeoutError::Timeout) if began.elapsed() < self.patience => {
                    if self.rank == 0 {
                        say::note(format_args!(
                            "waiting for all ranks to {what} ({} s so far)",
                            began.elapsed().as_secs()
                        ));
                    }
                }
                Err(_) => bail!(
                    "rank {} waited {} s (timeout.start) for all ranks to {what}\n  fix: check that each runs troupe, and that MPI connects the hosts",
                    self.rank,
                    began.elapsed().as_secs()
                ),
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if let Some(Mpi { requests, answers }) = self.mpi.take() {
            drop(requests);
            if answers.recv_timeout(FINALIZE) == Err(RecvTimeoutError::Timeout) {
                say::warning(format_args!(
                    "rank {}: MPI_Finalize does not return; going on, as MPI is no longer needed",
                    self.rank
                ));
            }
        }
    }
}
