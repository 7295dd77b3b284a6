//! A run from its start or its checkpoint to its end: collect, update, publish, save.

mod start;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use troupe_common::config::{Config, Schedule};
use troupe_common::error::Refusal;
use troupe_common::origin::{self, Origin};
use troupe_common::roles::Role;
use troupe_common::{say, sha256};
use troupe_policy::Policy;

use crate::algorithm::{Stats, Trainer};
use crate::dispatch::{Dispatch, Expected, Handover, Listeners, News};
use crate::recorder::Recorder;
use crate::report::{Outcome, Status, Summary};
use crate::state::{Progress, State};
use crate::store::checkpoint::{Checkpoint, open_policy};
use crate::store::{Saver, has_work, read_json, replace, retry};
use crate::timing::Times;
use crate::{Equipment, Job, unseen};

/// How often a waiting learner looks for a reason to stop.
const POLL: Duration = Duration::from_millis(20);

struct Run<'a> {
    job: &'a Job,
    config: &'a Config,
    equipment: &'a Equipment<'a>,
    dispatch: &'a Dispatch,
    recorder: Recorder<'a>,
    saver: Saver<'a>,
    weights_sha256: Option<String>,
    /// The score of `best.safetensors`, which may be newer than the checkpoint.
    best: Option<f64>,
    origin: Origin,
}

/// Trains until the run ends, and leaves its folder saying how it did, on an error too.
pub fn run(job: &Job, listeners: Listeners, equipment: &Equipment) -> Result<Summary> {
    let config = &Config::from_toml(&job.config, "the run's config")?;
    let earlier =
        read_json::<Summary>(&job.folder.join("summary.json")).ok().filter(|summary| summary.run_id == job.run_id);
    match earlier {
        None => run_once(job, config, listeners, equipment, true),
        // The last learner died while it saw the actors off.
        Some(Summary { error: Some(error), .. }) => bail!(error),
        Some(summary) if summary.status != Outcome::Running => Ok(summary),
        // Work has been done, so whatever goes wrong now is no refusal.
        Some(_) => run_once(job, config, listeners, equipment, false).map_err(|error| anyhow!("{error:#}")),
    }
}

fn run_once(
    job: &Job,
    config: &Config,
    listeners: Listeners,
    equipment: &Equipment,
    is_first: bool,
) -> Result<Summary> {
    let mut resumed = Checkpoint::resume(&job.folder, equipment.blueprints)?;
    let initial = config
        .init_from
        .as_ref()
        .filter(|_| resumed.is_none())
        .map(|path| open_policy(path, equipment.blueprints).map(|(policy, _)| policy))
        .transpose()?;
    let mut origin = match (&resumed, &initial) {
        (Some(checkpoint), _) => checkpoint.state.policy.origin.clone(),
        (_, Some(Policy { origin, .. })) => Origin::under(origin.rules, origin.details.read_by),
        _ => Origin::new(),
    };
    origin.settle(&job.folder);
    let is_service = job.placement.ranks.len() == 1;
    if let Some(directory) = origin.workplace(false).filter(|_| !is_service) {
        origin::announce_workplace(&directory);
    }
    let spaces = match (&resumed, &initial) {
        (Some(checkpoint), _) => Some((checkpoint.state.policy.network.spaces.clone(), "the checkpoint".into())),
        (_, policy) => {
            policy.as_ref().map(|policy| (policy.network.spaces.clone(), "the policy of --init-from".into()))
        }
    };
    // A resume may still be refused for its spaces, and then changes nothing.
    let names = ["config.toml", "summary.json", "placement.json"].map(|name| job.folder.join(name));
    let before: Vec<_> =
        names.iter().filter(|_| resumed.is_some()).filter_map(|path| Some((path, std::fs::read(path).ok()?))).collect();

    let mut placement = job.placement.clone();
    let learner =
        placement.ranks.iter_mut().find(|member| member.role == Role::Learner).expect("a placement has a learner");
    learner.pid = Some(std::process::id());
    let (name, summary) = (
        job.placement.learner_name(),
        Summary {
            run_id: job.run_id.clone(),
            env: config.env.clone(),
            planned_steps: config.steps,
            device: learner.device.clone(),
            ..Summary::default()
        },
    );
    let progress = resumed.as_ref().map_or_else(Progress::default, |checkpoint| checkpoint.state.progress.clone());
    let recorder = Recorder::new(config, job.folder.clone(), Status { summary, placement }, &progress);
    retry(|| recorder.write_first_files()).map_err(Refusal::of)?;
    let dispatch = Dispatch::start(
        job,
        config,
        listeners,
        resumed.as_ref().map(|checkpoint| &checkpoint.state),
        Expected { spaces, origin: origin.clone() },
        recorder.status.clone(),
    )?;
    if let Some(checkpoint) = &mut resumed {
        announce_resume(config, &checkpoint.state)?;
        checkpoint.state.policy.config.clone_from(&job.config);
    }
    let saver = Saver::new(job.folder.clone(), &config.checkpoint, equipment.progress);
    let weights_sha256 =
        resumed.as_ref().map(|checkpoint| sha256(bytemuck::cast_slice(&checkpoint.state.policy.parameters)));
    if config.eval.every > config.updates() * config.batch_steps() as u64 {
        say::warning("eval.every is more than the run's steps, so there will be no evaluation");
    }
    let mut run =
        Run { job, config, equipment, dispatch: &dispatch, recorder, saver, weights_sha256, best: None, origin };
    let result = run.start_and_train(resumed, initial, &name);

    let (outcome, error) =
        result.as_ref().map_or_else(|error| (Outcome::Failed, Some(format!("{error:#}"))), |outcome| (*outcome, None));
    let (summary, written) = run.recorder.finish(outcome, error, run.weights_sha256.take());
    dispatch.finish(&outcome.to_string(), is_service && outcome == Outcome::Stopped && equipment.stop.get().is_some());
    if is_first && result.as_ref().is_err_and(|error| error.is::<Refusal>()) {
        if before.is_empty() && !has_work(&job.folder) {
            // Or the next command would start from these settings.
            std::fs::remove_file(&names[0])?;
        }
        before.iter().try_for_each(|(path, bytes)| replace(path, &[bytes], true))?;
    }
    result.and(written).map(|()| summary)
}

fn announce_resume(config: &Config, state: &State) -> Result<()> {
    let before = Config::from_toml(&state.policy.config, "the checkpoint's config")?;
    say::note(format_args!("resuming from update {}, step {}", state.progress.updates, state.progress.steps));
    before
        .differences(config)
        .iter()
        .filter(|(key, _)| key != "out")
        .for_each(|(_, text)| say::note(format_args!("  changed {text}")));
    if config.steps > before.steps && config.train.lr_schedule == Schedule::Linear {
        say::note("  the learning rate now decays to 0 at the new `steps`, so it rises again from where it was");
    }
    Ok(())
}

/// Names the learner in an error of its own, and keeps a refusal one.
fn blame(name: &str, error: anyhow::Error) -> anyhow::Error {
    let text = format!("{name}: {error:#}");
    if error.is::<Refusal>() { Refusal(text).into() } else { anyhow!(text) }
}

impl Run<'_> {
    fn start_and_train(&mut self, resumed: Option<Checkpoint>, initial: Option<Policy>, name: &str) -> Result<Outcome> {
        (self.equipment.check_device)().map_err(|error| blame(name, error))?;
        let (spaces, details) = match self.next_news()? {
            Some(News::Spaces(spaces, details)) => (spaces, details),
            Some(_) => bail!("a batch came before any weights were sent"),
            None => return Ok(Outcome::Stopped),
        };
        let (mut state, mut trainer) =
            self.start(&spaces, details, resumed, initial).map_err(|error| blame(name, error))?;
        let first_update = state.progress.updates;
        let mut is_at_edge = true;
        let outcome = self
            .train(&mut state, &mut trainer, &mut is_at_edge)
            .map_err(|error| if is_at_edge { error } else { blame(name, error) });
        self.recorder.write_line(&state.progress);
        self.weights_sha256 = Some(sha256(bytemuck::cast_slice(&state.policy.parameters)));
        // The optimiser of an update that failed half way belongs to no edge, but the policy is whole.
        let saved = match (&outcome, is_at_edge) {
            (Err(_), _) if state.progress.updates == first_update => Ok(()),
            (_, true) => checkpoint(&state, &trainer, &self.recorder).and_then(|last| self.saver.save_last(&last)),
            (_, false) => {
                self.saver.settle();
                retry(|| replace(&self.job.folder.join("policy.safetensors"), &[&state.policy.to_bytes()?], true))
            }
        };
        outcome.and_then(|outcome| saved.map(|()| outcome).map_err(|error| blame(name, error)))
    }

    fn train(&mut self, state: &mut State, trainer: &mut Trainer, is_at_edge: &mut bool) -> Result<Outcome> {
        loop {
            if self.config.stop_at_return.is_some_and(|target| state.progress.reaches(target)) {
                return Ok(Outcome::Solved);
            }
            if state.progress.steps >= self.config.steps {
                return Ok(Outcome::Finished);
            }
            self.dispatch.publish(state);
            let asked = Instant::now();
            self.saver.poll(|| {
                self.recorder.write_line(&state.progress);
                checkpoint(state, trainer, &self.recorder)
            })?;
            let Some(News::Batch(batch)) = self.next_news()? else { return Ok(Outcome::Stopped) };
            let began = Instant::now();
            *is_at_edge = false;
            let (steps_before, mut stats) = (state.progress.steps, trainer.update(state, &batch.delivered)?);
            *is_at_edge = true;
            if state.progress.updates == 1 {
                unseen::warnings(&state.policy, &batch.delivered).iter().for_each(say::warning);
            }
            self.count_dropped(&mut state.progress, batch.dropped);
            let (times, every) = (times(&batch, began - asked, began.elapsed()), self.config.eval.every);
            let is_due = state.progress.steps.checked_div(every) > steps_before.checked_div(every);
            let evaluated = if is_due { self.evaluate(state, &mut stats) } else { Ok(()) };
            self.recorder.update(&state.progress, stats, times, batch.actors);
            evaluated?;
        }
    }

    /// Has an actor play the policy as it is now, and keeps it if it is the best so far.
    fn evaluate(&mut self, state: &State, stats: &mut Stats) -> Result<()> {
        self.dispatch.evaluate(state);
        let scores = match self.next_news()? {
            Some(News::Evaluated(scores)) if !scores.is_empty() => scores,
            news => {
                let why = if news.is_some() { "none of the actors can evaluate" } else { "the run is stopping" };
                say::warning(format_args!("the evaluation at step {} is skipped: {why}", state.progress.steps));
                return Ok(());
            }
        };
        let (mean, deviation) = crate::report::mean_and_deviation(&scores);
        (stats.eval_return_mean, stats.eval_return_std) = (Some(mean), Some(deviation));
        // Of equal ones, the later has had more training.
        if Some(mean) >= self.best {
            let best = Policy { score: Some(mean), ..state.policy.clone() };
            retry(|| replace(&self.job.folder.join("best.safetensors"), &[&best.to_bytes()?], true))?;
            self.best = best.score;
        }
        Ok(())
    }

    /// `None` once the run is to stop. The dispatcher says meanwhile what is being waited for.
    fn next_news(&mut self) -> Result<Option<News>> {
        let is_late =
            |limit: troupe_common::config::Span| self.job.started.elapsed().is_ok_and(|elapsed| elapsed >= limit.0);
        while self.equipment.stop.get().is_none() && !self.config.stop_after.is_some_and(is_late) {
            if let Some(news) = self.dispatch.news(POLL)? {
                return Ok(Some(news));
            }
            self.recorder.refresh();
        }
        Ok(None)
    }

    fn count_dropped(&self, progress: &mut Progress, dropped: u64) {
        if dropped > 0 && progress.dropped == 0 {
            let limit = self.config.max_lag;
            say::warning(format_args!(
                "a trajectory more than {limit} updates old (max_lag) was dropped; summary.json counts them"
            ));
        }
        progress.dropped += dropped;
    }
}

fn checkpoint(state: &State, trainer: &Trainer, recorder: &Recorder) -> Result<Checkpoint> {
    let mut state = state.clone();
    state.progress.seconds = recorder.seconds();
    Ok(Checkpoint { state, moments: trainer.backend.moments()? })
}

fn times(batch: &Handover, waiting: Duration, learning: Duration) -> Times {
    let actors = batch.delivered.iter().map(|part| &part.actor).collect::<BTreeSet<_>>().len() as f64;
    let mean = |of: fn(troupe_common::trajectory::ActorTime) -> f32| {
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
