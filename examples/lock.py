"""A sparse task with levels, a success flag and a saved state. docs/study.md trains it."""

from typing import Any

import gymnasium

DIGITS = 12


class Lock(gymnasium.Env[Any, Any]):
    """Only the whole code pays, and a wrong digit ends the episode. Chance would never open a long one."""

    observation_space = gymnasium.spaces.Discrete(DIGITS + 1)
    action_space = gymnasium.spaces.Discrete(4)
    length = DIGITS

    def set_length(self, length: int) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.typed = 0
        return self.typed, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        is_right = action == self.typed * self.typed // 3 % 4
        self.typed += is_right
        is_open = self.typed >= self.length
        info = {"is_success": is_open, "right_digits": is_right, "length": self.length}
        return self.typed, float(is_open), is_open or not is_right, False, info

    def state_dict(self) -> dict[str, int]:
        return {"typed": self.typed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.typed = state["typed"]
