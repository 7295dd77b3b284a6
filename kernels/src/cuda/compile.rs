//! From CUDA source to machine code for one card.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow};

use super::api::{Failure, Handle, Nvrtc};

pub(super) const KERNELS: &str = include_str!("kernels.cu");

/// Compiles our kernels for an architecture such as 90, with the NVRTC on the loader's path. It needs no GPU.
pub fn compile(architecture: i32) -> Result<Vec<u8>> {
    let nvrtc = super::libraries::nvrtcs(&[]).next().context("NVRTC (libnvrtc.so) cannot be loaded")?;
    nvrtc.compile(KERNELS, architecture)
}

impl Nvrtc {
    /// The result is a cubin and not PTX, which a driver older than NVRTC would refuse.
    pub(super) fn compile(&self, source: &str, architecture: i32) -> Result<Vec<u8>> {
        let source = CString::new(source)?;
        let option = CString::new(format!("--gpu-architecture=sm_{architecture}"))?;
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, and `program` is used between its creation and its end.
        unsafe {
            self.nvrtcCreateProgram(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())?;
            let cubin = match self.nvrtcCompileProgram(program, 1, &option.as_ptr()) {
                Ok(()) => Ok(self.fetch(program, Self::nvrtcGetCUBINSize, Self::nvrtcGetCUBIN)?),
                Err(failure) => {
                    let log = self.fetch(program, Self::nvrtcGetProgramLogSize, Self::nvrtcGetProgramLog);
                    let log = String::from_utf8_lossy(&log.unwrap_or_default()).replace(['\0', '\n'], " ");
                    Err(anyhow!("{}", if log.trim().is_empty() { failure.to_string() } else { log.trim().into() }))
                }
            };
            self.nvrtcDestroyProgram(&mut program)?;
            cubin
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
