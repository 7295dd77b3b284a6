"""Noticing Python state that two instances in one process both write to.

It only watches the first calls that training makes anyway, so it cannot see into a simulator's C code.
`troupe check` can, by playing instances against each other.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import sources
from .channel import notice

CALLS = 80
MOST_VALUES = 2000
MOST_ITEMS = 64
DEEPEST = 4


class Watch:
    def __init__(self) -> None:
        self.envs: list[Any] = []
        self.modules: dict[str, Any] = {}
        self.writers: dict[str, set[int]] = {}
        self.calls = 0

    def add(self, env: Any) -> None:
        """The first two instances are the ones watched."""
        if len(self.envs) < 2:
            self.envs.append(env)
            names = [kind.__module__ for kind in type(getattr(env, "unwrapped", env)).__mro__]
            own = [name for name in names if name.partition(".")[0] not in ("gymnasium", "builtins", "typing", "abc")]
            self.modules = {name: sys.modules[name] for name in own if name in sys.modules}
            self.modules |= {module.__name__: module for module in sources.own_modules().values()}

    def remove(self, env: Any) -> None:
        self.envs = [own for own in self.envs if own is not env]

    def is_on(self, env: Any) -> bool:
        return self.calls < CALLS and len(self.envs) == 2 and any(env is own for own in self.envs)

    def inside(self, path: str, value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, (dict, list)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(f"{path}[{key!r:.40}]", inner) for key, inner in islice(items, MOST_ITEMS)]
        kind = value if isinstance(value, type) else type(value)
        if kind is SimpleNamespace or kind.__module__ in self.modules:
            return [(f"{path}.{key}", inner) for key, inner in list(getattr(value, "__dict__", {}).items())]
        return []

    def values(self) -> dict[str, Any]:
        """The plain values within reach of the user's modules, or of an attribute that both instances have."""
        level = [(f"{name}.{key}", x) for name, module in self.modules.items() for key, x in list(vars(module).items())]
        first, second = (getattr(getattr(env, "unwrapped", env), "__dict__", {}) for env in self.envs)
        level += [(f"self.{key}", x) for key, x in list(first.items()) if x is second.get(key) and self.inside("", x)]
        found: dict[str, Any] = {}
        for _ in range(DEEPEST):
            level = [(path, value) for path, value in level if ".__" not in path][:MOST_VALUES]
            for path, value in level:
                if isinstance(value, np.ndarray):
                    found[path] = value.flat[:MOST_VALUES].tobytes()
                elif value is None or isinstance(value, (int, float, str, tuple, np.generic)):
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
            writers = self.writers.setdefault(path, set())
            writers |= {id(env)} if before.get(path, value) != value else set()
            if len(writers) > 1:
                self.calls = CALLS
                notice(
                    f"instances of the environment share {path}, and each changes it, so they may spoil each other's "
                    "episodes\n  fix: --set rollout.isolate=true gives each its own process; "
                    "`troupe check` tests whether that is needed"
                )
                break
        return result
