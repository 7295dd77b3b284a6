//! The words that every part of troupe shares: config, spaces, trajectories and seeds.
//!
//! This crate knows nothing of gRPC, MPI, CUDA or networks' arithmetic.

pub mod actions;
pub mod config;
pub mod error;
pub mod limits;
pub mod process;
pub mod roles;
pub mod say;
pub mod seed;
pub mod space;
pub mod trajectory;
