"""An environment that takes time and no CPU, so that two cores can stand in for many."""

import os
import time
from typing import Any

import gymnasium


class Sleepy(gymnasium.Env[Any, Any]):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)
    seconds = float(os.environ.get("SLEEP", 0.005))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        time.sleep(self.seconds)
        return 0, float(action), False, False, {}
