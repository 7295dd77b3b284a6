"""PQN (Gallici et al., 2025): Q(λ) on rollouts, with layer norm in place of a replay buffer and a target network.

troupe train --env CartPole-v1 --algo examples/algorithms/pqn.py:PQN
"""

from troupe import Algorithm, Observation, Step, ops
from troupe.distributions import ActionValues


class PQN(Algorithm):
    learns_from = "rollouts"
    defaults = {
        "rollout.length": 32,
        "network": {"activation": "relu", "layer_norm": True},
        "train": {"lambda": 0.65, "max_grad_norm": 10.0},
        "explore.fraction": 0.2,
    }

    def setup(self) -> None:
        self.epsilon = self.explore_by_epsilon()
        self.policy = self.policy_network(outputs=self.actions.count)

    def act(self, observation: Observation) -> ActionValues:
        return ActionValues(self.policy(observation), observation.mask, self.epsilon)

    def learn(self, step: Step) -> None:
        # The λ-return of the best actions' values is GAE's target for them.
        best, next_best = self.act(step.observation).value(), self.act(step.next_observation).value()
        gamma, lam = self.setting("train.gamma"), self.setting("train.lambda")
        target = self.keep(target=ops.gae(step, self.reward(step), best, next_best, gamma, lam)[1])

        q = ops.chosen(step.action, self.policy(step.observation))
        self.log("value_mean", q)
        self.descend(self.policy, {"value_loss": 0.5 * (q - target) ** 2})
