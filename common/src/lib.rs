//! The words that every part of troupe shares: config, spaces, trajectories and seeds.
//!
//! This crate knows nothing of gRPC, MPI, CUDA or networks' arithmetic.

pub mod actions;
pub mod config;
pub mod error;
pub mod limits;
pub mod origin;
pub mod process;
pub mod roles;
pub mod say;
pub mod seed;
pub mod space;
pub mod trajectory;

/// In hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(bytes))
}
