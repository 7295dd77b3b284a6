//! A group of instances between two steps, and the contract that they are held to.

use std::ops::Range;

use serde::Deserialize;
use troupe_common::actions::ActionLayout;
use troupe_common::space::{ObservationCheck, Spaces};
use troupe_common::trajectory::Episode;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    /// It raised, hung or crashed. A new instance may do better.
    Failed,
    /// It was lost with its process, through no fault of its own.
    Bystander,
    /// It returned what no environment may.
    Breach,
    /// It cannot be made in this process at all.
    Unusable,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub what: String,
    /// A traceback, or the last output.
    pub detail: String,
    /// The position, among all of the run's, of the call that failed.
    #[serde(default)]
    pub call: Option<usize>,
    /// The index of the instance, until `what` names it.
    #[serde(skip)]
    pub(crate) instance: Option<usize>,
}

impl Fault {
    pub fn new(kind: FaultKind, what: impl std::fmt::Display) -> Self {
        Self { kind, what: format!("{what:#}"), detail: String::new(), call: None, instance: None }
    }

    pub(crate) fn of(self, index: usize) -> Self {
        Self { instance: Some(index), ..self }
    }
}

pub(crate) struct Contract {
    pub spaces: Spaces,
    pub row_bytes: usize,
    pub actions: ActionLayout,
    /// Bytes of mask that come with a cut observation.
    pub cut_mask_width: usize,
    observations: ObservationCheck,
}

impl Contract {
    pub fn new(spaces: &Spaces) -> Result<Self, Fault> {
        spaces.check().map_err(|cause| Fault::new(FaultKind::Unusable, cause))?;
        Ok(Self {
            spaces: spaces.clone(),
            row_bytes: spaces.observation.row_bytes(),
            actions: ActionLayout::new(spaces),
            cut_mask_width: 0,
            observations: ObservationCheck::new(spaces.observation.leaves()),
        })
    }
}

/// Each array has an entry or a row for each instance, unless it says otherwise.
#[derive(Default)]
pub struct Group {
    pub indices: Range<usize>,
    pub observations: Vec<u8>,
    pub masks: Vec<u8>,
    /// The policy's samples for the next step. The caller fills them.
    pub samples: Vec<f32>,
    pub rewards: Vec<f64>,
    pub terminated: Vec<u8>,
    pub truncated: Vec<u8>,
    /// The last observation of each episode that the last step truncated and did not terminate.
    pub cut_observations: Vec<u8>,
    /// Their masks, where those are wanted.
    pub cut_masks: Vec<u8>,
    /// The episodes that the last step ended.
    pub episodes: Vec<Episode>,
    /// Once set, the group can only be closed.
    pub fault: Option<Fault>,
    pub(crate) has_stepped: bool,
    /// How many of the run's calls it has had.
    pub(crate) calls: usize,
    pub(crate) seeds: Vec<u32>,
    pub(crate) snapshot: Vec<u8>,
    pub(crate) spaces: Vec<Spaces>,
    /// The samples, scaled and clipped into the action space.
    pub(crate) actions: Vec<f32>,
    scores: Vec<f64>,
    lengths: Vec<u64>,
}

impl Group {
    /// Instances from index `first` on, one for each seed. A `snapshot` that is not empty replaces their reset.
    pub fn new(first: usize, seeds: Vec<u32>, snapshot: Vec<u8>) -> Self {
        let count = seeds.len();
        let (scores, lengths) = (vec![0.0; count], vec![0; count]);
        Self { indices: first..first + count, seeds, snapshot, scores, lengths, ..Self::default() }
    }

    pub(crate) fn snapshot_header(&self) -> Vec<u8> {
        [bytemuck::cast_slice::<_, u8>(&self.scores), bytemuck::cast_slice(&self.lengths)].concat()
    }

    /// Leaves the host's part of the snapshot.
    pub(crate) fn take_snapshot_header(&mut self) {
        let half = 8 * self.indices.len();
        if self.snapshot.len() > 2 * half {
            self.scores = bytemuck::pod_collect_to_vec(&self.snapshot[..half]);
            self.lengths = bytemuck::pod_collect_to_vec(&self.snapshot[half..2 * half]);
            self.snapshot.drain(..2 * half);
        }
    }

    /// Keeps the first fault, and one that names a cause over one that does not.
    pub(crate) fn fail(&mut self, fault: Fault) {
        if self.fault.as_ref().is_none_or(|first| first.kind == FaultKind::Bystander) {
            self.fault = Some(fault);
        }
    }

    /// Checks a group that has just been opened. The first one sets the contract.
    pub(crate) fn admit(&mut self, contract: &mut Option<Contract>) -> Result<(), Fault> {
        let contract = match contract {
            Some(contract) => contract,
            None => contract.insert(Contract::new(&self.spaces[0]).map_err(|fault| fault.of(self.indices.start))?),
        };
        for (index, spaces) in self.indices.clone().zip(std::mem::take(&mut self.spaces)) {
            if spaces != contract.spaces {
                let what = format!(
                    "its spaces or their bounds ({spaces}) differ from another instance's ({})",
                    contract.spaces
                );
                return Err(Fault::new(FaultKind::Breach, what).of(index));
            }
        }
        self.samples.resize(self.indices.len() * contract.actions.width(), 0.0);
        self.actions.clone_from(&self.samples);
        self.check_views(contract)
    }

    pub(crate) fn check_views(&self, contract: &Contract) -> Result<(), Fault> {
        (0..self.indices.len()).try_for_each(|i| self.check_view(i, contract).map_err(|cause| self.breach(i, cause)))
    }

    fn breach(&self, i: usize, cause: impl std::fmt::Display) -> Fault {
        Fault::new(FaultKind::Breach, cause).of(self.indices.start + i)
    }

    #[inline]
    fn check_view(&self, i: usize, contract: &Contract) -> anyhow::Result<()> {
        let (row, mask) = (contract.row_bytes, contract.actions.mask_width);
        contract.observations.check(&self.observations[i * row..][..row])?;
        contract.actions.check_mask(&self.masks[i * mask..][..mask])
    }

    pub(crate) fn begin_step(&mut self, contract: &Contract) {
        self.has_stepped = true;
        let width = contract.actions.width();
        for (sample, action) in self.samples.chunks_exact(width).zip(self.actions.chunks_exact_mut(width)) {
            contract.actions.fit(sample, action);
        }
        for bytes in [
            &mut self.observations,
            &mut self.masks,
            &mut self.terminated,
            &mut self.truncated,
            &mut self.cut_observations,
            &mut self.cut_masks,
        ] {
            bytes.clear();
        }
        self.rewards.clear();
        self.episodes.clear();
    }

    /// Notes the next instance's step. `info` counts only where the episode ended.
    #[inline]
    pub(crate) fn record(&mut self, reward: f64, terminated: bool, truncated: bool, info: Vec<(String, f64)>) {
        self.rewards.push(reward);
        self.terminated.push(terminated.into());
        self.truncated.push(truncated.into());
        if terminated || truncated {
            self.episodes.push(Episode { info, ..Episode::default() });
        }
    }

    pub(crate) fn end_step(&mut self, contract: &Contract) -> Result<(), Fault> {
        let (mut cuts, mut ended) = (self.cut_observations.chunks_exact(contract.row_bytes), 0);
        for (i, &reward) in self.rewards.iter().enumerate() {
            if !(reward as f32).is_finite() {
                return Err(self.breach(i, format_args!("the reward is {reward:?}, which is not a finite float32")));
            }
            if self.truncated[i] > self.terminated[i] {
                let last = cuts.next().expect("a host keeps each cut observation");
                contract.observations.check(last).map_err(|cause| self.breach(i, cause))?;
            }
            let ends = self.terminated[i] | self.truncated[i] != 0;
            let after = if ends { "after the reset that followed, " } else { "" };
            self.check_view(i, contract).map_err(|cause| self.breach(i, format_args!("{after}{cause}")))?;
            self.scores[i] += reward;
            self.lengths[i] += 1;
            if ends {
                let episode = &mut self.episodes[ended];
                (episode.score, episode.length) =
                    (std::mem::take(&mut self.scores[i]), std::mem::take(&mut self.lengths[i]));
                ended += 1;
            }
        }
        Ok(())
    }

    pub(crate) fn name_fault(&mut self, env: &str, stepping: bool) {
        if let Some(fault) = &mut self.fault
            && let Some(index) = fault.instance.take()
        {
            let when = match self.lengths.get(index.wrapping_sub(self.indices.start)) {
                Some(length) if stepping => format!("at step {} of an episode", length + 1),
                _ => "before its first step".into(),
            };
            fault.what = format!("environment {env}, index {index}, {when}: {}", fault.what);
        }
    }
}
