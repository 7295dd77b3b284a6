//! Holding every actor to one environment: the same spaces, the same code, and the abilities that the run needs.

use anyhow::{Context, Result, bail};
use troupe_common::config::{self, Config};
use troupe_common::lineup::Lineup;
use troupe_common::origin::{Details, Rules};
use troupe_policy::InputLayout;
use troupe_proto::ability;

use super::Expected;
use super::roster::Peer;

pub struct Agreement {
    env: String,
    network: (config::Network, Rules),
    /// Both have the name of the file or the actor that they are from.
    lineup: Option<(Lineup, String)>,
    code: (Details, Option<String>),
    /// The last description of spaces that was found to agree.
    agreed: Option<String>,
    /// Each ability, and what the run has that needs it.
    needs: Vec<(&'static str, &'static str)>,
}

impl Agreement {
    pub fn new(config: &Config, Expected { lineup, origin }: Expected) -> Self {
        let needs = [
            (config.has_python_values(), (ability::PYTHON_VALUES, "a tuple, None or an array among its arguments")),
            (!config.code.env.is_empty(), (ability::SCRIPT_CODE, "an environment from a script")),
            (config.network.encoder.is_some(), (ability::ENCODERS, "a PyTorch encoder")),
            (config.algo.replays(), (ability::OFF_POLICY, "an off-policy algorithm")),
            (config.network.layer_norm, (ability::LAYER_NORM, "layer normalisation")),
            (config.rollout.vector, (ability::SLOTS, "a vector environment")),
            (config.has_later_keys(), (ability::STUDIES, "settings that release 0.1 does not know")),
        ];
        Self {
            env: config.env.clone(),
            network: (config.network.clone(), origin.rules),
            lineup,
            code: (origin.details, None),
            agreed: None,
            needs: needs.into_iter().filter_map(|(applies, need)| applies.then_some(need)).collect(),
        }
    }

    pub fn is_reached(&self) -> bool {
        self.agreed.is_some()
    }

    pub fn require_calls(&mut self) {
        self.needs.push((ability::CALLS, "calls to its environments"));
    }

    pub fn check_abilities(&self, peer: &Peer) -> Result<()> {
        match self.needs.iter().find(|(name, _)| !peer.abilities.iter().any(|own| own == name)) {
            Some((name, what)) => {
                bail!(
                    "this run has {what}, and the actor lacks the ability `{name}`\n  fix: upgrade the actor's troupe"
                )
            }
            None => Ok(()),
        }
    }

    /// Gives the spaces, if they are the first to be agreed on. An error turns the actor away.
    pub fn check_spaces(&mut self, peer: &Peer, text: String) -> Result<Option<Lineup>> {
        if self.agreed.as_ref() == Some(&text) {
            return self.check_abilities(peer).map(|()| None);
        }
        let spaces = Lineup::from_json(&text).context("its spaces cannot be read")?;
        spaces.check()?;
        let (expected, source) = self.lineup.get_or_insert_with(|| (spaces.clone(), peer.name.to_string()));
        if spaces != *expected {
            let theirs = expected.against(&spaces);
            bail!(
                "its {} has {spaces}, and {source} has {theirs}\n  fix: use the same version of the environment",
                self.env
            );
        }
        let mut layouts =
            spaces.policies.iter().map(|(_, own)| InputLayout::new(&own.observation, &self.network.0, self.network.1));
        for (applies, need) in [
            (layouts.any(|layout| layout.has_unusual_images()), (ability::ANY_IMAGES, "an image that is not uint8")),
            (spaces.is_multi_agent(), (ability::SLOTS, "several agents")),
        ] {
            self.needs.extend(Some(need).filter(|need| applies && !self.needs.contains(need)));
        }
        self.check_abilities(peer)?;
        Ok(self.agreed.replace(text).is_none().then_some(spaces))
    }

    /// A warning, if the actor's code is not the first actor's or, for that one, the checkpoint's.
    pub fn check_code(&mut self, peer: &Peer, details: &Details) -> Option<String> {
        let changed = details.changed_code(&self.code.0);
        match &self.code.1 {
            Some(first) => changed.map(|files| {
                format!("the environment's code differs between {} and {first}: {files}\n  fix: give all actors the same files", peer.name)
            }),
            None if details.code.is_empty() => None,
            None => {
                self.code = (details.clone(), Some(peer.name.to_string()));
                changed.map(|files| format!("the environment's code has changed since the checkpoint: {files}"))
            }
        }
    }
}
