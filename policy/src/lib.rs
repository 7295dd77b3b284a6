//! Networks over one flat parameter vector: their description, distributions, acting and files.
//!
//! This crate knows nothing of environments, losses, devices or the wire.

mod acting;
mod critics;
mod custom;
mod description;
mod distribution;
mod encoder;
mod file;
mod forward;
mod head;
mod image;
mod init;
mod inputs;
mod layout;
mod moments;
mod network;
mod onnx;
mod policies;

use std::path::Path;

use anyhow::Result;
use troupe_common::config::Config;
use troupe_common::origin::Rules;
use troupe_common::space::Spaces;
use troupe_graph::{Engine, Plan};

pub use self::acting::{Acting, Decision, Manner};
pub use self::critics::Critics;
pub use self::custom::{Blueprint, CustomNetwork, Sizes};
pub use self::distribution::Distribution;
pub use self::encoder::Encoder;
pub use self::forward::{FrameColumns, Memory, ObservationColumns, Outputs};
pub use self::head::Head;
pub use self::image::{Image, Pixels};
pub use self::inputs::{Encoding, InputLayout, Scaling, number_name};
pub use self::moments::Moments;
pub use self::network::Network;
pub use self::policies::{Policies, Policy, circumstances, networks, trajectory_shapes};

/// How the program makes a run's network. An encoder's code is found from the directory, if there is one.
pub type MakeNetwork<'a> = &'a dyn Fn(&Config, &Spaces, Rules, Option<&Path>) -> Result<Network>;
/// How the program hands a device to whatever has made a plan for this network.
pub type MakeEngine<'a> = &'a dyn Fn(&Plan, &Network) -> Result<Box<dyn Engine>>;
