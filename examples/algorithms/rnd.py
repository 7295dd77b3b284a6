"""Random network distillation (Burda et al., 2018): a bonus for observations that are new.

troupe train --env MountainCar-v0 --algo examples/algorithms/rnd.py:RND
"""

from troupe import Step, Value
from troupe.algorithms import PPO


class RND(PPO):
    """One network learns to copy another that stays random. It copies worst where it has seen least."""

    bonus: float = 0.1

    def setup(self) -> None:
        super().setup()
        self.fixed = self.network("fixed", hidden=[64], outputs=16)
        self.guess = self.network("guess", hidden=[64], outputs=16)

    def surprise(self, step: Step) -> Value:
        return ((self.guess(step.next_observation) - self.fixed(step.next_observation).detach()) ** 2).mean(-1)

    def reward(self, step: Step) -> Value:
        _, spread = self.running_statistics("surprise", self.surprise(step))
        return step.reward + self.bonus * self.surprise(step) / (spread + 1e-8)

    def losses(self, step: Step) -> dict[str, Value]:
        return super().losses(step) | {"surprise": self.surprise(step)}
