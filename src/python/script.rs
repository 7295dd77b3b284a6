//! The link to the Python script that started this command. `python/troupe/_program.py` has the other end.
//!
//! Messages are lines of JSON. One that a dying learner left unfinished is passed over.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_common::config::{Config, Settings};
use troupe_common::error::{Refusal, exit_status};
use troupe_common::{refuse, say};
use troupe_launch::supervisor::{SCRIPT_LINK, ignore_stops};
use troupe_launch::{Launcher, World};
use troupe_learner::{Answer, Callback};
use troupe_process as process;

pub const RANKS_COMMAND: &str = "__ranks";

static SCRIPT: OnceLock<Script> = OnceLock::new();

/// The script's first message.
#[derive(Default, Deserialize)]
pub struct Greeting {
    /// TOML.
    settings: String,
    pub has_callback: bool,
    /// Whether a line of progress can replace the last, as in a notebook.
    pub redraws: bool,
    /// The relay's descriptor, and then the rank and the size.
    ranks: Option<(i32, usize, usize)>,
}

pub struct Script {
    socket: UnixStream,
    pub greeting: Greeting,
    listening: Mutex<Listening>,
}

struct Listening {
    reader: BufReader<UnixStream>,
    line: Vec<u8>,
    /// Of the question that is open.
    id: u64,
}

pub fn get() -> Option<&'static Script> {
    SCRIPT.get()
}

/// For a command's own process.
pub fn attach() -> Result<()> {
    let Ok(number) = std::env::var(SCRIPT_LINK) else { return Ok(()) };
    let open = || {
        let socket = process::inherited(number.parse()?)?;
        let mut line = String::new();
        BufReader::new(UnixStream::from(socket.try_clone()?)).read_line(&mut line)?;
        adopt(socket, serde_json::from_str(&line)?)
    };
    open().with_context(|| format!("{SCRIPT_LINK} is only for troupe's Python package to set"))
}

/// For a learner, which its supervisor has handed the socket.
pub fn inherit(socket: OwnedFd, has_callback: bool) -> Result<()> {
    adopt(socket, Greeting { has_callback, ..Greeting::default() })
}

fn adopt(socket: OwnedFd, greeting: Greeting) -> Result<()> {
    let socket = UnixStream::from(socket);
    let listening = Listening { reader: BufReader::new(socket.try_clone()?), line: Vec::new(), id: 0 };
    SCRIPT.get_or_init(|| Script { socket, greeting, listening: listening.into() });
    Ok(())
}

/// What the script was given as keywords.
pub fn settings() -> Result<Settings, Refusal> {
    Settings::parse(get().map_or("", |script| &script.greeting.settings), "the script's settings")
}

/// Has the script raise it or, with none, prints it. Gives the exit status.
pub fn report(error: &anyhow::Error) -> u8 {
    let message = json!({ "error": format!("{error:#}"), "is_refusal": error.is::<Refusal>() });
    if !get().is_some_and(|script| script.tell(&message)) {
        say::error(error);
    }
    exit_status(error)
}

/// The launcher's ranks: through the script's relay, or else through an MPI of our own.
pub fn join(launcher: Option<&Launcher>, patience: Duration) -> Result<Option<World>> {
    match get().map(|script| script.greeting.ranks) {
        None => World::join(launcher, patience),
        Some(None) => World::join(None, patience),
        Some(Some((relay, rank, size))) => {
            World::through(process::inherited(relay)?.into(), rank, size, patience).map(Some)
        }
    }
}

/// The command that a script keeps running, to hold MPI for all its runs.
pub fn relay(launcher: Option<&Launcher>) -> Result<u8> {
    let script = get().context("this command is only for troupe's own use")?;
    ignore_stops();
    World::prepare(launcher);
    let parent = std::os::unix::process::parent_id();
    std::thread::Builder::new().spawn(move || {
        while process::is_alive(parent) {
            std::thread::sleep(Duration::from_millis(200));
        }
        std::process::exit(1);
    })?;
    let Some(world) = World::join(launcher, Config::default().timeout.start.0)? else {
        let (what, fix) =
            launcher.expect("only ranks can fail to meet").mismatch(troupe_launch::mpi_library().as_deref());
        refuse!("{what}\n  fix: {fix}");
    };
    script.tell(&json!({ "rank": world.rank, "size": world.size }));
    world.relay(&script.socket).map(|()| 0)
}

impl Script {
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn tell_folder(&self, folder: &troupe_runs::Folder) {
        self.tell(&json!({ "folder": folder.path().to_string_lossy() }));
    }

    /// Whether the script is still there.
    pub fn tell(&self, message: &Value) -> bool {
        (&self.socket).write_all(format!("\n{message}\n").as_bytes()).is_ok()
    }
}

impl Callback for Script {
    fn start(&self, metrics: &Value, is_python: bool) {
        let id = rand::random();
        self.listening.lock().expect("no holder panics").id = id;
        self.tell(&json!({ "id": id, "metrics": metrics, "is_python": is_python }));
    }

    fn say_policy_is_written(&self) {
        self.tell(&json!({ "policy": true }));
    }

    fn show_values(&self, values: &Value) {
        self.tell(&json!({ "values": values }));
    }

    fn answer(&self, patience: Duration) -> Option<Answer> {
        let Listening { reader, line, id } = &mut *self.listening.lock().expect("no holder panics");
        self.socket.set_read_timeout(Some(patience)).ok()?;
        match reader.read_until(b'\n', line) {
            Ok(1..) => {
                let (question, answer): (u64, _) = serde_json::from_slice(&std::mem::take(line)).ok()?;
                (question == *id).then_some(answer)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            // The script is gone.
            _ => Some(Answer::Interrupted),
        }
    }
}
