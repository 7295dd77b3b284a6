//! The functions that troupe calls in the driver, cuBLAS and NVRTC, each from a file that the caller picks.
//!
//! Every one of them is in CUDA 12.0 and in 13, with the same signature.
#![allow(unsafe_code, reason = "FFI")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the names and signatures are NVIDIA's")]

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fmt;
use std::path::PathBuf;

/// A context, module, function, stream, event, graph, program or cuBLAS handle.
pub(super) type Handle = *mut c_void;

/// The code of a call whose library lacks the function, which is the driver's own for a missing name.
const NOT_FOUND: i32 = 500;

/// A call that did not return 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Failure {
    pub call: &'static str,
    pub code: i32,
}

impl Failure {
    pub(super) fn is_out_of_memory(self) -> bool {
        self.code == if self.call.starts_with("cublas") { 3 } else { 2 }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} gave error {}", self.call, self.code)?;
        let driver =
            super::discovery::driver().filter(|_| !self.call.starts_with("cublas") && self.call.starts_with("cu"));
        let mut text = std::ptr::null();
        // SAFETY: `text` is a valid place for the answer, which is a static string where the call succeeds.
        let ask =
            |driver: &Driver| unsafe { driver.cuGetErrorString(self.code, &mut text).map(|()| CStr::from_ptr(text)) };
        match driver.map(ask) {
            Some(Ok(text)) => write!(f, " ({})", text.to_string_lossy()),
            _ if self.is_out_of_memory() => f.write_str(" (out of memory)"),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Failure {}

/// Loads a library for good: CUDA's do not survive being unloaded.
pub(super) fn load(file: &OsStr) -> Option<&'static libloading::Library> {
    // SAFETY: loading runs the library's initialisers, as every use of CUDA must.
    unsafe { libloading::Library::new(file) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// The file that holds this function.
fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` fills `found`, whose name is the loader's own string where it succeeds.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let name = (libc::dladdr(function, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))?;
        std::fs::canonicalize(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(name.to_bytes())).ok()
    }
}

/// A library as a struct with a method for each function. The first function says which file it is.
macro_rules! library {
    ($name:ident { $($function:ident($($argument:ident: $type:ty),*);)+ }) => {
        pub(super) struct $name {
            pub path: PathBuf,
            $($function: Option<unsafe extern "C" fn($($type),*) -> i32>,)+
        }

        impl $name {
            pub fn load(file: &OsStr) -> Option<Self> {
                let library = load(file)?;
                let mut loaded = Self {
                    path: file.into(),
                    // SAFETY: the types are those of NVIDIA's headers, and the library is never unloaded.
                    $($function: unsafe { library.get(stringify!($function)) }.ok().map(|symbol| *symbol),)+
                };
                let first = [$(loaded.$function.map(|function| function as *const c_void)),+][0];
                loaded.path = first.and_then(file_of).unwrap_or(loaded.path);
                Some(loaded)
            }

            $(
                /// # Safety
                /// As NVIDIA's documentation of the function says.
                pub unsafe fn $function(&self, $($argument: $type),*) -> Result<(), Failure> {
                    // SAFETY: the caller vouches for the arguments.
                    match self.$function.map_or(NOT_FOUND, |function| unsafe { function($($argument),*) }) {
                        0 => Ok(()),
                        code => Err(Failure { call: stringify!($function), code }),
                    }
                }
            )+
        }
    };
}

library!(Driver {
    cuDriverGetVersion(version: *mut i32);
    cuInit(flags: u32);
    cuGetErrorString(code: i32, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut i32);
    cuDeviceGet(device: *mut i32, ordinal: i32);
    cuDeviceGetName(name: *mut c_char, size: i32, device: i32);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: i32);
    cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuCtxSetCurrent(context: Handle);
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuModuleUnload(module: Handle);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(start: *mut u64, bytes: usize);
    cuMemFree_v2(start: u64);
    cuMemsetD8Async(start: u64, value: u8, bytes: usize, stream: Handle);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle);
    cuMemHostAlloc(start: *mut *mut u8, bytes: usize, flags: u32);
    cuMemFreeHost(start: *mut u8);
    cuStreamCreate(stream: *mut Handle, flags: u32);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    cuEventCreate(event: *mut Handle, flags: u32);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);
    cuStreamBeginCapture_v2(stream: Handle, mode: i32);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphDestroy(graph: Handle);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuLaunchKernel(
        function: Handle, blocks_x: u32, blocks_y: u32, blocks_z: u32, threads_x: u32, threads_y: u32, threads_z: u32,
        shared_bytes: u32, stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
});

library!(Cublas {
    cublasGetProperty(which: i32, value: *mut i32);
    cublasCreate_v2(handle: *mut Handle);
    cublasDestroy_v2(handle: Handle);
    cublasSetStream_v2(handle: Handle, stream: Handle);
    cublasSetWorkspace_v2(handle: Handle, start: u64, bytes: usize);
    cublasSetMathMode(handle: Handle, mode: i32);
    cublasSgemm_v2(
        handle: Handle, flip_a: i32, flip_b: i32, m: i32, n: i32, k: i32, alpha: *const f32, a: u64, a_stride: i32,
        b: u64, b_stride: i32, beta: *const f32, c: u64, c_stride: i32
    );
});

library!(Nvrtc {
    nvrtcVersion(major: *mut i32, minor: *mut i32);
    nvrtcCreateProgram(
        program: *mut Handle, source: *const c_char, name: *const c_char, headers: i32,
        header_sources: *const *const c_char, header_names: *const *const c_char
    );
    nvrtcCompileProgram(program: Handle, count: i32, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: Handle, bytes: *mut usize);
    nvrtcGetProgramLog(program: Handle, log: *mut u8);
    nvrtcGetCUBINSize(program: Handle, bytes: *mut usize);
    nvrtcGetCUBIN(program: Handle, cubin: *mut u8);
    nvrtcDestroyProgram(program: *mut Handle);
});
