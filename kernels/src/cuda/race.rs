//! A task as two graphs, a fused and a plain one. They give the same bits, so the card's own times pick between them.

use std::cell::{Cell, RefCell};

use anyhow::Result;
use cudarc::driver::CudaEvent;

use super::Cuda;
use super::fusing::Queue;
use super::handles::Recording;

/// Runs that the two take in turn. Each one's best counts, since a graph's first also uploads it.
const TRIES: usize = 6;

pub struct Race {
    /// The fused one is first, if there is one.
    graphs: Vec<Recording>,
    /// The events around each try.
    tries: RefCell<Vec<Option<[CudaEvent; 2]>>>,
    winner: Cell<Option<usize>>,
}

impl Cuda {
    pub(super) fn race(&self, mut work: impl FnMut() -> Result<()>) -> Result<Race> {
        let mut graphs = vec![Recording::capture(&self.card, &mut work)?];
        if let [Some(rows), Some(sums)] = ["fused_rows", "fused_sums"].map(|name| self.functions.get(name).cloned()) {
            let swap = |queue| std::mem::replace(&mut *self.queue.lock().expect("no holder panics"), queue);
            swap(Some(Queue::new([rows, sums])));
            let (fused, queue) = (Recording::capture(&self.card, work), swap(None));
            if queue.is_some_and(|queue| queue.has_fused) {
                graphs.insert(0, fused?);
            }
        }
        Ok(Race { winner: Cell::new((graphs.len() == 1).then_some(0)), graphs, tries: RefCell::default() })
    }
}

impl Race {
    /// It waits for nothing: until the tries have run, the plain graph is taken.
    pub(super) fn launch(&self) {
        let mut tries = self.tries.borrow_mut();
        if self.winner.get().is_none() && tries.len() < TRIES {
            let events = self.graphs[tries.len() % 2].launch_timed();
            return tries.push(events);
        }
        if self.winner.get().is_none() && tries.iter().flatten().all(|[_, after]| after.is_complete()) {
            let best = |graph: usize| {
                let times =
                    tries[graph..].iter().step_by(2).flatten().flat_map(|[before, after]| before.elapsed_ms(after));
                times.fold(f32::INFINITY, f32::min)
            };
            self.winner.set(Some(usize::from(best(0) >= best(1))));
        }
        self.graphs[self.winner.get().unwrap_or(1)].launch();
    }
}
