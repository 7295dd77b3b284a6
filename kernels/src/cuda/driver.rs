//! Loading the driver for cudarc, which by itself would prefer a toolkit's stub, and panic on a missing function.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use cudarc::driver::sys;
use libloading::os::unix::Library;

/// All that cudarc calls for us. The test double has these and no others, so a call beyond them fails the tests.
const FUNCTIONS: &str = "cuDriverGetVersion cuInit cuGetErrorString cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDeviceGetUuid_v2 cuDeviceTotalMem_v2 cuDeviceGetAttribute cuDevicePrimaryCtxSetFlags_v2 cuDevicePrimaryCtxRetain \
    cuDevicePrimaryCtxRelease_v2 cuCtxGetCurrent cuCtxSetCurrent cuModuleLoadData cuModuleGetFunction cuModuleUnload \
    cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemAllocAsync cuMemFreeAsync cuMemHostAlloc cuMemFreeHost \
    cuMemsetD8Async cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuStreamCreate cuStreamDestroy_v2 \
    cuStreamSynchronize cuStreamWaitEvent cuStreamBeginCapture_v2 cuStreamEndCapture cuEventCreate cuEventDestroy_v2 \
    cuEventRecord cuEventQuery cuEventSynchronize cuEventElapsedTime cuGraphInstantiateWithFlags cuGraphDestroy \
    cuGraphLaunch cuGraphExecDestroy cuLaunchKernel";

pub(super) struct Driver {
    pub path: PathBuf,
    /// The newest CUDA that it supports, such as 12040, if it would say.
    pub version: Option<i32>,
    /// Whether cudarc may call `cuInit`, and whether it may call all the rest.
    pub can_start: bool,
    pub is_complete: bool,
}

/// The start of the loader's `link_map`.
#[repr(C)]
struct Loaded {
    address: usize,
    name: *const c_char,
}

/// cudarc opens `libcuda.so` at its first call, and the loader gives a library of that name before it searches. So the
/// driver takes that name for one call, which asks for its version.
fn introduce(driver: Library) -> Option<i32> {
    let (mut loaded, mut version) = (std::ptr::null_mut::<Loaded>(), 0);
    // SAFETY: the library is never closed, so its entry lasts. Its name is a valid string throughout, and is put back.
    unsafe {
        let is_found = libc::dlinfo(driver.into_raw(), libc::RTLD_DI_LINKMAP, (&raw mut loaded).cast()) == 0;
        assert!(is_found, "the loader knows a library that it has opened");
        let name = (&raw mut (*loaded).name).replace(c"libcuda.so".as_ptr());
        let answer = sys::cuDriverGetVersion(&mut version).result();
        (*loaded).name = name;
        answer.ok().map(|()| version)
    }
}

fn load(file: &str) -> Option<Driver> {
    // SAFETY: loading runs the library's initialisers, as every use of CUDA must. Its functions are only looked for.
    let (library, found) = unsafe {
        let library = Library::new(file).ok()?;
        let find = |name: &str| library.get::<*const c_void>(name).ok().map(|symbol| *symbol);
        let found: Vec<_> = FUNCTIONS.split_whitespace().map(find).collect();
        (library, found)
    };
    let can_start = found[..2].iter().all(Option::is_some);
    Some(Driver {
        path: found[0].and_then(super::api::file_of).unwrap_or(file.into()),
        version: can_start.then(|| introduce(library)).flatten(),
        can_start,
        is_complete: found.iter().all(Option::is_some),
    })
}

/// The driver is `libcuda.so.1`. The name with no number is often a toolkit's stub, so it comes second.
pub(super) fn driver() -> Option<&'static Driver> {
    static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| load("libcuda.so.1").or_else(|| load("libcuda.so")));
    DRIVER.as_ref()
}
