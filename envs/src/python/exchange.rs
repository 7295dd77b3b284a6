//! Reading Python's replies. `python/troupe/_host/host.py` has the other end.
//!
//! A reply is the length of its notes as a u32, the notes as JSON if there are any, and then a
//! record for each instance of the request that has no fault in the notes.

use anyhow::{Context, Result};
use serde::Deserialize;
use troupe_common::origin::Details;
use troupe_common::space::Spaces;

use crate::group::Contract;
use crate::{Fault, Findings, Group, Picture};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Notes {
    failure: Option<Fault>,
    notices: Vec<String>,
    /// With an opening.
    details: Option<Details>,
    faults: Vec<(usize, Fault)>,
    /// The width, height and rate of a picture, whose pixels are the only record.
    picture: (usize, usize, f64),
    /// One for each record of an opening.
    spaces: std::collections::VecDeque<Spaces>,
    /// One for each record of a step that ended an episode.
    infos: std::collections::VecDeque<Vec<(String, f64)>>,
}

pub(super) struct Reply<'a> {
    notes: Notes,
    records: &'a [u8],
}

impl<'a> Reply<'a> {
    /// What it says of the environment as a whole goes to `findings`.
    pub fn parse(frame: &'a [u8], findings: &mut Findings) -> Result<Self> {
        let mut reply = Self { notes: Notes::default(), records: frame };
        let length = u32::from_le_bytes(reply.take(4)?.try_into()?);
        if length > 0 {
            reply.notes = serde_json::from_slice(reply.take(length as usize)?)?;
            findings.notices.append(&mut reply.notes.notices);
            if let Some(details) = reply.notes.details.take() {
                findings.details = details;
            }
        }
        Ok(reply)
    }

    pub fn failure(self) -> Option<Fault> {
        self.notes.failure
    }

    pub fn picture(self) -> Result<Picture, Fault> {
        let (width, height, frames_per_second) = self.notes.picture;
        self.notes.failure.map_or(Ok(Picture { width, height, pixels: self.records.into(), frames_per_second }), Err)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.records.split_off(..count).context("it is too short")
    }

    /// Gives the group this instance's fault, if it has one.
    fn has_fault(&self, index: usize, group: &mut Group) -> bool {
        let found = self.notes.faults.iter().find(|(faulty, _)| *faulty == index);
        found.map(|(_, fault)| group.fail(fault.clone().of(index))).is_some()
    }

    fn view(&mut self, group: &mut Group, contract: &Contract) -> Result<()> {
        group.observations.extend_from_slice(self.take(contract.row_bytes)?);
        group.masks.extend_from_slice(self.take(contract.actions.mask_width)?);
        Ok(())
    }

    pub fn opened(&mut self, index: usize, group: &mut Group) -> Result<()> {
        if !self.has_fault(index, group) {
            match Contract::new(&self.notes.spaces.pop_front().context("it lacks the spaces")?) {
                Ok(contract) => {
                    self.view(group, &contract)?;
                    group.spaces.push(contract.spaces);
                }
                Err(fault) => group.fail(fault.of(index)),
            }
        }
        Ok(())
    }

    pub fn called(&mut self, index: usize, group: &mut Group, contract: &Contract) -> Result<()> {
        if self.has_fault(index, group) || group.has_stepped { Ok(()) } else { self.view(group, contract) }
    }

    pub fn stepped(&mut self, index: usize, group: &mut Group, contract: &Contract) -> Result<()> {
        if self.has_fault(index, group) {
            return Ok(());
        }
        let (reward, flags) = (f64::from_le_bytes(self.take(8)?.try_into()?), self.take(2)?);
        let (terminated, truncated) = (flags[0] != 0, flags[1] != 0);
        let info = if terminated || truncated {
            self.notes.infos.pop_front().context("it lacks an info")?
        } else {
            Vec::new()
        };
        group.record(reward, terminated, truncated, info);
        if truncated && !terminated {
            group.cut_observations.extend_from_slice(self.take(contract.row_bytes)?);
            group.cut_masks.extend_from_slice(self.take(contract.cut_mask_width)?);
        }
        self.view(group, contract)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use troupe_common::space::Space;

    use super::*;

    fn spaces() -> Spaces {
        Spaces::new(Space::vector(&[0.0], &[1.0]), Space::discrete(2)).with_masks()
    }

    /// An opening's record, and then that of a step that was truncated.
    fn frame() -> Vec<u8> {
        let notes = serde_json::json!({ "spaces": [spaces()], "infos": [[["won", 1.0]]] }).to_string();
        let view = [0, 0, 0, 0, 1, 0];
        [&(notes.len() as u32).to_le_bytes(), notes.as_bytes(), &view, &2f64.to_le_bytes(), &[0, 1], &[0; 4], &view]
            .concat()
    }

    fn read(frame: &[u8]) -> Result<Group> {
        let (mut reply, mut group, mut contract) =
            (Reply::parse(frame, &mut Findings::default())?, Group::new(0, vec![0], Vec::new()), None);
        reply.opened(0, &mut group)?;
        if group.fault.is_none() && group.admit(&mut contract).is_ok() {
            let contract = contract.unwrap();
            group.begin_step(&contract);
            reply.stepped(0, &mut group, &contract)?;
            group.fault = group.end_step(&contract).err();
        }
        Ok(group)
    }

    #[test]
    fn a_whole_reply_is_read_and_any_cut_one_is_an_error() {
        let episode = read(&frame()).unwrap().episodes.remove(0);
        assert_eq!((episode.score, episode.length, episode.info), (2.0, 1, vec![("won".into(), 1.0)]));
        assert!((0..frame().len()).all(|length| read(&frame()[..length]).is_err()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_altered_reply_gives_an_error_a_fault_or_finite_rewards(changes in prop::collection::vec((0..frame().len(), any::<u8>()), 1..4)) {
            let mut frame = frame();
            changes.into_iter().for_each(|(at, byte)| frame[at] = byte);
            if let Ok(group) = read(&frame) {
                prop_assert!(group.fault.is_some() || group.rewards.iter().all(|reward| reward.is_finite()));
            }
        }
    }
}
