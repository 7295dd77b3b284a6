"""The work that every trainer is given: SAC for `sac`, and else PPO with no early stop."""

from dataclasses import dataclass

EPOCHS = MINIBATCHES = 4
SAC_BATCH = 256
SOLVED = 475


@dataclass
class Workload:
    env: str
    envs: int
    length: int
    # Multiply-adds to act on one step, and to learn from it.
    acting: int
    learning: int

    @property
    def id(self) -> str:
        return self.env.rpartition(":")[2]

    @property
    def batch(self) -> int:
        return self.envs * self.length

    @property
    def flops(self) -> int:
        return 2 * (self.acting + self.learning)


def two_mlps(env: str, envs: int, length: int, inputs: int, outputs: int, agents: int = 1) -> Workload:
    """Policy and value apart, each 64-64 tanh."""
    forward = agents * (2 * (inputs * 64 + 64 * 64) + 64 * (outputs + 1))
    return Workload(env, envs, length, forward, EPOCHS * 3 * forward)


NATURE_CNN = 400 * 256 * 32 + 81 * 512 * 64 + 49 * 576 * 64 + 3136 * 512 + 512 * 7
ACTOR, CRITIC = 256 * (17 + 256 + 12), 256 * (23 + 256 + 1)
WORKLOADS = {
    "cartpole": two_mlps("CartPole-v1", 256, 32, 4, 2),
    "python": two_mlps("gymnasium:CartPole-v1", 256, 32, 4, 2),
    "envpool": two_mlps("envpool:CartPole-v1", 256, 32, 4, 2),
    "spread": two_mlps("mpe2:simple_spread_v3", 16, 128, 18, 5, agents=3),
    "halfcheetah": two_mlps("HalfCheetah-v5", 16, 128, 17, 6),
    "pong": Workload("ALE/Pong-v5", 8, 128, NATURE_CNN, EPOCHS * 3 * NATURE_CNN),
    # A gradient step for each step, which is four forward passes' worth of the actor and twelve of a critic.
    "sac": Workload("HalfCheetah-v5", 4, 8, ACTOR, SAC_BATCH * (4 * ACTOR + 12 * CRITIC)),
}
