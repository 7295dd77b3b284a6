//! How the ranks meet, what is checked before a run goes on, and the process and the device of each role.

pub mod device;
pub mod meeting;
pub mod probe;
pub mod resume;
pub mod role;
