//! What others read of a run: `summary.json`, `placement.json` and `troupe status`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use troupe_common::config::{Config, Precision, Waiver};
use troupe_common::experiment::Change;
use troupe_common::origin::{Origin, Sources};
use troupe_common::roles::{Member, Role};
use troupe_common::say;

use crate::lock::was_killed;
use crate::{Ending, Folder};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    #[default]
    Running,
    Finished,
    Solved,
    Stopped,
    Failed,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contribution {
    pub name: String,
    pub steps: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub status: Outcome,
    pub error: Option<String>,
    /// New for each command, and the same for a learner that its supervisor starts again.
    pub run_id: String,
    pub env: String,
    pub steps: u64,
    pub planned_steps: u64,
    pub updates: u64,
    pub gradient_steps: u64,
    pub episodes: u64,
    pub seconds: f64,
    pub steps_per_s: f64,
    pub restarts: u64,
    /// Episodes that a fault of their environment has ended.
    pub crashes: u64,
    /// Trajectories older than `max_lag`.
    pub dropped: u64,
    /// Chunks for a lease that their sender did not hold.
    pub dropped_chunks: u64,
    pub return_mean: Option<f64>,
    #[serde(flatten)]
    pub scores: Scores,
    pub device: String,
    #[serde(flatten)]
    pub arithmetic: Arithmetic,
    /// Known once the run has ended.
    pub weights_sha256: Option<String>,
    pub actors: Vec<Contribution>,
    pub learner_wait: f64,
    pub bottleneck: Option<String>,
    /// The likely cause, once half of a new run has passed with no gain.
    pub not_learning: Option<String>,
    /// Set while nothing advances.
    pub waiting_for: Option<String>,
    /// These three are as in its policies' origin.
    pub waived: BTreeSet<Waiver>,
    pub changes: Vec<Change>,
    pub code: Sources,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extended_from: Vec<Ending>,
}

/// The latest of the figures that only some runs have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scores {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub success_rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool_score: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub random_score: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_return_mean: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_success_rate: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_out_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<usize>,
}

impl Scores {
    /// Each that it has, in words.
    pub fn phrases(&self) -> Vec<String> {
        let share = |name, value: Option<f64>| value.map(|share| format!("{name} {:.0}%", 100.0 * share));
        let number = |name, value: Option<f64>| value.map(|value| format!("{name} {}", say::number(value)));
        let all = [
            share("success", self.success_rate),
            self.level.map(|level| format!("level {level}")),
            share("against the pool", self.pool_score),
            share("against random play", self.random_score),
            number("evaluation", self.eval_return_mean.filter(|_| self.random_score.is_none())),
            share("evaluation success", self.eval_success_rate),
            number("held-out loss", self.held_out_loss),
        ];
        all.into_iter().flatten().collect()
    }

    /// Whether the mean return of training episodes says nothing.
    pub fn replace_return(&self) -> bool {
        self.pool_score.or(self.held_out_loss).is_some()
    }
}

/// How the learner computes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Arithmetic {
    /// Never `auto`.
    pub precision: Option<Precision>,
    /// On a CPU, with troupe's own kernels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuMode>,
}

impl std::fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} on a {}",
            self.precision.unwrap_or(Precision::F32),
            if self.gpu.is_some() { "GPU" } else { "CPU" }
        )?;
        if self.gpu.as_ref().is_some_and(|gpu| gpu.implicit_convolutions == Some(true)) {
            f.write_str(" with implicit convolutions")?;
        }
        self.instructions.iter().try_for_each(|name| write!(f, " with {name}"))
    }
}

/// How a learner on a GPU computes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuMode {
    pub precision: Precision,
    pub graphs: bool,
    /// For a network that has convolutions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub implicit_convolutions: Option<bool>,
    /// Why these are not what the config asks for.
    pub fallback: Option<String>,
}

impl Summary {
    /// Whether its run would have nothing left to do under this config.
    pub fn is_done(&self, config: &Config) -> bool {
        match self.status {
            Outcome::Finished => self.steps >= config.steps,
            Outcome::Solved => config.stop_at_return.is_some_and(|target| self.return_mean >= Some(target)),
            _ => false,
        }
    }

    pub fn set_origin(&mut self, origin: &Origin) {
        self.waived.clone_from(&origin.waived);
        self.changes.clone_from(&origin.changes);
        self.code.clone_from(&origin.details.sources);
    }

    /// For a run whose learner did not live to say so itself.
    pub fn record_failure(folder: &Folder, error: &anyhow::Error) -> Result<()> {
        let error = Some(format!("{error:#}"));
        folder.write_summary(&Self { status: Outcome::Failed, error, ..folder.summary().unwrap_or_default() })
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    pub launcher: String,
    pub address: String,
    pub ranks: Vec<Member>,
}

impl Placement {
    /// How messages name the learner. Only under a launcher is its rank worth naming.
    pub fn learner_name(&self) -> String {
        match self.learner() {
            Some(learner) if self.launcher != "none" => learner.name(),
            Some(Member { rank: Some(rank), .. }) if self.ranks.len() > 1 => format!("the learner (rank {rank})"),
            _ => "the learner".into(),
        }
    }

    pub fn learner(&self) -> Option<&Member> {
        self.ranks.iter().find(|member| member.role == Role::Learner)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(flatten)]
    pub placement: Placement,
}

impl Status {
    pub fn of_folder(folder: &Folder) -> Result<Self> {
        // A run that ends between the two looks must not seem killed, so the summary is read last.
        let placement = folder.placement();
        let is_dead = placement.as_ref().is_ok_and(|placement| was_killed(folder, placement));
        let mut summary = folder.summary()?;
        if summary.status == Outcome::Running && is_dead {
            (summary.status, summary.error) =
                (Outcome::Failed, Some("it was killed; the same command resumes it".into()));
        }
        Ok(Self { summary, placement: placement? })
    }
}
