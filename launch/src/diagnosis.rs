//! Why a rank has no GPU, or fewer than its user thinks, and what to do about it.

use serde::Serialize;
use troupe_common::roles::Rank;

use crate::{Hardware, Library, Misfit};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    pub rank: Rank,
    pub what: String,
    pub fix: String,
    #[serde(skip)]
    pub is_about_gpu: bool,
}

const STUB_LIBRARY: u32 = 34;
const NEEDS_NEWER_DRIVER: u32 = 36;
const NO_DEVICE: u32 = 100;
const INVALID_DEVICE: u32 = 101;
const VERSION_MISMATCH: u32 = 803;

/// All that is wrong on one rank, with the reason that it has no GPU first.
pub fn problems(rank: Rank, hardware: &Hardware) -> Vec<Problem> {
    let pinned = hardware.bound_within.filter(|_| hardware.cores == 1).map(|cores| {
        let fix = "use mpiexec --bind-to none, or srun --cpus-per-task=N";
        let what = format!("it is pinned to one of {cores} cores, so a learner's threads would share that one");
        Problem { rank, what, fix: fix.into(), is_about_gpu: false }
    });
    gpu_problem(hardware)
        .map(|(what, fix)| Problem { rank, what, fix, is_about_gpu: true })
        .into_iter()
        .chain(pinned)
        .collect()
}

/// The cause and the fix.
pub(crate) fn gpu_problem(hardware: &Hardware) -> Option<(String, String)> {
    let (cuda, said) = (&hardware.cuda, |what: &str, fix: &str| Some((what.to_owned(), fix.to_owned())));
    if let Some(crash) = &cuda.crash {
        return said(
            &format!("the process that asked the CUDA driver {crash}"),
            "see whether nvidia-smi works; reinstall the driver, or reboot",
        );
    }
    let no_step_gpu =
        || said("this Slurm job or step asked for no GPU", "add --gres=gpu:1 (or --gpus=1) to sbatch, and to srun");
    let Some(driver) = &cuda.driver else {
        if hardware.has_kernel_driver || hardware.has_device_nodes {
            return said(
                "the NVIDIA driver is installed, but libcuda.so.1 is not on the loader path (LD_LIBRARY_PATH)",
                "pass the path on, as in mpiexec -x LD_LIBRARY_PATH (remote shells do not inherit it); start a container with --gpus all or --nv",
            );
        }
        if hardware.is_slurm_without_gpu {
            return no_step_gpu();
        }
        return said(
            "there is no NVIDIA driver (libcuda.so.1 cannot be loaded)",
            "install the driver, or start the container with --gpus all or --nv; with no GPU, use --device cpu",
        );
    };
    let (path, version) = (&driver.path, driver.version.as_deref().unwrap_or("unknown"));
    match cuda.error {
        Some(STUB_LIBRARY) => said(
            &format!("{path} is the CUDA toolkit's stub library, not the driver (error 34)"),
            "take its `stubs` folder off LD_LIBRARY_PATH",
        ),
        Some(NEEDS_NEWER_DRIVER) => said(
            &format!("{path} (CUDA {version}) is too old, and lacks functions that troupe needs"),
            "upgrade the driver to 525 or later",
        ),
        Some(VERSION_MISMATCH | 804) => said(
            &format!(
                "version mismatch: {path} (CUDA {version}) does not belong to the kernel's driver (error {})",
                cuda.error?
            ),
            "reboot after a driver upgrade, or take another libcuda (a `compat` folder, say) off LD_LIBRARY_PATH",
        ),
        Some(code) if code != NO_DEVICE && code != INVALID_DEVICE => said(
            &format!("the CUDA driver does not start (error {code})"),
            "see whether nvidia-smi works, and what dmesg says; a reboot often cures it",
        ),
        _ if !cuda.gpus.is_empty() => library_problem(hardware).or_else(|| mask_problem(hardware)),
        _ if hardware.is_slurm_without_gpu => no_step_gpu(),
        _ if hardware.mask.is_some() => mask_problem(hardware),
        Some(INVALID_DEVICE) => said(
            "the driver calls a device invalid (error 101)",
            "see whether nvidia-smi lists every GPU; hide a broken one with CUDA_VISIBLE_DEVICES",
        ),
        _ if !hardware.has_device_nodes => said(
            "the driver finds no GPU (error 100), and there are no device nodes (/dev/nvidia*)",
            "start the container with GPU access (--gpus all, or --nv); on a host, run nvidia-modprobe -u -c 0",
        ),
        _ => said(
            "the driver finds no GPU (error 100)",
            "see whether nvidia-smi lists one, and whether this job's cgroup allows it",
        ),
    }
}

/// The first architecture that CUDA 13 supports.
const TURING: i32 = 75;

fn library_problem(hardware: &Hardware) -> Option<(String, String)> {
    let cuda = &hardware.cuda;
    let (index, gpu) = cuda.gpus.iter().enumerate().find(|(_, gpu)| !gpu.usable)?;
    let driver = cuda.driver.as_ref()?.version.as_deref().unwrap_or("13");
    let major: u32 = driver.split('.').next()?.parse().ok()?;
    if major < 12 {
        return Some((
            format!("the driver supports only CUDA {driver}, and troupe needs 12"),
            "upgrade the driver to 525 or later".into(),
        ));
    }
    let suffix = if major == 12 || gpu.architecture < TURING { "-cu12" } else { "" };
    let all = [("cuBLAS", "nvidia-cublas", &cuda.cublas), ("NVRTC", "nvidia-cuda-nvrtc", &cuda.nvrtc)];
    let cause = |(name, _, found): &(&str, &str, &Option<Library>)| {
        let Some(Library { path, version, misfit }) = found else { return Some(format!("{name} cannot be found")) };
        let library =
            format!("{name} {}({path})", version.as_ref().map_or(String::new(), |version| format!("{version} ")));
        Some(match misfit.as_ref()? {
            Misfit::NewerThanDriver => {
                format!("{library} needs driver 580 or later, and this one supports only CUDA {driver}")
            }
            Misfit::NewerThanCard => format!("{library} no longer supports the {} (sm_{})", gpu.name, gpu.architecture),
            Misfit::Fails(why) => format!("{library} does not work for sm_{}: {why}", gpu.architecture),
        })
    };
    let causes: Vec<String> = all.iter().filter_map(cause).collect();
    let wanted = all.iter().filter(|library| causes.is_empty() || cause(library).is_some());
    let wheels = wanted.map(|(_, wheel, _)| format!("{wheel}{suffix}")).collect::<Vec<_>>().join(" ");
    let what = match (&cuda.cublas, &cuda.nvrtc) {
        _ if causes.is_empty() => format!("no cuBLAS or NVRTC that is installed supports cuda:{index}, the {} (sm_{})", gpu.name, gpu.architecture),
        (None, None) => "it sees a GPU, but cuBLAS and NVRTC cannot be found on the loader's path, under CUDA_HOME or in Python's nvidia wheels".into(),
        _ => format!("it sees a GPU, but {}", causes.join(", and ")),
    };
    let is_broken =
        all.iter().any(|(_, _, found)| matches!(found, Some(Library { misfit: Some(Misfit::Fails(_)), .. })));
    let (again, toolkit) =
        (if is_broken { "--upgrade --force-reinstall " } else { "" }, if suffix.is_empty() { "" } else { " 12" });
    Some((what, format!("python3 -m pip install {again}{wheels}, or set CUDA_HOME to a CUDA{toolkit} toolkit")))
}

/// The driver stops reading a mask at its first invalid entry.
fn mask_problem(hardware: &Hardware) -> Option<(String, String)> {
    let (mask, seen) = (hardware.mask.as_ref()?, hardware.cuda.gpus.len());
    let entries: Vec<&str> = mask.split(',').map(str::trim).collect();
    let repeated = entries.iter().enumerate().find(|(i, entry)| entries[..*i].contains(entry)).map(|(_, entry)| entry);
    let unset = "unset CUDA_VISIBLE_DEVICES before the launch: troupe gives the GPU to one rank itself";
    let (what, fix) = match (*entries.get(seen)?, repeated) {
        ("", _) if seen > 0 => return None,
        ("", _) if mask.trim().is_empty() => ("is empty, which hides every GPU".into(), unset.into()),
        (entry @ ("-1" | "NoDevFiles"), _) if seen == 0 => {
            (format!("hides every GPU, as {entry} names none"), unset.into())
        }
        (_, Some(twice)) if seen == 0 => {
            (format!("names {twice} twice, which hides every GPU"), "name each GPU once".into())
        }
        (entry, _) if seen == 0 && Some(mask) == hardware.local_rank.as_ref() => (
            format!(
                "equals the rank's local number, and this host has no GPU {entry}: a script or library may set it so"
            ),
            unset.into(),
        ),
        (entry, _) => {
            let fix = if seen == 0 {
                unset.into()
            } else {
                format!("take `{entry}` out of CUDA_VISIBLE_DEVICES; nvidia-smi -L lists the GPUs")
            };
            (format!("stops at {entry}: this host has no GPU {entry} for this job"), fix)
        }
    };
    Some((format!("CUDA_VISIBLE_DEVICES{}{mask} {what}", if mask.is_empty() { "" } else { "=" }), fix))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::tests::hardware;

    #[test]
    fn each_trap_is_named_with_its_fix() {
        let masked = |mask: &str, gpus: &[usize]| Hardware {
            mask: Some(mask.into()),
            local_rank: Some("2".into()),
            ..hardware(gpus)
        };
        let changed = |gpus: &[usize], change: fn(&mut Hardware)| {
            let mut hardware = hardware(gpus);
            change(&mut hardware);
            hardware
        };
        for (hardware, what, fix) in [
            (masked("0,7,1", &[0]), "=0,7,1 stops at 7", "take `7` out"),
            (masked("", &[]), "is empty", "unset"),
            (masked("0,0", &[]), "twice", "once"),
            (masked("2", &[]), "local number", "unset"),
            (changed(&[], |hardware| hardware.cuda.error = Some(34)), "stub", "LD_LIBRARY_PATH"),
            (changed(&[], |hardware| hardware.cuda.error = Some(803)), "mismatch", "reboot"),
            (changed(&[], |hardware| hardware.cuda.error = Some(100)), "no device nodes", "--gpus all"),
            (changed(&[], |hardware| hardware.is_slurm_without_gpu = true), "asked for no GPU", "--gres"),
            (changed(&[], |hardware| hardware.cuda.driver = None), "no NVIDIA driver", "install"),
            (
                changed(&[], |hardware| (hardware.cuda.driver, hardware.has_device_nodes) = (None, true)),
                "loader path",
                "-x LD_LIBRARY_PATH",
            ),
            (
                changed(&[0], |hardware| (hardware.cuda.nvrtc, hardware.cuda.gpus[0].usable) = (None, false)),
                "NVRTC cannot",
                "install nvidia-cuda-nvrtc,",
            ),
            (
                changed(&[0], |hardware| (hardware.cores, hardware.bound_within) = (1, Some(8))),
                "pinned",
                "--bind-to none",
            ),
        ] {
            let found = problems(Rank(0), &hardware);
            assert!(
                found.len() == 1 && found[0].what.contains(what) && found[0].fix.contains(fix),
                "{what}: {found:?}"
            );
        }
        assert_eq!(problems(Rank(0), &masked("1,0", &[1, 0])), []);
    }
}
