//! What the CUDA driver says of this process, with no context opened.
//!
//! A broken driver can crash or hang its caller, and reads the mask only once. So call these from a
//! short-lived process.
#![allow(unsafe_code, reason = "FFI")]

use std::path::PathBuf;

use cudarc::driver::DriverError;
use cudarc::driver::result::{self, device};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::driver::driver;

const NEEDS_NEWER_DRIVER: u32 = 36;

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// As `CUDA_VISIBLE_DEVICES` takes it: `GPU-…` or `MIG-…`.
    pub uuid: String,
    pub name: String,
    pub memory: usize,
    /// The compute capability as NVRTC names it: 90 for 9.0.
    pub architecture: i32,
    pub(super) device: i32,
}

/// A library that could be loaded.
#[derive(Clone, Debug, PartialEq)]
pub struct Library {
    pub path: PathBuf,
    /// Major and minor, if it would say.
    pub version: Option<(i32, i32)>,
}

/// The driver's library, with the newest CUDA version that it supports.
pub fn driver_library() -> Option<Library> {
    let driver = driver()?;
    Some(Library { path: driver.path.clone(), version: driver.version.map(|own| (own / 1000, own % 1000 / 10)) })
}

/// The GPUs that this process's mask leaves visible, in the driver's order, or else the driver's code.
///
/// With no driver that is "no device", and with one that lacks a function it is "needs a newer driver".
pub fn gpus() -> Result<Vec<Gpu>, u32> {
    let code = |error: DriverError| error.0 as u32;
    let driver = driver().ok_or(CUresult::CUDA_ERROR_NO_DEVICE as u32)?;
    if driver.can_start {
        result::init().map_err(code)?;
    }
    if !driver.is_complete {
        return Err(NEEDS_NEWER_DRIVER);
    }
    device::get_count().and_then(|count| (0..count).map(describe).collect()).map_err(code)
}

fn describe(ordinal: i32) -> Result<Gpu, DriverError> {
    let (device, mut uuid) = (device::get(ordinal)?, sys::CUuuid { bytes: [0; 16] });
    // SAFETY: `device` is the driver's own answer, and `uuid` is a valid place for another.
    let (memory, major, minor) = unsafe {
        // cudarc's own call gives a MIG instance its whole card's UUID.
        sys::cuDeviceGetUuid_v2(&mut uuid, device).result()?;
        (
            device::total_mem(device)?,
            device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            device::get_attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        )
    };
    let name = device::get_name(device)?;
    let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
    let kind = if name.contains(" MIG ") { "MIG" } else { "GPU" };
    let uuid = [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    Ok(Gpu { uuid, name, memory, architecture: 10 * major + minor, device })
}
