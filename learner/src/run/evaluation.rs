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
use crate::recorder::{EVALUATION_MEAN, Findings};

pub(super) struct Evaluations {
    best: Option<f64>,
}

impl Evaluations {
    pub fn new(run: &Run) -> Self {
        Self { best: run.job.folder.best_score(run.resources.blueprints) }
    }

    /// Call it before the newest weights are published, so that no batch comes first.
    pub fn play_if_due(
        &mut self,
        run: &mut Run,
        state: &mut State,
        algorithms: &Algorithms,
        findings: &mut Findings,
    ) -> Result<()> {
        if !state.has_passed(run.job.config.eval.every) {
            return Ok(());
        }
        run.dispatch.evaluate(state.newest());
        let (returns, means) = match run.next_news()? {
            Some(News::Evaluated(returns, means)) if !returns.is_empty() => (returns, means),
            news => {
                let why = if news.is_some() { "none of the actors can evaluate" } else { "the run is stopping" };
                say::warning(format_args!("the evaluation at step {} is skipped: {why}", state.progress.steps));
                return Ok(());
            }
        };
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
        Ok(())
    }
}
