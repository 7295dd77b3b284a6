"""Your own environment in Python, with a Dict observation, a mask, and a choice mixed with a real number.

troupe check --env examples/courier.py:Courier
mpiexec -np 4 troupe train --env examples/courier.py:Courier --env-arg stops=4 --stop-at-return 0.9
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Observation = dict[str, Any]


class Courier(gymnasium.Env[Observation, dict[str, Any]]):
    """Pick the parcel's stop and pay its postage. One other stop is closed each day."""

    def __init__(self, stops: int = 3) -> None:
        self.stops = stops
        self.observation_space = spaces.Dict(stop=spaces.Discrete(stops), grams=spaces.Box(0, 2000, (1,), np.float64))
        self.action_space = spaces.Dict(stop=spaces.Discrete(stops), postage=spaces.Box(0, 10, (1,)))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.stop, self.closed = self.np_random.choice(self.stops, 2, replace=False)
        self.grams = self.np_random.uniform(0, 2000)
        return {"stop": self.stop, "grams": [self.grams]}, {}

    def action_masks(self) -> list[bool]:
        return [bool(stop != self.closed) for stop in range(self.stops)]

    def step(self, action: dict[str, Any]) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        delivered = bool(action["stop"] == self.stop)
        reward = delivered - abs(action["postage"][0] - self.grams / 200) / 10
        return {"stop": self.stop, "grams": [self.grams]}, reward, True, False, {"delivered": delivered}
