"""Giving each instance its own stream of the global generators: `np.random`, `random` and PyTorch's.

Instances share a process, so otherwise an instance's numbers would depend on its neighbours, and so on the number of
actors. Swapping a generator costs as much as a quick step. So an instance gets a stream only once it has drawn. Until
then the generator rests in one known state, and a look at one word of its memory shows a draw.
"""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# A Mersenne Twister has so many words of four bytes, and a position among them.
TWISTER_WORDS = 624


def eight_bytes_at(address: int) -> memoryview:
    return memoryview((ctypes.c_char * 8).from_address(address)).cast("B").cast("q")


class NumPy:
    def __init__(self) -> None:
        self.resting = np.random.MT19937(0)
        # The last word, and the position.
        self.mark = eight_bytes_at(self.resting.ctypes.state_address + 4 * (TWISTER_WORDS - 1))

    def rest(self, seed: int) -> None:
        self.resting.state = np.random.MT19937(seed).state
        self.enter(self.resting)
        self.resting_mark = self.mark[0]

    def stream(self, seed: int) -> Any:
        return np.random.MT19937(seed)

    def enter(self, stream: Any) -> None:
        np.random.set_bit_generator(stream)  # type: ignore[attr-defined]

    def leave(self, stream: Any) -> Any:
        self.enter(self.resting)
        return stream

    def is_unused(self, stream: Any, seed: int) -> bool:
        now, fresh = stream.state["state"], self.stream(seed).state["state"]
        return bool(now["pos"] == fresh["pos"] and now["key"][-1] == fresh["key"][-1])


class Python:
    def __init__(self) -> None:
        # The position, and the first word, which follow the object's header.
        self.mark = eight_bytes_at(id(random.seed.__self__) + object.__basicsize__)  # type: ignore[attr-defined]

    def rest(self, seed: int) -> None:
        self.resting = self.stream(seed)
        self.enter(self.resting)
        self.resting_mark = self.mark[0]

    def stream(self, seed: int) -> Any:
        return random.Random(seed).getstate()

    def enter(self, stream: Any) -> None:
        random.setstate(stream)

    def leave(self, _: Any) -> Any:
        stream = random.getstate()
        self.enter(self.resting)
        return stream

    def is_unused(self, stream: Any, seed: int) -> bool:
        return bool(stream == self.stream(seed))


class PyTorch:
    """It has no mark to watch, so each instance has a stream wherever PyTorch has been imported."""

    def stream(self, seed: int) -> Any:
        return sys.modules["torch"].Generator().manual_seed(seed).get_state()

    def enter(self, stream: Any) -> None:
        sys.modules["torch"].default_generator.set_state(stream)

    def leave(self, _: Any) -> Any:
        return sys.modules["torch"].default_generator.get_state()


NUMPY, PYTHON = NumPy(), Python()
WATCHED: dict[str, NumPy | Python] = {"numpy": NUMPY, "python": PYTHON}
GENERATORS: dict[str, NumPy | Python | PyTorch] = {**WATCHED, "torch": PyTorch()}
_resting_seed = 0


def rest(seed: int) -> None:
    """Sets the state that each instance's first draw comes from, unless it draws while it is made or first reset."""
    global _resting_seed
    _resting_seed = seed
    for generator in WATCHED.values():
        generator.rest(seed)


class Draws:
    """One instance's streams, by the generator's name."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        names = [name for name in GENERATORS if name in WATCHED or name in sys.modules]
        self.streams = {name: GENERATORS[name].stream(seed) for name in names}

    def drop_unused(self) -> None:
        for name, generator in WATCHED.items():
            if generator.is_unused(self.streams[name], self.seed):
                del self.streams[name]

    def adopt(self) -> None:
        """Gives the instance, which has just run, a stream of each resting generator that it drew from."""
        for name, generator in WATCHED.items():
            if generator.mark[0] != generator.resting_mark:
                self.streams[name] = generator.stream(self.seed)
                generator.rest(_resting_seed)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        streams = self.streams
        for name, stream in streams.items():
            GENERATORS[name].enter(stream)
        try:
            return method(*arguments)
        finally:
            for name, stream in streams.items():
                streams[name] = GENERATORS[name].leave(stream)
            if NUMPY.mark[0] != NUMPY.resting_mark or PYTHON.mark[0] != PYTHON.resting_mark:
                self.adopt()
