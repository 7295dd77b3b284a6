//! The launcher's own MPI, loaded when it is needed, so that one wheel serves every cluster.
//!
//! There are two binary interfaces. Open MPI's handles are addresses, and those of MPICH and its relatives are numbers.

use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use troupe_common::say;

use super::Session;
use crate::Launcher;

const OPEN_MPI: [&str; 1] = ["libmpi.so.40"];
const MPICH: [&str; 3] = ["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"];
/// The same in both.
const FUNNELED: c_int = 1;
/// Words that hold a version's text or a status, in both.
const ROOM: usize = 1024;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: it is an MPI library, whose initialisers are meant to run in any program. Its plugins need its symbols.
    let open = |path: &Path| unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) };
    if let Some(path) = std::env::var_os("TROUPE_MPI_LIBRARY") {
        let failure = |error: &_| say::warning(format_args!("TROUPE_MPI_LIBRARY cannot be loaded: {error:?}"));
        return open(path.as_ref()).inspect_err(failure).ok();
    }
    candidates(&Launcher::detect()?).iter().find_map(|path| open(path).ok())
});

/// Beside the launcher, then beside the `mpiexec` on the path, and last wherever the loader looks.
fn candidates(launcher: &Launcher) -> Vec<PathBuf> {
    let names = if launcher.suits_open_mpi() { [&OPEN_MPI[..], &MPICH] } else { [&MPICH[..], &OPEN_MPI] };
    let on_path = std::env::var_os("PATH")
        .and_then(|all| std::env::split_paths(&all).find_map(|folder| folder.join("mpiexec").canonicalize().ok()));
    let own = launcher.process().and_then(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
    let prefixes = own.iter().chain(&on_path).filter_map(|program| program.parent()?.parent());
    let beside = prefixes.flat_map(|prefix| ["lib", "lib64", "lib/release"].map(|folder| prefix.join(folder)));
    let folders: Vec<PathBuf> = beside.chain([PathBuf::new()]).collect();
    let places =
        |names: &'static [&str]| folders.iter().flat_map(move |folder| names.iter().map(|name| folder.join(name)));
    names.into_iter().flat_map(places).collect()
}

/// Calls a function of the library, and gives `None` if there is none or it fails.
macro_rules! call {
    ($name:literal $(, $argument:expr => $type:ty)*) => {
        // SAFETY: each use has the MPI standard's signature, with handles of this library's kind and buffers that are
        // as long as its counts say.
        unsafe {
            let function = LIBRARY.as_ref().map(|library| library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name));
            function.and_then(Result::ok).filter(|function| function($($argument),*) == 0).map(drop)
        }
    };
}

pub(super) fn version() -> Option<String> {
    let mut text = [0u8; 8 * ROOM];
    let mut length: c_int = 0;
    call!(b"MPI_Get_library_version", text.as_mut_ptr().cast() => *mut c_char, &mut length => *mut c_int)?;
    Some(String::from_utf8_lossy(text.get(..length as usize)?).into())
}

/// An error in any of its calls aborts the job, which is MPI's default.
struct World<Handle> {
    all: Handle,
    byte: Handle,
    int: Handle,
}

pub(super) fn start() -> Option<Box<dyn Session>> {
    let mut provided: c_int = 0;
    call!(b"MPI_Init_thread", null_mut() => *mut c_int, null_mut() => *mut c_void, FUNNELED => c_int, &mut provided => *mut c_int)?;
    // SAFETY: only the symbol's address is taken.
    let address = |name: &[u8]| unsafe { Some(LIBRARY.as_ref()?.get::<*mut c_void>(name).ok()?.into_raw()) };
    Some(match address(b"ompi_mpi_comm_world") {
        Some(all) => Box::new(World { all, byte: address(b"ompi_mpi_byte")?, int: address(b"ompi_mpi_int")? }),
        None => Box::new(World::<c_int> { all: 0x4400_0000, byte: 0x4c00_010d, int: 0x4c00_0405 }),
    })
}

impl<Handle: Copy> Session for World<Handle> {
    fn rank_and_size(&self) -> [i32; 2] {
        let [mut rank, mut size] = [0, 1];
        call!(b"MPI_Comm_rank", self.all => Handle, &mut rank => *mut c_int);
        call!(b"MPI_Comm_size", self.all => Handle, &mut size => *mut c_int);
        [rank, size]
    }

    fn barrier(&self, pause: &dyn Fn()) {
        let mut request = self.all;
        let mut is_done: c_int = 0;
        let mut status = [0u64; ROOM];
        call!(b"MPI_Ibarrier", self.all => Handle, &mut request => *mut Handle);
        loop {
            let tested = call!(b"MPI_Test", &mut request => *mut Handle, &mut is_done => *mut c_int, status.as_mut_ptr() => *mut u64);
            if tested.is_none() || is_done != 0 {
                return;
            }
            pause();
        }
    }

    fn gather_lengths(&self, own: i32, all: &mut [i32]) {
        call!(
            b"MPI_Allgather",
            &own => *const c_int, 1 => c_int, self.int => Handle,
            all.as_mut_ptr() => *mut c_int, 1 => c_int, self.int => Handle,
            self.all => Handle
        );
    }

    fn gather(&self, own: &[u8], all: &mut [u8], lengths: &[i32], starts: &[i32]) {
        call!(
            b"MPI_Allgatherv",
            own.as_ptr() => *const u8, own.len() as c_int => c_int, self.byte => Handle,
            all.as_mut_ptr() => *mut u8, lengths.as_ptr() => *const c_int, starts.as_ptr() => *const c_int, self.byte => Handle,
            self.all => Handle
        );
    }
}

impl<Handle> Drop for World<Handle> {
    fn drop(&mut self) {
        call!(b"MPI_Finalize");
    }
}
