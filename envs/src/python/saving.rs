//! The snapshot of a group whose Python environments have `state_dict` and `load_state_dict`.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use troupe_common::config::Config;

use super::{Python, Share, bystander, requests};
use crate::contract::Contract;
use crate::{Fault, FaultKind, Group, Slots};

/// What one policy's slots are about to act on, which an environment does not keep.
#[derive(Serialize, Deserialize)]
struct Views {
    acting: Vec<u32>,
    observations: ByteBuf,
    masks: ByteBuf,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    /// Each one's pickle.
    instances: Vec<ByteBuf>,
    /// How many of the run's calls they had had.
    calls: usize,
    views: Vec<Views>,
    agent_scores: Vec<Option<f64>>,
}

impl Saved {
    fn fits(&self, instances: usize, group: &Group, contract: &Contract) -> bool {
        let mut views = self.views.iter().zip(&contract.policies);
        self.instances.len() == instances
            && self.agent_scores.len() == group.agent_scores.len()
            && self.views.len() == contract.policies.len()
            && views.all(|(Views { acting, observations, masks }, terms)| {
                acting.iter().all(|&slot| terms.locate(slot).0 < group.indices.len())
                    && observations.len() == acting.len() * terms.row_bytes
                    && masks.len() == acting.len() * terms.actions.mask_width
            })
    }
}

impl Python {
    pub(super) fn save_group(&mut self, group: &mut Group, snapshot: &mut Vec<u8>) -> bool {
        if !self.open.contains(&group.indices.start) {
            group.fail(bystander());
        }
        let mut instances = Vec::new();
        self.exchange(
            &mut [group],
            |_, _, share| requests::header(b'V', share),
            |reply, _, index, group| reply.saved(index, group).map(|pickle| instances.push(ByteBuf::from(pickle))),
        );
        // Python has said why it could not save one.
        let is_whole = instances.iter().all(|pickle| !pickle.is_empty());
        let views = |slots: &Slots| Views {
            acting: slots.acting.clone(),
            observations: slots.observations.clone().into(),
            masks: slots.masks.clone().into(),
        };
        let views = group.policies.iter().map(views).collect();
        let saved = Saved { instances, calls: group.calls, views, agent_scores: group.agent_scores.clone() };
        rmp_serde::encode::write_named(snapshot, &saved).expect("a snapshot is plain data");
        is_whole && group.fault.is_none()
    }

    pub(super) fn restore_group(&mut self, group: &mut Group, snapshot: &[u8], contract: &Contract) {
        let first = group.indices.start;
        let fits = |saved: &Saved| saved.fits(self.instances(group).len(), group, contract);
        let Some(saved) = rmp_serde::from_slice(snapshot).ok().filter(fits) else {
            return group.fail(Fault::new(FaultKind::Failed, "its saved state is of another environment").of(first));
        };
        let request = |_: &Config, _: &[&mut Group], share: &Share| {
            let mut bytes = requests::header(b'T', share);
            for pickle in share.iter().map(|(_, index)| &saved.instances[index - first]) {
                bytes.extend_from_slice(bytemuck::cast_slice(&[saved.calls as u32, pickle.len() as u32]));
                bytes.extend_from_slice(pickle);
            }
            bytes
        };
        self.exchange(&mut [group], request, |reply, _, index, group| {
            reply.has_fault(index, group);
            Ok(())
        });
        group.has_stepped = group.fault.is_none();
        group.agent_scores = saved.agent_scores;
        for (slots, Views { acting, observations, masks }) in group.policies.iter_mut().zip(saved.views) {
            slots.acting = acting;
            slots.observations = observations.into_vec();
            slots.masks = masks.into_vec();
        }
    }
}
