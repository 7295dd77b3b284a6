//! Checked demonstrations, in a file with no name, so that they may be larger than memory.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use troupe_common::actions::ActionLayout;
use troupe_common::space::Spaces;

/// A record is a step's observation, its mask, its action as `f32`s with each choice counted from 0, its reward as
/// an `f32`, and a byte for whether it terminated.
pub struct Spool {
    pub spaces: Spaces,
    actions: ActionLayout,
    row_bytes: usize,
    file: File,
    steps: u64,
    /// What some of the demonstrations do not say of their steps, such as their rewards.
    pub lacking: Option<String>,
    /// The steps of each.
    pub(crate) episodes: Vec<Range<u64>>,
}

/// Steps, one after another, as a trajectory has them.
#[derive(Default)]
pub(crate) struct Rows {
    pub observations: Vec<u8>,
    pub masks: Vec<u8>,
    /// The samples that would have given the actions.
    pub actions: Vec<f32>,
    pub rewards: Vec<f32>,
    pub terminated: Vec<u8>,
}

const NO_ROOM: &str = "cannot keep a working copy of the demonstrations in the run's folder, which needs room for them \
    uncompressed";

impl Spool {
    pub fn new(folder: &Path, spaces: Spaces) -> Result<Self> {
        spaces.check()?;
        let file = tempfile::tempfile_in(folder).context(NO_ROOM)?;
        let (actions, row_bytes) = (ActionLayout::new(&spaces), spaces.row_bytes());
        Ok(Self { spaces, actions, row_bytes, file, steps: 0, lacking: None, episodes: Vec::new() })
    }

    fn record_bytes(&self) -> usize {
        self.row_bytes + self.actions.mask_width + 4 * self.actions.width() + 5
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Adds records. `ends` has the count of all steps so far at the end of each episode among them.
    pub fn add(&mut self, records: &[u8], ends: &[u64]) -> Result<()> {
        ensure!(records.len().is_multiple_of(self.record_bytes()), "Python's records have the wrong size");
        self.file.write_all(records).context(NO_ROOM)?;
        self.steps += (records.len() / self.record_bytes()) as u64;
        for &end in ends {
            let start = self.episodes.last().map_or(0, |last| last.end);
            ensure!(start < end && end <= self.steps, "Python's episodes are out of order");
            self.episodes.push(start..end);
        }
        Ok(())
    }

    pub(crate) fn read(&self, steps: impl IntoIterator<Item = u64>) -> Result<Rows> {
        let mut rows = Rows::default();
        let mut record = vec![0; self.record_bytes()];
        for step in steps {
            let at = step * record.len() as u64;
            self.file.read_exact_at(&mut record, at).context("cannot read the demonstrations' working copy")?;
            let (observation, rest) = record.split_at(self.row_bytes);
            let (mask, rest) = rest.split_at(self.actions.mask_width);
            let (action, &[reward @ .., terminated]) = rest.split_last_chunk::<5>().expect("a record ends in these");
            rows.rewards.push(f32::from_le_bytes(reward));
            rows.terminated.push(terminated);
            rows.observations.extend_from_slice(observation);
            rows.masks.extend_from_slice(mask);
            let first = rows.actions.len();
            rows.actions.extend(action.as_chunks().0.iter().map(|raw| f32::from_le_bytes(*raw)));
            self.actions.unfit(&mut rows.actions[first..]);
        }
        Ok(rows)
    }
}
