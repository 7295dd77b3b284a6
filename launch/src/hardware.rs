//! What one rank sees of its host and its GPUs. Ranks exchange these, and decide all else from them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    pub memory: usize,
    /// 90 for compute capability 9.0.
    pub architecture: i32,
    /// Whether a cuBLAS and an NVRTC were found that fit it.
    pub usable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Library {
    pub path: String,
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub misfit: Option<Misfit>,
}

/// Why a library that loads cannot be used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Misfit {
    NewerThanDriver,
    NewerThanCard,
    Fails(String),
}

/// What the driver said in a process with this rank's mask.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cuda {
    pub gpus: Vec<Gpu>,
    /// The driver's code, if it did not start.
    pub error: Option<u32>,
    /// How the process that asked ended, if it did not answer.
    pub crash: Option<String>,
    pub driver: Option<Library>,
    /// These two are for the first usable GPU or, with none, for the first.
    pub cublas: Option<Library>,
    pub nvrtc: Option<Library>,
    /// Where those two were looked for, after the loader's path.
    pub extra_folders: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hardware {
    pub host: String,
    /// Equal for ranks that share a loopback interface.
    pub network: String,
    pub cores: usize,
    /// The cores that it may run on, which are more than `cores` under a quota.
    pub affinity: Vec<usize>,
    /// The launcher's cores, if the rank is bound to fewer.
    pub bound_within: Option<usize>,
    /// `CUDA_VISIBLE_DEVICES`.
    pub mask: Option<String>,
    /// The rank's number on its host.
    pub local_rank: Option<String>,
    pub has_kernel_driver: bool,
    pub has_device_nodes: bool,
    pub is_slurm_without_gpu: bool,
    pub cuda: Cuda,
}

fn host() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}

impl Hardware {
    pub fn here(cuda: Cuda, bound_within: Option<usize>) -> Self {
        let variable = |name: &str| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let has_gres = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"]
            .into_iter()
            .any(|name| variable(name).is_some());
        Self {
            host: host(),
            network: format!("{} {} {}", host(), boot.trim(), namespace.display()),
            cores: crate::cores::usable(),
            affinity: crate::cores::affinity(),
            bound_within,
            mask: variable("CUDA_VISIBLE_DEVICES"),
            local_rank: ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"]
                .into_iter()
                .find_map(variable),
            has_kernel_driver: Path::new("/proc/driver/nvidia/version").exists(),
            has_device_nodes: ["/dev/nvidiactl", "/dev/dxg"].iter().any(|node| Path::new(node).exists()),
            is_slurm_without_gpu: variable("SLURM_JOB_ID").is_some() && !has_gres,
            cuda,
        }
    }

    /// The GPUs that a role could compute on, each with its position among those that the rank inherited.
    pub fn usable(&self) -> impl Iterator<Item = (usize, &Gpu)> {
        self.cuda.gpus.iter().enumerate().filter(|(_, gpu)| gpu.usable)
    }
}
