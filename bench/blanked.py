"""The speaker and the listener, with the message taken out of what the listener sees."""

from typing import Any

from mpe2 import simple_speaker_listener_v4
from pettingzoo.utils import BaseParallelWrapper

MESSAGE = slice(-3, None)


class Blanked(BaseParallelWrapper):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(simple_speaker_listener_v4.parallel_env())

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        return blank(self.env.reset(seed, options))

    def step(self, actions: Any) -> Any:
        return blank(self.env.step(actions))


def blank(result: Any) -> Any:
    result[0]["listener_0"][MESSAGE] = 0
    return result
