//! What a policy's last layer stands for, which the algorithm decides.

use serde::{Deserialize, Serialize};
use troupe_common::actions::{ActionLayout, Component};
use troupe_common::config::{Algorithm, Config};
use troupe_common::error::Refusal;
use troupe_common::refuse;
use troupe_common::space::Spaces;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Head {
    /// Logits, and Gaussians' means. Only with this one does the network also have a state's value.
    #[default]
    Stochastic,
    /// Means, and then log standard deviations, of Gaussians whose samples go through tanh.
    Squashed,
    /// The action before tanh. Sampling adds Gaussian noise with this standard deviation.
    Deterministic { noise: f64 },
    /// Each action's value. Sampling takes a random action with this chance.
    Values { epsilon: f64 },
}

impl Head {
    pub fn of(config: &Config) -> Self {
        match config.algo {
            Algorithm::Ppo | Algorithm::Appo | Algorithm::Impala | Algorithm::Bc => Self::Stochastic,
            Algorithm::Sac => Self::Squashed,
            Algorithm::Td3 => Self::Deterministic { noise: config.explore.noise },
            Algorithm::Dqn => Self::Values { epsilon: config.explore.end },
        }
    }

    /// The `--algo` that trains it.
    pub fn algorithm(self) -> &'static str {
        match self {
            Self::Stochastic => "ppo",
            Self::Squashed => "sac",
            Self::Deterministic { .. } => "td3",
            Self::Values { .. } => "dqn",
        }
    }

    /// Numbers in the last layer. It refuses actions that it cannot take.
    pub(crate) fn width(self, spaces: &Spaces, actions: &ActionLayout) -> Result<usize, Refusal> {
        let is_one_choice = matches!(actions.components[..], [Component::Choice { .. }]);
        let takes = match self {
            Self::Squashed if actions.are_bounded_reals() => return Ok(2 * actions.width()),
            Self::Stochastic => return Ok(actions.head_width()),
            Self::Deterministic { .. } if actions.are_bounded_reals() => return Ok(actions.width()),
            Self::Values { .. } if is_one_choice => return Ok(actions.head_width()),
            Self::Values { .. } => "one discrete choice",
            _ if actions.reals() == actions.width() => "only actions with finite bounds",
            _ => "only continuous actions",
        };
        let able = match (is_one_choice, actions.are_bounded_reals()) {
            (true, _) => "--algo dqn or ppo",
            (_, true) => "--algo sac, td3 or ppo",
            _ if actions.reals() == actions.width() => {
                "a Box with a finite low and high, or --algo ppo, which takes any"
            }
            _ => "--algo ppo, which takes any",
        };
        refuse!(
            "{} takes {takes}, and the action space is {}\n  fix: use {able}",
            self.algorithm().to_uppercase(),
            spaces.action
        )
    }
}
