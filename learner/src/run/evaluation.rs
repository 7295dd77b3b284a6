//! Having an actor play the policy now and then, and keeping the best so far.

use anyhow::Result;
use troupe_algorithms::Algorithm;
use troupe_common::metrics::{Metrics, mean_and_deviation, passes_multiple};
use troupe_common::say;
use troupe_policy::Policy;

use super::Run;
use super::state::State;
use crate::dispatch::News;
use crate::recorder::EVALUATION_MEAN;

pub(super) struct Evaluations {
    best: Option<f64>,
    /// The run's step when it was last asked whether one is due.
    last_step: u64,
}

impl Evaluations {
    pub fn new(run: &Run, state: &State) -> Self {
        Self { best: run.job.folder.best_score(run.resources.blueprints), last_step: state.progress.steps }
    }

    /// Call it before the newest weights are published, so that no batch comes first.
    pub fn play_if_due(
        &mut self,
        run: &mut Run,
        state: &State,
        algorithm: &dyn Algorithm,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let step = state.progress.steps;
        if !passes_multiple(std::mem::replace(&mut self.last_step, step), step, run.job.config.eval.every) {
            return Ok(());
        }
        run.dispatch.evaluate(state.newest());
        let scores = match run.next_news()? {
            Some(News::Evaluated(scores)) if !scores.is_empty() => scores,
            news => {
                let why = if news.is_some() { "none of the actors can evaluate" } else { "the run is stopping" };
                say::warning(format_args!("the evaluation at step {step} is skipped: {why}"));
                return Ok(());
            }
        };
        let (mean, deviation) = mean_and_deviation(&scores);
        metrics.add(EVALUATION_MEAN, mean);
        metrics.add("eval_return_std", deviation);
        // Of equal ones, the later has had more training.
        if Some(mean) >= self.best {
            run.job.folder.write_best(&Policy { score: Some(mean), ..algorithm.policy() })?;
            self.best = Some(mean);
        }
        Ok(())
    }
}
