"""The fingerprint that release 0.1 stored of a script's code, so that the unchanged script still resumes its run.

It is a stored format, and must not change. `_fingerprint.py` has the one that new runs are compared by.
"""

from __future__ import annotations

import hashlib
import sys
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ._fingerprint import is_scripts

DEEPEST = 40


def names_in(code: CodeType) -> list[str]:
    inner = [name for own in code.co_consts if isinstance(own, CodeType) for name in names_in(own)]
    return [*code.co_names, *inner]


class Fingerprint:
    def __init__(self, value: Any) -> None:
        self.hash = hashlib.sha256()
        self.texts: set[str] = set()
        self.seen: dict[int, Any] = {}
        self.add(value, 0)

    def add(self, value: Any, depth: int) -> None:
        if value is None or isinstance(value, (str, bytes, int, float, np.generic)):
            self.hash.update(repr(value).encode())
            self.texts.update([value] if isinstance(value, str) else [])
        elif id(value) not in self.seen and depth < DEEPEST:
            self.seen[id(value)] = value
            for part in [type(value).__name__, *self.parts(value)]:
                self.add(part, depth + 1)

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, FunctionType) and is_scripts(value):
            used = {name: value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__}
            cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
        if isinstance(value, type) and is_scripts(value):
            members = {name: own for name, own in vars(value).items() if callable(own) or not name.startswith("_")}
            return [value.__name__, value.__bases__, members]
        if isinstance(value, (FunctionType, type, ModuleType)):
            return [value.__name__]
        if isinstance(value, (partial, MethodType, staticmethod, classmethod, property)):
            return [getattr(value, name, None) for name in ("func", "args", "keywords", "__func__", "__self__", "fget")]
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, (list, tuple, set, frozenset)):
            return list(value) if isinstance(value, (list, tuple)) else sorted(value, key=repr)
        if isinstance(value, np.ndarray):
            return [value.tolist() if value.dtype == object else value.tobytes()]
        public = {name: own for name, own in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        return [type(value), public]


def digest(objects: dict[str, Any], named: list[str]) -> str:
    fingerprint = Fingerprint([objects, named])
    starts = tuple(text for text in fingerprint.texts if len(text) > 3)
    specs = getattr(sys.modules.get("gymnasium"), "registry", {}).values()
    specs = [
        spec for spec in specs if spec.id.startswith(starts) and not str(spec.entry_point).startswith("gymnasium.")
    ]
    fingerprint.add([(spec.entry_point, spec.kwargs, spec.max_episode_steps) for spec in specs], 0)
    return fingerprint.hash.hexdigest()[:16]
