//! Starting a run's processes: the launcher, the MPI rendezvous, placement and its diagnosis, the supervisor.
//!
//! This crate knows nothing of learning. GPUs reach it as values, and it is the only one that names MPI.

pub mod control;
pub mod cores;
mod diagnosis;
mod hardware;
mod launcher;
pub mod listen;
#[cfg(any(feature = "mpi", feature = "mpi-runtime"))]
mod mpi_ffi;
mod placement;
pub mod supervisor;
mod world;

pub use self::diagnosis::{Problem, problems};
pub use self::hardware::{Cuda, Gpu, Hardware, Library, Misfit};
pub use self::launcher::{Launcher, is_on_terminal};
pub use self::placement::{PlacementRequest, Unplaced, place, spares, table};
pub use self::world::{World, mpi_build, mpi_library};
