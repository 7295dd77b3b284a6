//! What others read of a run: `summary.json`, `placement.json`, `troupe status` and Prometheus.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use troupe_common::roles::{Member, Role};

use crate::store::{read_json, was_killed, write_json};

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
    pub episodes: u64,
    pub seconds: f64,
    pub steps_per_s: f64,
    pub restarts: u64,
    /// Trajectories older than `max_lag`.
    pub dropped: u64,
    /// Chunks for a lease that their sender did not hold.
    pub dropped_chunks: u64,
    pub return_mean: Option<f64>,
    pub device: String,
    /// Known once the run has ended.
    pub weights_sha256: Option<String>,
    pub actors: Vec<Contribution>,
    pub learner_wait: f64,
    pub bottleneck: Option<String>,
    /// Set while nothing advances.
    pub waiting_for: Option<String>,
}

impl Summary {
    /// For a run whose learner did not live to say so itself.
    pub fn record_failure(folder: &Path, error: &anyhow::Error) -> Result<()> {
        let path = folder.join("summary.json");
        write_json(
            &path,
            &Self {
                status: Outcome::Failed,
                error: Some(format!("{error:#}")),
                ..read_json(&path).unwrap_or_default()
            },
        )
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
    pub fn of_folder(folder: &Path) -> Result<Self> {
        // A run that ends between the two looks must not seem killed, so the summary is read last.
        let placement = read_json(&folder.join("placement.json"));
        let is_dead = placement.as_ref().is_ok_and(|placement| was_killed(folder, placement));
        let mut summary: Summary = read_json(&folder.join("summary.json"))?;
        if summary.status == Outcome::Running && is_dead {
            (summary.status, summary.error) =
                (Outcome::Failed, Some("it was killed; the same command resumes it".into()));
        }
        Ok(Self { summary, placement: placement? })
    }

    pub fn prometheus(&self) -> String {
        let (summary, mut page) = (&self.summary, String::new());
        let actors = self.placement.ranks.iter().filter(|member| member.role == Role::Actor).count();
        for (name, help, value) in [
            ("steps_total", "Environment steps trained on.", summary.steps as f64),
            ("updates_total", "Updates done.", summary.updates as f64),
            ("episodes_total", "Episodes finished.", summary.episodes as f64),
            ("restarts_total", "Groups whose episodes were started again.", summary.restarts as f64),
            ("dropped_total", "Trajectories dropped for their age.", summary.dropped as f64),
            ("steps_per_second", "Steps a second since this learner started.", summary.steps_per_s),
            ("return_mean", "Mean raw return of the last 100 episodes.", summary.return_mean.unwrap_or(f64::NAN)),
            ("learner_wait", "Share of its time that the learner waits for actors.", summary.learner_wait),
            ("actors", "Actors launched or connected.", actors as f64),
        ] {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP troupe_{name} {help}\n# TYPE troupe_{name} {kind}\ntroupe_{name} {value}");
        }
        page
    }
}

/// The standard deviation is that of the values themselves, not an estimate of a larger population's.
pub fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    // Equal values must show no spread, which rounding in their sum would give them.
    if let [first, rest @ ..] = values
        && rest.iter().all(|value| value == first)
    {
        return (*first, 0.0);
    }
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    (mean, (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt())
}
