//! The wire: `troupe/v1/troupe.proto`, checked conversions of its messages, chunking and credentials.
//!
//! This crate knows nothing of leases, networks or environments.

mod chunks;
mod client;
mod convert;

pub use self::chunks::{Assembly, CHUNK_BYTES, chunks};
pub use self::client::{Address, Credentials, connect};
pub use self::convert::{PolicyWeights, Weights, decode_trajectory, encode_trajectory};

pub mod v1 {
    tonic::include_proto!("troupe.v1");
}

/// Raised only for a change that an older peer would misread.
pub const PROTOCOL: u32 = 1;
/// The names in `Hello.abilities`.
pub mod ability {
    /// It reads the tables that stand for a tuple, `None` and the like in `env_args` and `wrappers`.
    pub const PYTHON_VALUES: &str = "python-values";
    /// It runs convolutions on images that are not `uint8`.
    pub const ANY_IMAGES: &str = "any-images";
    /// It makes environments from the pickles in `code.env`.
    pub const SCRIPT_CODE: &str = "script-code";
    /// It runs `network.encoder`.
    pub const ENCODERS: &str = "encoders";
    /// It takes `Call`.
    pub const CALLS: &str = "calls";
    /// It acts and explores as SAC, TD3 and DQN do.
    pub const OFF_POLICY: &str = "off-policy";
    /// It runs `network.layer_norm`.
    pub const LAYER_NORM: &str = "layer-norm";
    /// It steps vector and PettingZoo environments, with several policies and with opponents.
    pub const SLOTS: &str = "slots";
    /// It knows the keys for demonstrations, curricula, self-play, `log.sum` and evaluation's own environment.
    pub const STUDIES: &str = "studies";
    pub const ALL: &[&str] =
        &[PYTHON_VALUES, ANY_IMAGES, SCRIPT_CODE, ENCODERS, CALLS, OFF_POLICY, LAYER_NORM, SLOTS, STUDIES];
}
/// For the reflection service.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// HTTP/2's flow-control window. The default of 64 kB would idle a fast link between round trips.
pub const WINDOW_BYTES: u32 = 4 << 20;
/// HTTP/2's largest frame. The default of 16 kB costs a system call or two for each.
pub const FRAME_BYTES: u32 = 1 << 20;

impl From<v1::from_actor::Message> for v1::FromActor {
    fn from(message: v1::from_actor::Message) -> Self {
        Self { message: Some(message) }
    }
}

impl From<v1::to_actor::Message> for v1::ToActor {
    fn from(message: v1::to_actor::Message) -> Self {
        Self { message: Some(message) }
    }
}
