//! What the CUDA driver says of this process, with no context opened.
//!
//! A broken driver can crash or hang its caller, and reads the mask only once. So call these from a
//! short-lived process.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::LazyLock;

use super::api::{Driver, Failure};

const NO_DEVICE: i32 = 100;
const CAPABILITY_MAJOR: i32 = 75;
const CAPABILITY_MINOR: i32 = 76;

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

/// The driver is `libcuda.so.1`. The name with no number is often a toolkit's stub, so it comes second.
pub(super) fn driver() -> Option<&'static Driver> {
    static DRIVER: LazyLock<Option<Driver>> =
        LazyLock::new(|| ["libcuda.so.1", "libcuda.so"].iter().find_map(|file| Driver::load(file.as_ref())));
    DRIVER.as_ref()
}

/// The driver's library, with the newest CUDA version that it supports.
pub fn driver_library() -> Option<Library> {
    let (driver, mut version) = (driver()?, 0);
    // SAFETY: `version` is a valid place for the answer.
    let answered = unsafe { driver.cuDriverGetVersion(&mut version) }.is_ok();
    Some(Library { path: driver.path.clone(), version: answered.then_some((version / 1000, version % 1000 / 10)) })
}

/// The GPUs that this process's mask leaves visible, in the driver's order. With no driver the code is "no device".
pub fn gpus() -> Result<Vec<Gpu>, Failure> {
    let driver = driver().ok_or(Failure { call: "cuInit", code: NO_DEVICE })?;
    let mut count = 0;
    // SAFETY: `count` is a valid place for the answer.
    unsafe { driver.cuInit(0).and_then(|()| driver.cuDeviceGetCount(&mut count)) }?;
    (0..count).map(|ordinal| describe(driver, ordinal)).collect()
}

fn describe(driver: &Driver, ordinal: i32) -> Result<Gpu, Failure> {
    let [mut device, mut major, mut minor] = [0; 3];
    let (mut name, mut uuid, mut memory) = ([0u8; 256], [0; 16], 0);
    // SAFETY: each pointer is a valid place for its answer, and `name` keeps its last zero.
    unsafe {
        driver.cuDeviceGet(&mut device, ordinal)?;
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)?;
        driver.cuDeviceGetUuid_v2(&mut uuid, device)?;
        driver.cuDeviceTotalMem_v2(&mut memory, device)?;
        driver.cuDeviceGetAttribute(&mut major, CAPABILITY_MAJOR, device)?;
        driver.cuDeviceGetAttribute(&mut minor, CAPABILITY_MINOR, device)?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    let kind = if name.contains(" MIG ") { "MIG" } else { "GPU" };
    let uuid = [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    Ok(Gpu { uuid, name, memory, architecture: 10 * major + minor, device })
}
