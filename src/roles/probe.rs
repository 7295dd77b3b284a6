//! Asking the CUDA driver what this rank has, in a child, so that a broken driver cannot take the rank down.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use troupe_common::say;
use troupe_kernels::cuda::{discovery, libraries};
use troupe_launch::supervisor::own_command;
use troupe_launch::{Cuda, Gpu, Library, Misfit};
use troupe_process::{self as process, Apart, Signal};

pub const COMMAND: &str = "__probe";
/// Prints the `lib` folder of each of NVIDIA's wheels.
const FIND_WHEELS: &str =
    "import glob, sys\nfor p in sys.path:\n print(*glob.glob(glob.escape(p) + '/nvidia/*/lib'), sep='\\n')";

fn library(found: discovery::Library, misfit: Option<libraries::Misfit>) -> Library {
    Library {
        path: found.path.to_string_lossy().into(),
        version: found.version.map(|(major, minor)| format!("{major}.{minor}")),
        misfit: misfit.map(|misfit| match misfit {
            libraries::Misfit::NewerThanDriver => Misfit::NewerThanDriver,
            libraries::Misfit::NewerThanCard => Misfit::NewerThanCard,
            libraries::Misfit::Fails(why) => Misfit::Fails(why),
        }),
    }
}

/// The child's side. Its arguments are the folders to look in after the loader's path.
pub fn answer() -> Result<u8> {
    let folders: Vec<PathBuf> = std::env::args_os().skip(2).map(PathBuf::from).collect();
    let mut cuda = Cuda { driver: discovery::driver_library().map(|found| library(found, None)), ..Cuda::default() };
    let gpus = discovery::gpus().unwrap_or_else(|code| {
        cuda.error = Some(code).filter(|_| cuda.driver.is_some());
        Vec::new()
    });
    let mut choices = BTreeMap::new();
    for discovery::Gpu { uuid, name, memory, architecture, .. } in gpus {
        let chosen = choices.entry(architecture).or_insert_with(|| libraries::choose(architecture, &folders));
        let usable = chosen.iter().all(|choice| choice.as_ref().is_some_and(|choice| choice.misfit.is_none()));
        if cuda.gpus.is_empty() || usable && cuda.gpus.iter().all(|gpu| !gpu.usable) {
            [cuda.cublas, cuda.nvrtc] =
                chosen.clone().map(|choice| choice.map(|choice| library(choice.library, choice.misfit)));
        }
        cuda.gpus.push(Gpu { uuid, name, memory, architecture, usable });
    }
    // A library may have printed before this.
    say::result(format_args!("\n{}", serde_json::to_string(&cuda)?)).map(|()| 0)
}

fn output(mut command: Command, what: &str) -> Result<String> {
    let mut file = process::memory_file().context("could not be started")?;
    let mut child =
        process::spawn(command.stdout(file.try_clone()?).stderr(Stdio::null()), Apart::Session, &[], Signal::SIGKILL)
            .context("could not be started")?;
    let status = process::wait(&mut child, Duration::from_secs(10)).or_else(|| {
        say::note(format_args!("waiting up to a minute for {what} to answer"));
        process::wait(&mut child, Duration::from_secs(50))
    });
    let Some(status) = status else {
        process::kill_all(child.id(), Apart::Session);
        bail!("hung for a minute");
    };
    if !status.success() {
        bail!(process::describe(status));
    }
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text))?;
    Ok(text)
}

fn ask(extra_folders: Vec<PathBuf>) -> Cuda {
    let mut command = own_command(COMMAND);
    command.args(&extra_folders);
    let read = |text: String| serde_json::from_str(text.lines().last().unwrap_or_default()).context("gave no answer");
    match output(command, "the CUDA driver").and_then(read) {
        Ok(cuda) => Cuda { extra_folders, ..cuda },
        Err(error) => Cuda { crash: Some(format!("{error:#}")), ..Cuda::default() },
    }
}

/// cuBLAS and NVRTC are looked for on the loader's path, then in a toolkit, then in `python`'s wheels.
pub fn look(python: &Path) -> Cuda {
    let found = ask(Vec::new());
    if found.gpus.iter().all(|gpu| gpu.usable) {
        return found;
    }
    let homes = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from)
        .chain(["/usr/local/cuda".into()]);
    let mut folders: Vec<PathBuf> = homes.flat_map(|home| [home.join("lib64"), home.join("lib")]).collect();
    let mut command = Command::new(python);
    command.args(["-c", FIND_WHEELS]).stdin(Stdio::null());
    // With no Python there are no wheels, and the diagnosis says what to install.
    folders.extend(output(command, "Python").unwrap_or_default().lines().map(PathBuf::from));
    folders.retain(|folder| folder.is_dir() && folder.to_str().is_some());
    if folders.is_empty() { found } else { ask(folders) }
}
