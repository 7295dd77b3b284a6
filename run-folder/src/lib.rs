//! A run's folder: its names, its lock, its checkpoints, metrics and summary.
//!
//! This crate is the only one that knows what is in that folder. It knows nothing of algorithms or the wire.

mod blocks;
mod checkpoint;
mod claim;
mod events;
mod files;
mod folder;
mod lock;
mod policies;
mod progress;
mod saver;
mod series;
mod summary;

pub use self::checkpoint::{Checkpoint, Version};
pub use self::claim::{Claim, claim, foresee, is_done};
pub use self::files::{replace, retry};
pub use self::folder::{Folder, Undo};
pub use self::policies::{is_policy_name, open_policy, run_folder_of};
pub use self::progress::{Level, Progress};
pub use self::saver::Saver;
pub use self::series::Series;
pub use self::summary::{Contribution, GpuMode, Outcome, Placement, Scores, Status, Summary};
