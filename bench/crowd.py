"""A parallel game of any number of agents, whose own step costs next to nothing."""

from typing import Any

import numpy as np
from gymnasium import spaces


class Crowd:
    def __init__(self, agents: int) -> None:
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self.observations = dict.fromkeys(self.possible_agents, np.zeros(8, np.float32))

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(0, 1, (8,))

    def action_space(self, agent: str) -> Any:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None) -> Any:
        self.agents, self.steps = self.possible_agents, 0
        return self.observations, {}

    def step(self, actions: dict[str, int]) -> Any:
        self.steps += 1
        self.agents = self.agents if self.steps < 50 else []
        return self.observations, actions, {}, {}, {}
