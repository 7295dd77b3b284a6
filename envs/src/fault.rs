//! What has gone wrong with an environment.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    /// It raised, hung or crashed. A new instance may do better.
    Failed,
    /// It was lost with its process, through no fault of its own.
    Bystander,
    /// It returned what no environment may.
    Breach,
    /// It cannot be made in this process at all.
    Unusable,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub what: String,
    /// A traceback, or the last output.
    pub detail: String,
    /// The position, among all of the run's, of the call that failed.
    #[serde(default)]
    pub call: Option<usize>,
    /// The index of the instance, until `what` names it.
    #[serde(skip)]
    pub(crate) instance: Option<usize>,
}

impl Fault {
    pub fn new(kind: FaultKind, what: impl std::fmt::Display) -> Self {
        Self { kind, what: format!("{what:#}"), detail: String::new(), call: None, instance: None }
    }

    pub fn with_no_call(self) -> Self {
        Self { call: None, ..self }
    }

    pub(crate) fn of(self, index: usize) -> Self {
        Self { instance: Some(index), ..self }
    }
}
