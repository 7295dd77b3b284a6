"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose target drops its most hopeful quantiles.

troupe train --env Pendulum-v1 --algo examples/algorithms/tqc.py:TQC
"""

from troupe import Step, Value, ops
from troupe.algorithms import SAC


class TQC(SAC):
    # The quantile loss's threshold of 1 is for raw rewards.
    defaults = {"normalize.rewards": False, "train.initial_temperature": 1.0}
    quantiles: int = 25
    # For each critic.
    dropped: int = 2

    def critic_outputs(self) -> int:
        return self.quantiles

    def target(self, step: Step) -> Value:
        action, log_prob = self.act(step.next_observation).sample_with_log_prob()
        each = self.target_critics(step.next_observation, action)
        kept = ops.cat(each, -1).sort().values[:, : len(each) * (self.quantiles - self.dropped)]
        return self.reward(step) + step.discount * (kept - self.temperature * log_prob)

    def critic_loss(self, estimates: list[Value], target: Value) -> Value:
        return ops.stack([ops.quantile_loss(quantiles, target) for quantiles in estimates], -1).mean(-1)

    def action_value(self, estimates: list[Value]) -> Value:
        return ops.cat(estimates, -1).mean(-1)
