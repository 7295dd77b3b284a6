//! Who does what, where: roles, devices and the records of `placement.json`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

/// A process's number under a launcher. With local actors, the learner is rank 0 and they follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank(pub usize);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Learner,
    Actor,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Learner { "learner" } else { "actor" })
    }
}

/// A device as the user asks for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceSpec {
    Auto,
    Cpu,
    /// Any usable GPU.
    Cuda,
    /// A position among the GPUs that the rank inherited.
    Index(usize),
    /// `GPU-…` or `MIG-…`, or the start of one.
    Uuid(String),
}

impl FromStr for DeviceSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let which = lower.strip_prefix("cuda:").unwrap_or_default();
        match (lower.as_str(), which.split_once('-')) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda),
            (_, Some((kind @ ("gpu" | "mig"), id))) if !id.is_empty() => {
                Ok(Self::Uuid(format!("{}-{id}", kind.to_uppercase())))
            }
            _ => which.parse().map(Self::Index).map_err(|_| {
                format!("`{text}` is no device: use auto, cpu, cuda, cuda:N, cuda:GPU-<uuid> or cuda:MIG-<uuid>")
            }),
        }
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda => f.write_str("cuda"),
            Self::Index(index) => write!(f, "cuda:{index}"),
            Self::Uuid(uuid) => write!(f, "cuda:{uuid}"),
        }
    }
}

impl TryFrom<String> for DeviceSpec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DeviceSpec> for String {
    fn from(device: DeviceSpec) -> Self {
        device.to_string()
    }
}

/// One process's line in `placement.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// `None` for a service actor.
    pub rank: Option<Rank>,
    pub host: String,
    /// The process that does the role's work, once it runs.
    pub pid: Option<u32>,
    pub role: Role,
    /// `cpu`, or `cuda:N` with N counted among the GPUs that the rank inherited.
    pub device: String,
    pub gpu_uuid: Option<String>,
    /// Why it has this role and device.
    pub why: String,
}

impl Member {
    /// How messages and `summary.json` name it. A rank keeps its name across restarts.
    pub fn name(&self) -> String {
        match self.rank {
            Some(rank) => format!("rank {rank} ({})", self.host),
            None => format!("{} {} ({})", self.role, self.pid.unwrap_or_default(), self.host),
        }
    }
}

/// The number of the signal that asked this process to stop, or 0.
#[derive(Clone, Default)]
pub struct StopSignal(pub Arc<AtomicUsize>);

impl StopSignal {
    pub fn get(&self) -> Option<u8> {
        u8::try_from(self.0.load(Ordering::Relaxed)).ok().filter(|&signal| signal != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_read_as_users_type_them() {
        assert_eq!("CUDA:1".parse(), Ok(DeviceSpec::Index(1)));
        assert_eq!("cuda:gpu-0A1b".parse(), Ok(DeviceSpec::Uuid("GPU-0a1b".into())));
        for bad in ["gpu", "cuda:", "cuda:-1", "cuda:GPU-", "0"] {
            assert!(bad.parse::<DeviceSpec>().is_err(), "{bad}");
        }
    }
}
