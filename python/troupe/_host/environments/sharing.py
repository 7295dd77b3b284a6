"""Finding Python state that two instances in one process both write to. The run then gives each its own process.

It only watches the first calls that training makes anyway, so it cannot see into a simulator's C code.
`troupe check` can, by playing instances against each other.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from .. import sources
from ..masks import layers

CALLS = 80
MOST_VALUES = 2000
MOST_ITEMS = 64
DEEPEST = 4
STOCK = ("gymnasium", "pettingzoo", "builtins", "typing", "abc")
Named = list[tuple[str, Any]]


def held_by(name: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its default arguments, its closure and, for a script's function, the globals that came with it."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    yield from ((f"default argument {position} of {name}", value) for position, value in enumerate(defaults, 1))
    for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            yield variable, cell.cell_contents
    if function.__module__ == "__main__":
        yield from ((f"__main__.{key}", value) for key, value in function.__globals__.items())


class Watch:
    def __init__(self) -> None:
        self.envs: list[Any] = []
        self.modules: dict[str, Any] = {}
        self.classes: list[type] = []
        self.writers: dict[str, set[int]] = {}
        self.calls = 0
        # The name of what they share, once it is found.
        self.shared: str | None = None

    def add(self, env: Any) -> None:
        """The first two instances are the ones watched."""
        if len(self.envs) < 2:
            self.envs.append(env)
            kinds = dict.fromkeys(kind for layer in layers(env) for kind in type(layer).__mro__)
            self.classes = [kind for kind in kinds if kind.__module__.partition(".")[0] not in STOCK]
            names = [kind.__module__ for kind in self.classes]
            self.modules = {name: sys.modules[name] for name in names if name in sys.modules}
            self.modules |= {module.__name__: module for module in sources.own_modules().values()}

    def remove(self, env: Any) -> None:
        self.envs = [own for own in self.envs if own is not env]

    def is_on(self, env: Any) -> bool:
        return self.calls < CALLS and len(self.envs) == 2 and any(env is own for own in self.envs)

    def inside(self, path: str, value: Any) -> Named:
        if isinstance(value, (dict, list, deque)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(f"{path}[{key!r:.40}]", inner) for key, inner in islice(items, MOST_ITEMS)]
        kind = value if isinstance(value, type) else type(value)
        if kind is SimpleNamespace or kind.__module__ in self.modules:
            return [(f"{path}.{key}", inner) for key, inner in list(getattr(value, "__dict__", {}).items())]
        return []

    def of_instances(self) -> Named:
        """What the instances' classes hold, and the attributes that are one object in both."""
        found = [(f"{kind.__name__}.{key}", value) for kind in self.classes for key, value in vars(kind).items()]
        methods = [(name.replace(".__init__", "()"), own) for name, own in found if isinstance(own, FunctionType)]
        found += [held for name, method in methods for held in held_by(name, method)]
        for pair in zip(*map(layers, self.envs)):
            first, second = (getattr(layer, "__dict__", {}) for layer in pair)
            is_shared = [key for key, value in first.items() if value is second.get(key) and not is_plain(value)]
            found += [(f"self.{key}", first[key]) for key in is_shared]
        return found

    def values(self) -> dict[str, Any]:
        """The plain values within reach of the user's modules, or of both instances."""
        level = self.of_instances()
        # A module's list that only grows is a log. An instance's is its state.
        found: dict[str, Any] = {
            f"the length of {path}": len(value)
            for path, value in level
            if isinstance(value, (list, set, deque)) and not path.startswith("__main__.")
        }
        with contextlib.suppress(OSError):
            found["the working directory"] = os.getcwd()
        level += [
            (f"{name}.{key}", x) for name, module in self.modules.items() for key, x in list(vars(module).items())
        ]
        for _ in range(DEEPEST):
            level = [(path, value) for path, value in level if ".__" not in path][:MOST_VALUES]
            for path, value in level:
                if isinstance(value, np.ndarray):
                    found[path] = value.flat[:MOST_VALUES].tobytes()
                elif is_plain(value):
                    found[path] = repr(value[:MOST_ITEMS] if isinstance(value, (str, tuple)) else value)
            level = [inner for path, value in level for inner in self.inside(path, value)]
        return found

    def call(self, env: Any, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self.is_on(env):
            return method(*arguments)
        self.calls += 1
        before = self.values()
        result = method(*arguments)
        for path, value in self.values().items():
            if before.get(path, value) != value:
                self.writers.setdefault(path, set()).add(id(env))
                if len(self.writers[path]) > 1:
                    self.calls, self.shared = CALLS, path
                    break
        return result


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str, tuple, np.generic))
