"""An inverse-dynamics auxiliary loss (Pathak et al., 2017): features that show what an action has done.

troupe train --env Acrobot-v1 --algo examples/algorithms/inverse.py:InverseDynamics
"""

from troupe import Step, Value
from troupe.algorithms import PPO
from troupe.distributions import Stochastic


class InverseDynamics(PPO):
    """A small network names the action from the policy's features before and after it, and so shapes those features."""

    weight: float = 0.1

    def setup(self) -> None:
        super().setup()
        self.inverse = self.network("inverse", hidden=[64], outputs=sum(self.actions.choices) + self.actions.reals)

    def losses(self, step: Step) -> dict[str, Value]:
        outputs = self.inverse(step.features, self.policy.features(step.next_observation))
        # Continuous actions get a fixed spread, which makes their part a squared error.
        log_std = 0 * outputs[:, : self.actions.reals] if self.actions.reals else None
        guess = Stochastic(outputs, log_std)
        self.log("inverse_error", (guess.mode() - step.action).abs())
        return super().losses(step) | {"inverse_loss": -self.weight * guess.log_prob(step.action)}
