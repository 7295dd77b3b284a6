"""A curriculum from a callback: the lock gets a digit longer each time that it is mastered.

python examples/curriculum.py
"""

from typing import Any

import gymnasium

import troupe

DIGITS = 12


class Lock(gymnasium.Env[Any, Any]):
    """Only the whole code pays, and a wrong digit ends the episode. Chance would never open a long one."""

    observation_space = gymnasium.spaces.Discrete(DIGITS + 1)
    action_space = gymnasium.spaces.Discrete(4)
    length = 1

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
        return self.typed, float(is_open), is_open or not is_right, False, {"length": self.length}


def promote(run: troupe.Run, metrics: dict[str, Any]) -> None:
    """It keeps no state of its own, so it goes on rightly after a resume."""
    length = metrics["info"]["length"]
    if metrics["return_mean"] < 0.8 or not length.is_integer():
        return
    if length == DIGITS:
        run.stop()
    else:
        run.call("set_length", int(length) + 1)


run = troupe.train(Lock, callback=promote, steps="500k", train={"entropy": 0.02})
print(run.summary["status"], run.metrics[-1]["info"]["length"])
