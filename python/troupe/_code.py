"""Packing a script's functions, classes and objects, for other processes and for later. `_host/scripts.py` unpacks."""

from __future__ import annotations

import base64
import importlib
import io
import json
import marshal
import os
import random
import re
import sys
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, MethodType, ModuleType
from typing import Any

import numpy as np

from . import _patches, _stored_fingerprint
from ._errors import Refused
from ._fingerprint import Fingerprint, secrets
from ._host import scripts
from ._host.sources import is_installed
from ._registry import registered

# It travels in one message with the rest of the config.
MOST_BYTES = 1_000_000


def own_folders() -> list[str]:
    folders = [Path(os.path.abspath(folder)) for folder in sys.path]
    return [str(folder) for folder in folders if folder.is_dir() and not is_installed(folder.resolve())]


def by_reference(value: Any) -> Any:
    """How to pickle what each process has its own of: its variables, and its global random generators."""
    if value is os.environ or value is os.environb:
        return getattr, (os, "environ" if value is os.environ else "environb")
    if isinstance(value, (MethodType, BuiltinFunctionType)) or hasattr(type(value), "__self__"):
        for module in (random, np.random):
            if (name := getattr(value, "__name__", "")) and getattr(module, name, None) is value:
                return getattr, (module, name)
    return None


class Code:
    """Objects, each under a name that stands for it in a config."""

    def __init__(self, what: str, seed: int | None = None) -> None:
        self.what, self.seed = what, seed
        self.objects: dict[str, Any] = {}
        # IDs and modules that the config names, and that only this process knows where to find.
        self.named: list[str] = []
        # Put before each name, where these objects are to stand beside a stored run's.
        self.mark = ""
        # Of the environment's keyword arguments, which a config sorts.
        self.order: list[str] = []
        # Those that the config names.
        self.modules: list[str] = []

    def add(self, value: Any) -> str:
        """A callable is named as in `<Drone>`, and any other object as it prints, so that a change shows."""
        if callable(value):
            inner = value.func if isinstance(value, partial) else value
            stem, ending = f"<{self.mark}{getattr(inner, '__name__', type(inner).__name__).strip('<>')}", ">"
        else:
            shown = "os.environ" if value is os.environ else repr(value)
            for secret, variable in secrets().items():
                shown = shown.replace(secret, f"${variable}")
            stem, ending = self.mark + re.sub(r" at 0x[0-9a-fA-F]+|(?<={)(?=(index|env:))", " ", shown)[:500], ""
        name, count = stem + ending, 1
        while self.objects.setdefault(name, value) is not value:
            count += 1
            name = f"{stem} {count}{ending}"
        return name

    def pack(self) -> str:
        """Its fingerprints, as `Code` in `common/src/config/mod.rs` reads them, and then its label as JSON."""
        exact, for_any_seed = Fingerprint(), Fingerprint(self.seed)
        used: list[Any] = [list(self.objects.values()), self.named]
        exact.of(used)
        specs = registered(exact.texts) if self.objects or self.named else []
        entries = [str(spec.entry_point).partition(":")[0] for spec in specs]
        patches = _patches.changed([*self.modules, *entries, *exact.modules], exact.texts)
        if not (self.objects or self.named or patches):
            return ""
        # A new list, since a fingerprint remembers each object that it has met.
        used = [*used, [vars(spec) for spec in specs], *([patches] if patches else [])]
        digests = [exact.of(used), for_any_seed.of(used), _stored_fingerprint.digest(self.objects, self.named)]
        label = {
            "python": scripts.PYTHON if exact.has_code else None,
            "directory": os.getcwd(),
            "path": own_folders(),
            "names": sorted(text for text in exact.texts if re.fullmatch(r"[A-Za-z_][\w.:]{,99}", text)),
            "imports": sorted(filter(None, exact.modules)),
            "order": self.order,
            "pickle": base64.b64encode(self.pickled((self.objects, specs, patches))).decode(),
        }
        return f"{'/'.join(digests)}:{json.dumps(label)}"

    def pickled(self, contents: Any) -> bytes:
        import cloudpickle

        variables = secrets()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> str | None:
                """A secret is stored as the name of its variable."""
                return variables.get(value) if type(value) is str else None

            def reducer_override(self, value: Any) -> Any:
                """cloudpickle leaves out the file's name, which a traceback needs."""
                if isinstance(value, CodeType):
                    return marshal.loads, (marshal.dumps(value),)
                # Such as `torch.ops`, which cloudpickle takes along with any code that names both `torch` and an `ops`.
                if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__):
                    return importlib.import_module, (value.__name__,)
                return by_reference(value) or super().reducer_override(value)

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
