"""The work that every trainer is given: PPO in f32, 4 epochs of 4 minibatches, and no early stop."""

from dataclasses import dataclass

EPOCHS = MINIBATCHES = 4
SOLVED = 475


@dataclass
class Workload:
    env: str
    envs: int
    length: int
    # Multiply-adds to act on one step, and to take it forward and backward.
    acting: int
    learning: int

    @property
    def batch(self) -> int:
        return self.envs * self.length

    @property
    def flops(self) -> int:
        """For one step: a forward pass to act, and a forward and backward pass in each epoch."""
        return 2 * (self.acting + EPOCHS * self.learning)


def two_mlps(env: str, envs: int, length: int, inputs: int, outputs: int) -> Workload:
    """Policy and value apart, each 64-64 tanh."""
    forward = 2 * (inputs * 64 + 64 * 64) + 64 * (outputs + 1)
    return Workload(env, envs, length, forward, 3 * forward)


NATURE_CNN = 400 * 256 * 32 + 81 * 512 * 64 + 49 * 576 * 64 + 3136 * 512 + 512 * 7
WORKLOADS = {
    "cartpole": two_mlps("CartPole-v1", 256, 32, 4, 2),
    "halfcheetah": two_mlps("HalfCheetah-v5", 16, 128, 17, 6),
    "pong": Workload("ALE/Pong-v5", 8, 128, NATURE_CNN, 3 * NATURE_CNN),
}
