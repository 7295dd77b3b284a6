//! From `kernels.cu` to machine code for one card.

use std::ffi::CString;

use anyhow::{Context, Result, bail};
use cudarc::nvrtc::{result as nvrtc, sys};

/// Compiles our kernels for an architecture such as 90. This needs NVRTC, but no GPU.
///
/// The result is a cubin and not PTX, which a driver older than NVRTC would refuse.
pub fn compile(architecture: i32) -> Result<Vec<u8>> {
    super::discovery::nvrtc_library().context("NVRTC (libnvrtc.so) cannot be loaded")?;
    let source = CString::new(include_str!("kernels.cu"))?;
    let program = nvrtc::create_program(&source, Some(c"kernels.cu"))?;
    // SAFETY: `program` and `source` live until `destroy_program`, and `cubin` has the size that NVRTC asked for.
    unsafe {
        let cubin = (|| {
            if let Err(error) = nvrtc::compile_program(program, &[format!("--gpu-architecture=sm_{architecture}")]) {
                let log: Vec<u8> = bytemuck::cast_vec(nvrtc::get_program_log(program)?);
                bail!(
                    "NVRTC cannot compile for sm_{architecture} ({error}): {}\n  fix: install the NVRTC that supports this card: \
                     version 12 for cards before Turing, the newest for new ones",
                    String::from_utf8_lossy(&log).trim_matches(['\0', '\n'])
                );
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        })();
        nvrtc::destroy_program(program)?;
        cubin
    }
}
