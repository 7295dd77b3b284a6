//! The learner: it leases environments to actors, trains on what they send, and keeps the run's folder.
//!
//! This crate knows nothing of environments, launchers or devices.

mod algorithm;
pub mod budget;
mod dispatch;
mod recorder;
pub mod report;
mod run;
mod state;
mod store;
mod timing;
mod unseen;

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use troupe_common::roles::StopSignal;
use troupe_policy::MakeBackend;
use troupe_policy::autograd::Blueprint;

pub use self::dispatch::{Identity, Listeners};
pub use self::recorder::progress_line;
pub use self::run::run;
pub use self::store::checkpoint::open_policy;
pub use self::store::{Claim, claim, has_work, is_run_folder, run_folder_of};

/// What the supervisor settles once, and gives to each learner that it starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub run_id: String,
    /// The text of `config.toml`.
    pub config: String,
    pub folder: PathBuf,
    pub placement: report::Placement,
    /// Actors that the first leases wait for.
    pub actors: usize,
    pub token: Option<String>,
    pub identity: Option<Identity>,
    /// When the command started, which `stop_after` counts from.
    pub started: SystemTime,
}

/// What the process gives its learner.
pub struct Equipment<'a> {
    pub blueprints: &'a [Blueprint],
    pub backend: MakeBackend<'a>,
    /// Tries the device out, while the actors make their environments.
    pub check_device: &'a dyn Fn() -> anyhow::Result<()>,
    pub stop: StopSignal,
    /// Called after each checkpoint.
    pub progress: &'a dyn Fn(),
}
