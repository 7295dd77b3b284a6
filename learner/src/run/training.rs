//! The learner's loop: collect, update, publish, save.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use troupe_algorithms::Clock;
use troupe_common::calls::Call;
use troupe_common::metrics::Metrics;
use troupe_common::parts::Parts;
use troupe_common::say;
use troupe_common::trajectory::ActorTime;
use troupe_runs::{Checkpoint, Outcome, Saver};

use super::algorithms::Algorithms;
use super::evaluation::Evaluations;
use super::experience::Experience;
use super::state::State;
use super::{Run, curriculum};
use crate::dispatch::{Batch, FailedCall};
use crate::recorder::Findings;
use crate::timing::Times;
use crate::{budget, unseen};

pub(super) struct Training<'r, 'a> {
    run: &'r mut Run<'a>,
    experience: Box<dyn Experience + 'a>,
    algorithms: Algorithms,
    state: State,
    saver: Saver<'a>,
    evaluations: Evaluations,
    /// By the callback.
    is_stopped: bool,
}

enum Failure {
    /// The optimiser is half way through an update, so nothing can be resumed from it. The policy is whole.
    InUpdate(anyhow::Error),
    BetweenUpdates(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::BetweenUpdates(error)
    }
}

impl<'r, 'a> Training<'r, 'a> {
    pub fn new(
        run: &'r mut Run<'a>,
        experience: Box<dyn Experience + 'a>,
        algorithms: Algorithms,
        state: State,
    ) -> Self {
        let saver = Saver::new(run.job.folder.clone(), &run.job.config.checkpoint, run.resources.progress);
        let evaluations = Evaluations::new(run);
        Self { run, experience, algorithms, state, saver, evaluations, is_stopped: false }
    }

    fn train(&mut self) -> Result<Outcome, Failure> {
        curriculum::begin(&self.run.job.config, &mut self.state.progress);
        self.publish();
        while self.outcome().is_none() {
            let asked = Instant::now();
            let Some(batch) = self.experience.next_batch(self.run, &self.state, &self.algorithms)? else {
                return Ok(Outcome::Stopped);
            };
            let began = Instant::now();
            let mut findings = self.update(&batch).map_err(Failure::InUpdate)?;
            let times = times(&batch, began - asked, began.elapsed());
            let judged = self.judge(&batch, &mut findings);
            self.run.recorder.note(findings, times, batch.actors, self.state.steps_before);
            self.call_back_if_due();
            self.publish();
            self.run.recorder.record(&self.state.progress);
            judged?;
            self.check_memory()?;
            self.save_if_due()?;
        }
        Ok(self.outcome().unwrap_or_default())
    }

    /// All that follows from an update, and must be known before its weights are published.
    fn judge(&mut self, batch: &Batch, findings: &mut Findings) -> Result<()> {
        let job = self.run.job;
        if self.state.has_passed(job.config.save.every) {
            job.folder.write_saved(self.state.progress.steps, &self.algorithms.policies())?;
        }
        curriculum::follow(&job.config, &mut self.state.progress, &batch.delivered)?;
        self.experience.assess(&mut self.state, &self.algorithms, &mut findings.metrics)?;
        self.evaluations.play_if_due(self.run, &mut self.state, &self.algorithms, findings)
    }

    /// Trains to the end, and saves what there is to save.
    pub fn finish(mut self) -> Result<Outcome> {
        let first_update = self.state.progress.updates;
        let outcome = self.train();
        self.run.recorder.write_line(&self.state.progress);
        let policy = self.algorithms.policies();
        self.run.weights_sum = policy.weights_sum().ok();
        let saved = match &outcome {
            Err(_) if self.state.progress.updates == 0 => Ok(()),
            // Or no resume would get past it.
            Err(Failure::BetweenUpdates(error)) if error.is::<FailedCall>() => {
                error
                    .downcast_ref()
                    .inspect(|FailedCall { position, .. }| self.state.progress.calls.truncate(*position));
                self.checkpoint().and_then(|last| self.saver.save_last(&last))
            }
            Err(_) if self.state.progress.updates == first_update => Ok(()),
            Err(Failure::InUpdate(_)) => self.saver.save_policy_alone(&policy),
            _ => self.checkpoint().and_then(|last| self.saver.save_last(&last)),
        };
        match outcome {
            Ok(outcome) => saved.map(|()| outcome).map_err(|error| self.run.blame(error)),
            Err(Failure::InUpdate(error)) => Err(self.run.blame(anyhow!("{error:#}"))),
            Err(Failure::BetweenUpdates(error)) => Err(error),
        }
    }

    fn outcome(&self) -> Option<Outcome> {
        let config = &self.run.job.config;
        let is_reached = config.stop_at_return.is_some_and(|target| self.state.progress.reaches(target));
        if is_reached && curriculum::is_on_last_level(config, &self.state.progress) {
            return Some(Outcome::Solved);
        }
        (self.state.progress.steps >= config.steps)
            .then_some(Outcome::Finished)
            .or(self.is_stopped.then_some(Outcome::Stopped))
    }

    fn update(&mut self, Batch { delivered, dropped, .. }: &Batch) -> Result<Findings> {
        let config = &self.run.job.config;
        let (updates, steps) = (self.state.progress.updates, self.state.progress.steps);
        let new_steps: u64 = delivered.iter().map(|part| part.trajectory.environment_steps()).sum();
        let at = Clock { updates, steps, steps_after: steps + new_steps };
        let each = self.algorithms.update(delivered, &self.state, at)?;
        let mut metrics = Metrics::mean(&each);
        let lags = delivered.iter().map(|part| at.updates - part.version.0);
        metrics.add("lag_mean", lags.sum::<u64>() as f64 / delivered.len() as f64);

        let policies = self.algorithms.policies();
        self.state.advance(config, delivered, &policies);
        self.state.progress.gradient_steps = self.algorithms.gradient_steps();
        for (position, policy) in policies.each.iter().enumerate().filter(|_| at.updates == 0) {
            let trajectories = delivered.iter().map(|part| part.trajectory.of_policy(position));
            let label = policies.lineup.label(position);
            unseen::warnings(policy, trajectories).iter().for_each(|text| say::warning(format_args!("{label}{text}")));
        }
        if *dropped > 0 && self.state.progress.dropped == 0 {
            let limit = config.max_lag;
            say::warning(format_args!(
                "a trajectory more than {limit} updates old (max_lag) was dropped; summary.json counts them"
            ));
        }
        self.state.progress.dropped += dropped;
        let named = self.algorithms.lineup.names().into_iter().zip(each).filter(|_| policies.each.len() > 1);
        Ok(Findings { metrics, policies: named.collect(), ..Findings::default() })
    }

    /// How many of an image's frames are new at each step shows only once the run is under way.
    fn check_memory(&self) -> Result<()> {
        let Some(bytes) = self.algorithms.transition_bytes() else { return Ok(()) };
        budget::check_replay(&self.run.job.config, bytes).map_err(|refusal| anyhow!("{refusal}"))
    }

    fn call_back_if_due(&mut self) {
        let Some(callback) = self.run.resources.callback else { return };
        let is_due = self.run.recorder.is_logged(&self.state.progress) || self.outcome().is_some();
        let Some(line) = is_due.then(|| self.run.recorder.line(&self.state.progress)).flatten() else { return };
        let is_python = !self.algorithms.policies().first().origin.details.is_in_rust;
        let Some(decisions) = self.run.call_back(callback, &line, is_python) else { return };
        let progress = &mut self.state.progress;
        let version = progress.updates;
        progress.calls.extend(decisions.calls.into_iter().map(|(method, arguments)| Call {
            version,
            method,
            arguments,
        }));
        self.is_stopped = decisions.stops;
    }

    fn publish(&mut self) {
        if self.outcome().is_none() {
            self.experience.publish(self.run, &self.state);
        }
    }

    fn save_if_due(&mut self) -> Result<()> {
        if self.outcome().is_none() && self.saver.is_due()? {
            if self.run.recorder.is_logged(&self.state.progress) {
                self.run.recorder.write_line(&self.state.progress);
            }
            self.saver.start(self.checkpoint()?)?;
        }
        Ok(())
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        let State { progress, versions, opponents, snapshots, .. } = &self.state;
        let mut checkpoint = Checkpoint {
            policies: self.algorithms.policies(),
            progress: progress.clone(),
            versions: versions.clone(),
            opponents: opponents.clone(),
            snapshots: snapshots.clone(),
            parts: Parts::default(),
        };
        checkpoint.progress.seconds = self.run.recorder.seconds();
        self.experience.save(&mut checkpoint.parts);
        self.algorithms.save(&mut checkpoint.parts).map(|()| checkpoint)
    }
}

fn times(batch: &Batch, waiting: Duration, learning: Duration) -> Times {
    let actors = batch.delivered.iter().map(|part| &part.actor).collect::<BTreeSet<_>>().len() as f64;
    let mean = |of: fn(ActorTime) -> f32| {
        batch.delivered.iter().map(|part| f64::from(of(part.trajectory.time))).sum::<f64>() / actors
    };
    Times {
        environment: mean(|time| time.environment),
        inference: mean(|time| time.inference),
        transfer: batch.transfer.as_secs_f64(),
        waiting: waiting.as_secs_f64(),
        learning: learning.as_secs_f64(),
    }
}
