//! What the CUDA driver and libraries say of this process, with no context opened.
//!
//! A broken driver can crash or hang its caller, and reads the mask only once. So call these from a
//! short-lived process.

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{DriverError, result as driver, sys};

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// As `CUDA_VISIBLE_DEVICES` takes it: `GPU-…` or `MIG-…`.
    pub uuid: String,
    pub name: String,
    pub memory: usize,
}

/// A library that could be loaded.
#[derive(Clone, Debug, PartialEq)]
pub struct Library {
    pub path: String,
    /// Major and minor, if it would say.
    pub version: Option<(i32, i32)>,
}

/// Loads the library that cudarc would load for `name`, and gives its file. cudarc panics where there is none.
fn load(name: &str) -> Option<String> {
    // SAFETY: loading runs the library's initialisers, as every use of CUDA must.
    let library = cudarc::get_lib_name_candidates(name)
        .iter()
        .find_map(|file| unsafe { libloading::Library::new(file.as_str()) }.ok())?;
    std::mem::forget(library);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let path = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]))
        .find(|path| path.contains(&format!("/lib{name}.so")));
    Some(path.map_or_else(|| format!("lib{name}.so"), str::to_owned))
}

/// The driver's library, with the newest CUDA version that it supports.
pub fn driver_library() -> Option<Library> {
    let (path, mut version) = (load("cuda")?, 0);
    // SAFETY: the library is there, and `version` is a valid place for the answer.
    let answered = unsafe { sys::cuDriverGetVersion(&mut version) }.result().is_ok();
    Some(Library { path, version: answered.then_some((version / 1000, version % 1000 / 10)) })
}

pub fn nvrtc_library() -> Option<Library> {
    let (path, mut major, mut minor) = (load("nvrtc")?, 0, 0);
    // SAFETY: the library is there, and both are valid places for the answer.
    let answered = unsafe { cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor) }.result().is_ok();
    Some(Library { path, version: answered.then_some((major, minor)) })
}

pub fn cublas_library() -> Option<Library> {
    use cudarc::cublas::sys::{cublasGetProperty, libraryPropertyType};
    let path = load("cublas")?;
    let property = |which| {
        let mut value = 0;
        // SAFETY: the library is there, and `value` is a valid place for the answer.
        unsafe { cublasGetProperty(which, &mut value) }.result().ok().map(|()| value)
    };
    Some(Library {
        path,
        version: property(libraryPropertyType::MAJOR_VERSION).zip(property(libraryPropertyType::MINOR_VERSION)),
    })
}

/// The GPUs that this process's mask leaves visible, in the driver's order, or the driver's error code.
/// With no driver the code is 100, "no device".
pub fn gpus() -> Result<Vec<Gpu>, u32> {
    load("cuda").ok_or(100u32)?;
    let list = || {
        driver::init()?;
        (0..driver::device::get_count()?).map(describe).collect::<Result<_, _>>()
    };
    list().map_err(|DriverError(code)| code as u32)
}

fn describe(ordinal: i32) -> Result<Gpu, DriverError> {
    let device = driver::device::get(ordinal)?;
    let name = driver::device::get_name(device)?;
    let hex: String =
        driver::device::get_uuid(device)?.bytes.iter().map(|&byte| format!("{:02x}", byte.to_ne_bytes()[0])).collect();
    let kind = if name.contains(" MIG ") { "MIG" } else { "GPU" };
    let uuid = [kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    // SAFETY: the driver has just returned this device.
    Ok(Gpu { uuid, name, memory: unsafe { driver::device::total_mem(device) }? })
}

/// The compute capability as NVRTC names it: 90 for 9.0.
pub(super) fn architecture(device: sys::CUdevice) -> Result<i32, DriverError> {
    // SAFETY: the caller has this device from the driver.
    let attribute = |which| unsafe { driver::device::get_attribute(device, which) };
    Ok(10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}
