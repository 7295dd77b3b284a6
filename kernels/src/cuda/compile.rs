//! From CUDA source to machine code for one card.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::CString;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow};

use super::api::{Failure, Handle, Nvrtc};

/// The kernels that every graph uses.
pub const KERNELS: &str = concat!(
    include_str!("source/shared.cu"),
    include_str!("source/layers.cu"),
    include_str!("source/moves.cu"),
    include_str!("source/dense.cu"),
    include_str!("source/sequences.cu"),
    include_str!("source/optimiser.cu"),
);

/// A cubin and not PTX, which a driver older than NVRTC would refuse.
pub struct Compiled {
    pub cubin: Vec<u8>,
    pub log: String,
}

/// Compiles for an architecture such as 90, with the NVRTC on the loader's path. It needs no GPU.
/// The log has each kernel's registers and spills.
pub fn compile(source: &str, architecture: i32) -> Result<Compiled> {
    let nvrtc = super::libraries::nvrtcs(&[]).next().context("NVRTC (libnvrtc.so) cannot be loaded")?;
    nvrtc.compile(source, architecture, true)
}

impl Nvrtc {
    pub(super) fn compile(&self, source: &str, architecture: i32, is_verbose: bool) -> Result<Compiled> {
        let source = CString::new(source)?;
        let target = CString::new(format!("--gpu-architecture=sm_{architecture}"))?;
        let options = [target.as_ptr(), c"--ptxas-options=-v".as_ptr()];
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, and `program` is used between its creation and its end.
        unsafe {
            self.nvrtcCreateProgram(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())?;
            let outcome = self.nvrtcCompileProgram(program, 1 + i32::from(is_verbose), options.as_ptr());
            let log = self.fetch(program, Self::nvrtcGetProgramLogSize, Self::nvrtcGetProgramLog);
            let log = String::from_utf8_lossy(&log.unwrap_or_default()).replace('\0', "").trim().to_owned();
            let compiled = match outcome {
                Ok(()) => {
                    Ok(Compiled { cubin: self.fetch(program, Self::nvrtcGetCUBINSize, Self::nvrtcGetCUBIN)?, log })
                }
                Err(failure) if log.is_empty() => Err(failure.into()),
                Err(_) => Err(anyhow!("{}", log.replace('\n', " "))),
            };
            self.nvrtcDestroyProgram(&mut program)?;
            compiled
        }
    }

    /// # Safety
    /// `program` must be alive, and `size` must give the number of bytes that `read` writes.
    unsafe fn fetch(
        &self,
        program: Handle,
        size: unsafe fn(&Self, Handle, *mut usize) -> Result<(), Failure>,
        read: unsafe fn(&Self, Handle, *mut u8) -> Result<(), Failure>,
    ) -> Result<Vec<u8>, Failure> {
        let mut length = 0;
        // SAFETY: the caller vouches for the program, and `bytes` has the size that NVRTC asked for.
        unsafe {
            size(self, program, &mut length)?;
            let mut bytes = vec![0; length];
            read(self, program, bytes.as_mut_ptr()).map(|()| bytes)
        }
    }
}
