"""CartPole, too slow to finish in time until Slurm has requeued its job."""

import os
import time

from gymnasium.envs.classic_control import CartPoleEnv


class Slow(CartPoleEnv):
    def step(self, action):
        if "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(0.02)
        return super().step(action)
