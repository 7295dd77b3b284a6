//! What all instances of an environment are held to.

use troupe_common::actions::ActionLayout;
use troupe_common::lineup::Lineup;
use troupe_common::space::ObservationCheck;
use troupe_common::trajectory::Extras;

use crate::{Fault, FaultKind};

/// For the agents of one policy.
pub(crate) struct Terms {
    pub agents: Vec<usize>,
    pub row_bytes: usize,
    pub actions: ActionLayout,
    /// Bytes of mask that come with a cut observation.
    pub cut_mask_width: usize,
    pub observations: ObservationCheck,
}

pub(crate) struct Contract {
    pub lineup: Lineup,
    pub policies: Vec<Terms>,
    /// Each agent's position among those of its policy.
    pub positions: Vec<usize>,
    pub extras: Extras,
}

impl Contract {
    pub fn new(lineup: Lineup, wants_cut_masks: bool) -> Result<Self, Fault> {
        lineup.check().map_err(|cause| Fault::new(FaultKind::Unusable, cause))?;
        let mut positions = vec![0; lineup.agent_count()];
        let mut policies = Vec::new();
        for (policy, (_, spaces)) in lineup.policies.iter().enumerate() {
            let agents = lineup.members(policy);
            agents.iter().enumerate().for_each(|(position, &agent)| positions[agent] = position);
            let actions = ActionLayout::new(spaces);
            policies.push(Terms {
                agents,
                row_bytes: spaces.row_bytes(),
                cut_mask_width: if wants_cut_masks { actions.mask_width } else { 0 },
                actions,
                observations: ObservationCheck::new(spaces.leaves()),
            });
        }
        Ok(Self { lineup, policies, positions, extras: Extras::default() })
    }
}

impl Terms {
    /// A slot's environment, counted in its group, and its agent.
    #[inline]
    pub fn locate(&self, slot: u32) -> (usize, usize) {
        (slot as usize / self.agents.len(), self.agents[slot as usize % self.agents.len()])
    }
}
