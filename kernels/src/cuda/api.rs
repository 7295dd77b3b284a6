//! The functions that troupe calls in cuBLAS and NVRTC. cudarc would not let us pick their files.
//!
//! Every one of them is in CUDA 12.0 and in 13, with the same signature.
#![allow(unsafe_code, reason = "FFI")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the names and signatures are NVIDIA's")]

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fmt;
use std::path::PathBuf;

use cudarc::driver::DriverError;

/// A stream, an NVRTC program or a cuBLAS handle.
pub(super) type Handle = *mut c_void;

/// The code of a call whose library lacks the function, which is the driver's own for a missing name.
const NOT_FOUND: i32 = 500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Failure {
    Driver(DriverError),
    /// A function of cuBLAS or NVRTC, and its code.
    Library(&'static str, i32),
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(error) => {
                let text = error.error_string().map_or("unknown".into(), CStr::to_string_lossy);
                write!(f, "the driver gave error {} ({text})", error.0 as u32)
            }
            Self::Library(call, code) => write!(f, "{call} gave error {code}"),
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
pub(super) fn file_of(function: *const c_void) -> Option<PathBuf> {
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
                        code => Err(Failure::Library(stringify!($function), code)),
                    }
                }
            )+
        }
    };
}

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
    cublasGemmEx(
        handle: Handle, flip_a: i32, flip_b: i32, m: i32, n: i32, k: i32, alpha: *const f32, a: u64, a_type: i32,
        a_stride: i32, b: u64, b_type: i32, b_stride: i32, beta: *const f32, c: u64, c_type: i32, c_stride: i32,
        compute_type: i32, algorithm: i32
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
