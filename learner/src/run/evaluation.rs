//! Having an actor play the policy now and then, and keeping the best so far.

use anyhow::Result;
use troupe_common::metrics::mean_and_deviation;
use troupe_common::say;
use troupe_common::trajectory::Episode;
use troupe_policy::Policy;

use super::Run;
use super::algorithms::Algorithms;
use super::state::State;
use crate::dispatch::News;
use crate::recorder::EVALUATION_MEAN;

pub(super) struct Evaluations {
    best: Option<f64>,
}

impl Evaluations {
    pub fn new(run: &Run, algorithms: &Algorithms) -> Result<Self> {
        let changes = &algorithms.policies().each[0].origin.changes;
        Ok(Self { best: run.job.folder.best_score(changes, run.resources.blueprints)? })
    }

    /// Call it before the newest weights are published, so that no batch comes first. False if a stop cuts it off.
    ///
    /// One that `is_owed` ignores `stop_after`, or a run whose evaluations take longer than that would never advance.
    pub fn play_if_due(
        &mut self,
        run: &mut Run,
        state: &mut State,
        algorithms: &Algorithms,
        is_owed: bool,
    ) -> Result<bool> {
        if !state.has_passed(run.job.config.eval.every) {
            return Ok(true);
        }
        run.dispatch.evaluate(state.newest());
        let (returns, mut means) = match run
            .news_until(|run| if is_owed { run.resources.stop.get().is_some() } else { run.is_to_stop() })?
        {
            Some(News::Evaluated(returns, means)) if !returns.is_empty() => (returns, means),
            Some(_) => {
                let step = state.progress.steps;
                say::warning(format_args!("the evaluation at step {step} is skipped: none of the actors can evaluate"));
                return Ok(true);
            }
            None => return Ok(false),
        };
        if means.info(Episode::SUCCESS).is_some() {
            state.progress.has_success_key = true;
        } else if state.progress.has_success_key {
            means.info.push((Episode::SUCCESS.into(), 0.0));
        }
        let findings = run.recorder.findings();
        let (mean, deviation) = mean_and_deviation(&returns);
        findings.metrics.add(EVALUATION_MEAN, mean);
        findings.metrics.add("eval_return_std", deviation);
        means.outcome.inspect(|&score| findings.metrics.add("random_score", score));
        let scores = &mut state.progress.scores;
        scores.eval_return_mean = Some(mean);
        scores.eval_success_rate = means.info(Episode::SUCCESS);
        scores.random_score = means.outcome;
        findings.eval_info = means.info.into_iter().collect();
        findings.eval_returns = means.returns.into_iter().collect();
        // Of equal ones, the later has had more training.
        if Some(mean) >= self.best {
            run.job.folder.write_best(&algorithms.policies().map(|own| Policy { score: Some(mean), ..own }))?;
            self.best = Some(mean);
        }
        Ok(true)
    }
}
