"""Packing a script's functions, classes and objects, for other processes and for later. `_host/scripts.py` unpacks."""

from __future__ import annotations

import base64
import hashlib
import io
import json
import marshal
import os
import re
import sys
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ._errors import Refused
from ._host import scripts
from ._host.sources import is_installed

# It travels in one message with the rest of the config.
MOST_BYTES = 1_000_000
DEEPEST = 40


def is_scripts(value: Any) -> bool:
    """Whether a function or a class cannot be imported, so that its code has to travel."""
    return value.__module__ == "__main__" or "<" in value.__qualname__


def names_in(code: CodeType) -> list[str]:
    inner = [name for own in code.co_consts if isinstance(own, CodeType) for name in names_in(own)]
    return [*code.co_names, *inner]


class Fingerprint:
    """A hash that is the same each time that an unchanged script starts, which a pickle's is not."""

    def __init__(self, value: Any) -> None:
        self.hash = hashlib.sha256()
        self.texts: set[str] = set()
        self.has_code = False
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
            self.has_code = True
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


def own_folders() -> list[str]:
    folders = [Path(os.path.abspath(folder)) for folder in sys.path]
    return [str(folder) for folder in folders if folder.is_dir() and not is_installed(folder.resolve())]


def registered(texts: set[str]) -> list[Any]:
    """The IDs that these texts may stand for, unless a worker finds them by itself."""
    starts = tuple(text for text in texts if len(text) > 3)
    specs = getattr(sys.modules.get("gymnasium"), "registry", {}).values()
    return [spec for spec in specs if spec.id.startswith(starts) and not str(spec.entry_point).startswith("gymnasium.")]


class Code:
    """Objects, each under a name that stands for it in a config."""

    def __init__(self, what: str) -> None:
        self.what = what
        self.objects: dict[str, Any] = {}
        # IDs and modules that the config names, and that only this process knows where to find.
        self.named: list[str] = []

    def add(self, value: Any) -> str:
        """A callable is named as in `<Drone>`, and any other object as it prints, so that a change shows."""
        if callable(value):
            inner = value.func if isinstance(value, partial) else value
            name = f"<{getattr(inner, '__name__', type(inner).__name__).strip('<>')}>"
        else:
            name = re.sub(r" at 0x[0-9a-f]+|(?<={)(?=index)", " ", repr(value))[:500]
        while self.objects.setdefault(name, value) is not value:
            name += "'"
        return name

    def pack(self) -> str:
        if not self.objects and not self.named:
            return ""
        fingerprint = Fingerprint([self.objects, self.named])
        specs = registered(fingerprint.texts)
        fingerprint.add([(spec.entry_point, spec.kwargs, spec.max_episode_steps) for spec in specs], 0)
        label = {
            "python": scripts.PYTHON if fingerprint.has_code else None,
            "directory": os.getcwd(),
            "path": own_folders(),
            "pickle": base64.b64encode(self.pickled((self.objects, specs))).decode(),
        }
        code = f"{fingerprint.hash.hexdigest()[:16]}:{json.dumps(label)}"
        scripts.packed_here[code] = scripts.Contents(self.objects, specs)
        return code

    def pickled(self, contents: Any) -> bytes:
        import cloudpickle

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                """cloudpickle leaves out the file's name, which a traceback needs."""
                is_code = isinstance(value, CodeType)
                return (marshal.loads, (marshal.dumps(value),)) if is_code else super().reducer_override(value)

        pickle = io.BytesIO()
        fix = "fix: make or load it inside the function or class, so that each process has its own"
        try:
            Pickler(pickle).dump(contents)
        except Exception as error:
            raise Refused(
                f"{self.what} ({', '.join([*self.objects, *self.named])}) cannot be pickled for other processes, "
                f"because of something that it uses: {error}\n  {fix}"
            ) from error
        if pickle.tell() > MOST_BYTES:
            raise Refused(
                f"{self.what} takes {pickle.tell() / 1e6:.1f} MB with the data that it uses, and the limit is "
                f"{MOST_BYTES / 1e6:.0f} MB\n  {fix}"
            )
        return pickle.getvalue()
