//! Picking the cuBLAS and the NVRTC that fit the driver and the card, of all that are installed.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::api::{self, Cublas, Nvrtc};
use super::discovery::{Library, driver_library};

/// The first architecture that CUDA 13 supports.
const TURING: i32 = 75;
const TRIAL: &str = "extern \"C\" __global__ void trial(float *x) { x[0] = tanhf(x[0]); }";

/// Why a library that loads cannot be used.
#[derive(Clone, Debug, PartialEq)]
pub enum Misfit {
    /// It is of a later major version than the driver supports.
    NewerThanDriver,
    /// It has dropped this card.
    NewerThanCard,
    /// It was tried, and said this.
    Fails(String),
}

/// The first library that fits or, with its misfit, the one that came nearest.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub library: Library,
    pub misfit: Option<Misfit>,
}

/// The cuBLAS and the NVRTC for a card of this architecture. `None` for one that is not installed.
pub fn choose(architecture: i32, folders: &[PathBuf]) -> [Option<Choice>; 2] {
    [cublas(architecture, folders).map(|(_, choice)| choice), nvrtc(architecture, folders).map(|(_, choice)| choice)]
}

pub(super) fn cublas(architecture: i32, folders: &[PathBuf]) -> Option<(Cublas, Choice)> {
    let loaded = files("cublas", folders).filter_map(|file| {
        load_companions(Path::new(&file), "libcublasLt.so.");
        Cublas::load(&file)
    });
    best(loaded.map(|cublas| {
        let property = |which| {
            let mut value = 0;
            // SAFETY: `value` is a valid place for the answer.
            unsafe { cublas.cublasGetProperty(which, &mut value) }.ok().map(|()| value)
        };
        let library = Library { path: cublas.path.clone(), version: property(0).zip(property(1)) };
        (cublas, Choice { misfit: version_misfit(&library, architecture), library })
    }))
}

pub(super) fn nvrtcs(folders: &[PathBuf]) -> impl Iterator<Item = Nvrtc> {
    let loaded = files("nvrtc", folders).filter_map(|file| Nvrtc::load(&file));
    loaded.inspect(|nvrtc| load_companions(&nvrtc.path, "libnvrtc-builtins.so."))
}

/// Only compiling shows that NVRTC knows the card, and has found the rest of itself.
pub(super) fn nvrtc(architecture: i32, folders: &[PathBuf]) -> Option<(Nvrtc, Choice)> {
    best(nvrtcs(folders).map(|nvrtc| {
        let [mut major, mut minor] = [0; 2];
        // SAFETY: both are valid places for the answer.
        let answered = unsafe { nvrtc.nvrtcVersion(&mut major, &mut minor) }.is_ok();
        let library = Library { path: nvrtc.path.clone(), version: answered.then_some((major, minor)) };
        let trial = || nvrtc.compile(TRIAL, architecture, false).err().map(|error| Misfit::Fails(error.to_string()));
        let misfit = version_misfit(&library, architecture).or_else(trial);
        (nvrtc, Choice { library, misfit })
    }))
}

fn best<T>(candidates: impl Iterator<Item = (T, Choice)>) -> Option<(T, Choice)> {
    let mut nearest = None;
    for candidate in candidates {
        match candidate.1.misfit {
            None => return Some(candidate),
            // One of the right version that fails has more to say than one of the wrong version.
            Some(Misfit::Fails(_)) if candidate.1.library.version.is_some() => nearest = Some(candidate),
            Some(_) => drop(nearest.get_or_insert(candidate)),
        }
    }
    nearest
}

fn version_misfit(library: &Library, architecture: i32) -> Option<Misfit> {
    let supported = driver_library().and_then(|driver| driver.version).map_or(i32::MAX, |(major, _)| major);
    match library.version {
        None => Some(Misfit::Fails("it gives no version, as a toolkit's stub does not".into())),
        Some((major, _)) if major > supported => Some(Misfit::NewerThanDriver),
        Some((13.., _)) if architecture < TURING => Some(Misfit::NewerThanCard),
        Some(_) => None,
    }
}

/// The names to load: first for the loader's own path and then in each folder, the newest version first.
fn files(name: &'static str, folders: &[PathBuf]) -> impl Iterator<Item = OsString> {
    let places = [Path::new("")].into_iter().chain(folders.iter().map(PathBuf::as_path));
    places.flat_map(move |place| [".13", ".12", ""].map(|version| place.join(format!("lib{name}.so{version}")).into()))
}

/// Loads the files beside a library that it will ask for by name, which the loader's path may not lead to.
fn load_companions(library: &Path, start: &str) {
    let neighbours = library.parent().filter(|_| library.exists()).and_then(|folder| folder.read_dir().ok());
    for entry in neighbours.into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(start) {
            api::load(entry.path().as_os_str());
        }
    }
}
