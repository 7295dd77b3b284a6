//! One Python process: starting it, framing, and naming the call in which it hangs or dies.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use troupe_common::config::Timeout;
use troupe_common::error;
use troupe_process::{self as process, Apart, Signal};

use crate::{Fault, FaultKind};

macro_rules! modules {
    ($($name:literal),+) => {
        [
            ("troupe", include_str!("../../python/troupe/__init__.py")),
            $((concat!("troupe.", $name), include_str!(concat!("../../python/troupe/", $name, ".py")))),+
        ]
    };
}

/// In the order of their imports.
const MODULES: &[(&str, &str)] = &modules![
    "channel",
    "spaces",
    "masks",
    "infos",
    "instance",
    "sources",
    "sharing",
    "trust",
    "arguments",
    "loading",
    "atari",
    "host"
];
/// As `host.py` numbers them.
const PHASES: [&str; 6] = ["importing it", "creating it", "reset()", "step()", "close()", "render()"];
const CURSOR_BYTES: usize = 24;
const TICK: Duration = Duration::from_millis(100);
const TAIL_BYTES: usize = 2000;
/// How long environments have to close when the process is ended.
const CLOSING: Duration = Duration::from_secs(5);

pub(super) struct Worker {
    child: Child,
    /// A socket for each way. On a shared one, each read would wake the other end from its own.
    requests: UnixStream,
    replies: UnixStream,
    /// The running call's index, phase and number, and after them any traceback from `faulthandler`.
    cursor: File,
    tail: Arc<Mutex<VecDeque<u8>>>,
    timeout: Timeout,
    interrupt: Arc<AtomicBool>,
    /// What has been read, of which the first `filled` bytes count.
    buffer: Vec<u8>,
    filled: usize,
}

impl Worker {
    /// An error names what was lacking, and the fix.
    pub fn start(
        python: &Path,
        directory: Option<&Path>,
        timeout: Timeout,
        interrupt: Arc<AtomicBool>,
    ) -> Result<Self, String> {
        // Real bytes, since writing to a hole in a mapped file on a full disk is a crash.
        let cursor = tempfile::tempfile().and_then(|mut file| file.write_all(&[0; CURSOR_BYTES]).map(|()| file));
        let cursor = cursor.map_err(|error| error::no_temporary_file(&error))?;
        Self::spawn(python, directory, cursor, timeout, interrupt).map_err(|error| {
            let fix = error::shortage(&error).unwrap_or("name a Python that has Gymnasium with --python PATH");
            format!("cannot run `{}`: {error}\n  fix: {fix}", python.display())
        })
    }

    fn spawn(
        python: &Path,
        directory: Option<&Path>,
        cursor: File,
        timeout: Timeout,
        interrupt: Arc<AtomicBool>,
    ) -> std::io::Result<Self> {
        let ((requests, asked), (replies, answered)) = (UnixStream::pair()?, UnixStream::pair()?);
        let (output, printing) = std::io::pipe()?;
        replies.set_read_timeout(Some(TICK))?;
        requests.set_write_timeout(Some(timeout.start.0))?;
        let mut command = Command::new(python);
        directory.map(|directory| command.current_dir(directory));
        command.args(["-u", "-c", "import os; exec(os.environ.pop('TROUPE_BOOT'), {})"]);
        command.env("TROUPE_BOOT", include_str!("../../python/boot.py"));
        command.stdin(Stdio::null()).stdout(printing.try_clone()?).stderr(printing);
        for (name, value) in [("OMP_NUM_THREADS", "1"), ("PYGAME_HIDE_SUPPORT_PROMPT", "1")] {
            command.env(name, std::env::var_os(name).unwrap_or(value.into()));
        }
        let handed = [asked.as_fd(), cursor.as_fd(), answered.as_fd()];
        let child = process::spawn(&mut command, Apart::Group, &handed, Signal::SIGKILL)?;
        let tail = Arc::<Mutex<VecDeque<u8>>>::default();
        let kept = tail.clone();
        std::thread::Builder::new().spawn(move || forward(output, &kept))?;
        let mut worker =
            Self { child, requests, replies, cursor, tail, timeout, interrupt, buffer: vec![0; 1 << 16], filled: 0 };
        worker.send(&[&serde_json::to_vec(MODULES)?]);
        Ok(worker)
    }

    /// A process that has died shows in the next [`Worker::receive`].
    pub fn send(&mut self, parts: &[&[u8]]) {
        let length = parts.iter().map(|part| part.len() as u32).sum::<u32>().to_le_bytes();
        let _ = self.requests.write_all(&[&[&length[..]], parts].concat().concat());
    }

    /// The next frame. Each call that it waits for has its own deadline. After a fault the process is useless.
    pub fn receive(&mut self) -> Result<&[u8], Fault> {
        let (mut last, mut still) = (None, Duration::ZERO);
        self.filled = 0;
        loop {
            if let Some(length) =
                self.buffer[..self.filled].first_chunk().map(|length| 4 + u32::from_le_bytes(*length) as usize)
            {
                if self.filled >= length {
                    return Ok(&self.buffer[4..length]);
                }
                // It grows with what comes, whatever length is claimed.
                self.buffer.resize(self.buffer.len().max(length.min(2 * self.filled)), 0);
            }
            match self.replies.read(&mut self.buffer[self.filled..]) {
                Ok(read @ 1..) => self.filled += read,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    if self.interrupt.load(Ordering::Relaxed) {
                        return Err(Fault::new(FaultKind::Bystander, "the actor is leaving"));
                    }
                    // A child that the environment forked can hold the socket open.
                    if self.child.try_wait().is_ok_and(|status| status.is_some()) {
                        return Err(self.death());
                    }
                    let now = self.place();
                    still = if last.replace(now) == Some(now) { still + TICK } else { Duration::ZERO };
                    let is_quick = matches!(now.1, "step()" | "close()");
                    let (key, limit) =
                        if is_quick { ("env_step", self.timeout.env_step) } else { ("start", self.timeout.start) };
                    if still >= limit.0 {
                        process::signal(&self.child, Signal::SIGUSR2);
                        return Err(self.last_words(&format!("hung for {limit} (timeout.{key})")));
                    }
                }
                _ => return Err(self.death()),
            }
        }
    }

    fn place(&self) -> (usize, &'static str, u64) {
        let mut words = [0u64; 3];
        let _ = self.cursor.read_exact_at(bytemuck::bytes_of_mut(&mut words), 0);
        (words[0] as usize, PHASES[words[1] as usize % PHASES.len()], words[2])
    }

    fn death(&mut self) -> Fault {
        let how = process::wait(&mut self.child, Duration::from_secs(2))
            .map_or("closed its channel".into(), process::describe);
        self.last_words(&format!("crashed its Python process, which {how}"))
    }

    fn last_words(&mut self, what: &str) -> Fault {
        // Time for the traceback and the last output to be written.
        std::thread::sleep(TICK);
        process::kill_all(self.child.id(), Apart::Group);
        let mut traceback = vec![0; 8000];
        let read = self.cursor.read_at(&mut traceback, CURSOR_BYTES as u64).unwrap_or(0);
        let traceback = String::from_utf8_lossy(&traceback[..read]);
        let is_users =
            |line: &&str| !(line.is_empty() || line.contains("File \"<") || line.starts_with("Extension modules"));
        let mut lines: Vec<&str> = traceback.lines().filter(is_users).collect();
        let output: Vec<u8> = self.tail.lock().expect("no holder panics").iter().copied().collect();
        let output = String::from_utf8_lossy(&output);
        if !output.trim().is_empty() {
            lines.push("Its last output:");
            lines.extend(output.lines().skip(output.lines().count().saturating_sub(10)));
        }
        let (index, phase, _) = self.place();
        Fault { detail: lines.join("\n"), ..Fault::new(FaultKind::Failed, format_args!("{phase} {what}")).of(index) }
    }

    /// Tells it to close its environments and exit, which dropping it waits for.
    pub fn dismiss(&self) {
        for socket in [&self.requests, &self.replies] {
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }
}

/// What an environment prints goes to stderr, since stdout is for results.
fn forward(mut output: impl Read, tail: &Mutex<VecDeque<u8>>) {
    let mut buffer = [0; 4096];
    while let Ok(read @ 1..) = output.read(&mut buffer) {
        let _ = std::io::stderr().write_all(&buffer[..read]);
        let mut tail = tail.lock().expect("no holder panics");
        tail.extend(&buffer[..read]);
        let surplus = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..surplus);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.dismiss();
        // One that has made nothing has nothing to close.
        let patience = if self.place().2 == 0 { Duration::ZERO } else { CLOSING };
        process::wait(&mut self.child, patience);
        process::kill_all(self.child.id(), Apart::Group);
        let _ = self.child.try_wait();
    }
}
