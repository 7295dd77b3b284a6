//! From an environment's spaces to the state that the first update starts from.

use std::sync::Arc;

use anyhow::{Context, Result};
use troupe_common::config::Circumstances;
use troupe_common::origin::{Details, Origin};
use troupe_common::say;
use troupe_common::space::Spaces;
use troupe_common::trajectory::TrajectoryShape;
use troupe_policy::{Moments, Network, Policy, Use};

use super::Run;
use crate::algorithm::Trainer;
use crate::budget;
use crate::state::State;
use crate::store::checkpoint::{Checkpoint, open_policy};

impl<'a> Run<'a> {
    pub(super) fn start(
        &mut self,
        spaces: &Spaces,
        details: Details,
        resumed: Option<Checkpoint>,
        initial: Option<Policy>,
    ) -> Result<(State, Trainer<'a>)> {
        let (config, placement) = (self.config, &self.job.placement);
        let learner = placement.learner().expect("a placement has a learner");
        let network = Arc::new(Network::new(spaces, &config.network, self.origin.rules, self.equipment.blueprints)?);
        let neighbours = placement.ranks.iter().filter(|member| member.host == learner.host).count() - 1;
        budget::check(config, Some(&network), neighbours)?;
        say::note(format_args!("{spaces}; {} parameters", network.len()));
        network.notes().iter().for_each(say::note);
        let circumstances = Circumstances {
            has_images: network.inputs.images().next().is_some(),
            has_real_actions: network.actions.reals() > 0,
            is_on_gpu: learner.gpu_uuid.is_some(),
            is_python: !details.is_in_rust,
        };
        config.unused(&circumstances).iter().for_each(say::warning);

        let mut backend = (self.equipment.backend)(&network, Use::Learning)?;
        let origin = Origin { details, ..self.origin.clone() };
        let fresh = |parameters, observations, returns| Policy {
            network: network.clone(),
            parameters,
            observations,
            returns,
            config: self.job.config.clone(),
            score: None,
            origin: origin.clone(),
            step: Some(0),
        };
        let is_resumed = resumed.is_some();
        let state = match (resumed, initial) {
            (Some(Checkpoint { mut state, moments }), _) => {
                backend.load_moments(&moments);
                state.policy.origin = origin;
                state
            }
            (None, Some(source)) => State::new(fresh(source.parameters, source.observations, source.returns), config),
            (None, None) => {
                let observations = config.normalize.observations.then(|| Moments::new(network.inputs.features));
                State::new(fresh(network.initial_parameters(config.seed), observations, Moments::new(1)), config)
            }
        };
        backend.load(&state.policy.parameters)?;
        self.best = self.earlier_best(is_resumed)?;
        self.recorder.begin(&state.progress)?;
        self.dispatch.begin(TrajectoryShape::new(spaces, config.rollout.length, network.state_width()));
        Ok((state, Trainer::new(config, backend)))
    }

    /// The score to beat. A run that starts again from nothing sets the last attempt's best policy aside.
    fn earlier_best(&self, is_resumed: bool) -> Result<Option<f64>> {
        let best = self.job.folder.join("best.safetensors");
        if !is_resumed && best.exists() {
            let aside = best.with_file_name("discarded-best.safetensors");
            std::fs::rename(&best, &aside).with_context(|| format!("cannot rename {}", best.display()))?;
            say::note(format_args!("the best policy of the discarded attempt is now {}", aside.display()));
        }
        Ok(open_policy(&best, self.equipment.blueprints).ok().and_then(|(policy, _)| policy.score))
    }
}
