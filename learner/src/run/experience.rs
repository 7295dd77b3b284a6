//! Where batches come from. Actors are one source, and `cloning.rs` has the other.

use anyhow::Result;
use troupe_common::metrics::Metrics;
use troupe_common::parts::Parts;

use super::Run;
use super::algorithms::Algorithms;
use super::state::State;
use crate::dispatch::{Batch, News};

pub(super) trait Experience {
    /// The run has new weights, and will want another batch.
    fn publish(&mut self, _run: &Run, _state: &State) {}

    /// `None` once the run is to stop.
    fn next_batch(&mut self, run: &mut Run, state: &State, algorithms: &Algorithms) -> Result<Option<Batch>>;

    /// Adds what it can tell of the policy, after an update.
    fn assess(&mut self, _state: &mut State, _algorithms: &Algorithms, _metrics: &mut Metrics) -> Result<()> {
        Ok(())
    }

    fn save(&self, _parts: &mut Parts) {}
}

#[derive(Default)]
pub(super) struct Actors {
    /// How many of the run's calls the dispatcher has.
    published_calls: usize,
}

impl Experience for Actors {
    fn publish(&mut self, run: &Run, state: &State) {
        let calls = &state.progress.calls;
        let new_calls = &calls[std::mem::replace(&mut self.published_calls, calls.len())..];
        run.dispatch.publish(&state.versions, &state.opponents, new_calls);
    }

    fn next_batch(&mut self, run: &mut Run, _: &State, _: &Algorithms) -> Result<Option<Batch>> {
        Ok(if let Some(News::Batch(batch)) = run.next_news()? { Some(batch) } else { None })
    }
}
