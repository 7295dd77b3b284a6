//! The learner: it leases environments to actors, trains on what they send, and keeps the run's folder current.
//!
//! This crate knows nothing of environments, launchers, devices or any one algorithm.

pub mod budget;
mod dispatch;
mod job;
mod recorder;
mod run;
mod spool;
mod stalling;
mod timing;
mod unseen;

pub use self::dispatch::check_identity;
pub use self::job::{Answer, Callback, Decisions, Job, Listeners, Resources, Security};
pub use self::recorder::progress_line;
pub use self::run::run;
pub use self::spool::Spool;
