//! The words of `allow`. Each waives one kind of refusal.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Config;
use crate::error::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Waiver {
    ChangedCode,
    ChangedSettings,
    ForeignCode,
    Crashes,
    SharedState,
    ZeroSumTarget,
    // `python/troupe/_host/waivers.py` makes the refusals of the rest.
    AssumedAutoreset,
    ChangedActions,
    CroppedGame,
    RoundedObservations,
    RunningStatistics,
    UnmaskedEndings,
}

impl Waiver {
    /// Whether a resume keeps it. One that accepts a change must not accept the next change too.
    pub fn lasts(self) -> bool {
        !matches!(self, Self::ChangedCode | Self::ChangedSettings | Self::ForeignCode)
    }

    pub fn refusal(self, cause: impl fmt::Display, fix: impl fmt::Display) -> Refusal {
        Refusal(format!("{cause}\n  fix: {fix}; or accept it with --allow {self}"))
    }
}

impl fmt::Display for Waiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Config {
    pub fn allows(&self, waiver: Waiver) -> bool {
        self.allow.contains(&waiver)
    }

    /// A refusal, unless the user has waived it.
    pub fn refuse(&self, waiver: Waiver, cause: impl fmt::Display, fix: impl fmt::Display) -> Result<(), Refusal> {
        if self.allows(waiver) { Ok(()) } else { Err(waiver.refusal(cause, fix)) }
    }
}
