//! Methods that a run calls on its training environments.

use serde::{Deserialize, Serialize};

/// An environment gets all of a run's calls, in order, however often it is made anew.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// It is made before an environment first acts on these weights, or on later ones.
    pub version: u64,
    pub method: String,
    /// JSON, which only Python reads.
    pub arguments: String,
}
