//! Networks over one flat parameter vector: their description, backends, distributions and files.
//!
//! This crate knows nothing of environments, losses or the wire.

mod acting;
pub mod autograd;
mod backend;
mod distribution;
mod file;
mod image;
mod init;
mod inputs;
mod moments;
mod native;
mod network;
mod onnx;
pub mod parity;
mod scorer;

pub use self::acting::Acting;
pub use self::backend::{Adam, Backend, Block, Heads, Inputs, Loss, MakeBackend, Sequence, Sequences, Tally, Use};
pub use self::distribution::Distribution;
pub use self::file::Policy;
pub use self::image::{Image, Pixels};
pub use self::inputs::{Encoding, InputLayout, Scaling};
pub use self::moments::Moments;
pub use self::native::Native;
pub use self::network::{Dense, Layer, Network, Recurrence};
pub use self::scorer::Scorer;
