//! Asking the CUDA driver what this rank has, in a child, so that a broken driver cannot take the rank down.

use std::ffi::OsString;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use troupe_common::process::{self, Apart, Signal};
use troupe_common::say;
use troupe_kernels::cuda::discovery;
use troupe_launch::supervisor::own_command;
use troupe_launch::{Cuda, Gpu, Library};

pub const COMMAND: &str = "__probe";
/// Prints the `lib` folder of each of NVIDIA's wheels.
const FIND_WHEELS: &str =
    "import glob, sys\nfor p in sys.path:\n print(*glob.glob(glob.escape(p) + '/nvidia/*/lib'), sep='\\n')";

/// The child's side.
pub fn answer() -> Result<u8> {
    let library = |found: discovery::Library| Library {
        path: found.path,
        version: found.version.map(|(major, minor)| format!("{major}.{minor}")),
    };
    let mut cuda = Cuda { driver: discovery::driver_library().map(library), ..Cuda::default() };
    match discovery::gpus() {
        Ok(gpus) => {
            cuda.gpus = gpus.into_iter().map(|gpu| Gpu { uuid: gpu.uuid, name: gpu.name, memory: gpu.memory }).collect()
        }
        Err(code) => cuda.error = Some(code).filter(|_| cuda.driver.is_some()),
    }
    if !cuda.gpus.is_empty() {
        (cuda.cublas, cuda.nvrtc) = (discovery::cublas_library().map(library), discovery::nvrtc_library().map(library));
    }
    // A library may have printed before this.
    say::result(format_args!("\n{}", serde_json::to_string(&cuda)?));
    Ok(0)
}

fn output(mut command: Command, what: &str) -> Result<String> {
    let mut file = tempfile::tempfile()?;
    let mut child =
        process::spawn(command.stdout(file.try_clone()?).stderr(Stdio::null()), Apart::Session, &[], Signal::SIGKILL)?;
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

/// `LD_LIBRARY_PATH` with `folders` at its end, where they cannot hide the driver.
pub fn loader_path(folders: &[PathBuf]) -> Option<(&'static str, OsString)> {
    let inherited = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let all = inherited.iter().flat_map(std::env::split_paths).chain(folders.iter().cloned());
    std::env::join_paths(all).ok().filter(|_| !folders.is_empty()).map(|path| ("LD_LIBRARY_PATH", path))
}

fn ask(extra_folders: Vec<PathBuf>) -> Cuda {
    let mut command = own_command(COMMAND);
    command.envs(loader_path(&extra_folders));
    let read = |text: String| serde_json::from_str(text.lines().last().unwrap_or_default()).context("gave no answer");
    match output(command, "the CUDA driver").and_then(read) {
        Ok(cuda) => Cuda { extra_folders, ..cuda },
        Err(error) => Cuda { crash: Some(error.to_string()), ..Cuda::default() },
    }
}

/// cuBLAS and NVRTC are looked for on the loader's path, then in a toolkit, then in `python`'s wheels.
pub fn look(python: &Path) -> Cuda {
    let found = ask(Vec::new());
    if found.gpus.is_empty() || found.cublas.is_some() && found.nvrtc.is_some() {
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
    folders.retain(|folder| folder.is_dir());
    if folders.is_empty() { found } else { ask(folders) }
}
