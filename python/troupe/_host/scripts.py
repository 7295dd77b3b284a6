"""Unpacking the functions, classes and objects that `troupe.train` was given. `_code.py` packs them."""

from __future__ import annotations

import base64
import importlib
import io
import json
import os
import pickle
import platform
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from . import sources
from .channel import Unusable

PYTHON = ".".join(platform.python_version_tuple()[:2])
# cloudpickle's functions that make a class, whose argument before the last ties it to any class of the same origin.
CLASS_MAKERS = ("_make_skeleton_class", "_make_skeleton_enum")


class Contents(NamedTuple):
    objects: dict[str, Any]
    # The Gymnasium IDs that the script registered itself.
    specs: list[Any]
    # The script's own classes, by their names.
    classes: dict[str, type]
    # The names that its code mentions.
    names: list[str]


def stands_for_code(name: str) -> bool:
    return name.startswith("<") and name.endswith(">")


def labels(code: str) -> list[dict[str, Any]]:
    """A config's code has a line for each pack. A policy file keeps only the fingerprint of an environment's."""
    return [json.loads(line.partition(":")[2]) for line in code.splitlines() if ":" in line]


def folders(code: str) -> list[str]:
    return [folder for label in labels(code) for folder in label["path"]]


class Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, classes: dict[str, type], is_apart: bool) -> None:
        super().__init__(io.BytesIO(pickled))
        self.classes, self.is_apart = classes, is_apart

    def persistent_load(self, variable: str) -> str:
        if variable not in os.environ:
            raise Unusable(
                f"the script's code uses the variable {variable}, whose value is not stored, and it is not set here\n"
                f"  fix: export {variable} on each host"
            )
        return os.environ[variable]

    def find_class(self, module: str, name: str) -> Any:
        found: Callable[..., type] = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name in CLASS_MAKERS):
            return found

        def make_class(*arguments: Any) -> type:
            made = found(*arguments[:-2], None if self.is_apart else arguments[-2], arguments[-1])
            self.classes[made.__name__] = made
            return made

        return make_class


def apply(patches: Mapping[str, Any] = {}) -> None:
    """Sets the constants that the script had changed in its modules, once all of those are imported."""
    modules = [importlib.import_module(name.partition(":")[0]) for name in patches]
    for module, (name, value) in zip(modules, patches.items()):
        *owners, last = name.partition(":")[2].split(".")
        setattr(reduce(getattr, owners, module), last, value)


def unpack(code: str, is_apart: bool = True) -> Contents:
    """With `is_apart` its classes are new ones. Otherwise cloudpickle rewrites those that it has made before."""
    contents = Contents({}, [], {}, [])
    for label in labels(code):
        if label["python"] not in (None, PYTHON):
            raise Unusable(
                f"its code was pickled by Python {label['python']}, and {sys.executable} is {PYTHON}\n"
                "  fix: use that version, or run the script again under this one with allow=['changed-code']"
            )
        sys.path += [folder for folder in label["path"] if folder not in sys.path]
        sources.script_folders += [Path(own) for own in label["path"] if Path(own) not in sources.script_folders]
        try:
            objects, specs, *patches = Unpickler(base64.b64decode(label["pickle"]), contents.classes, is_apart).load()
            apply(*patches)
        except ModuleNotFoundError as error:
            raise Unusable(
                f"the script's code needs the module `{error.name}`, which {sys.executable} does not find\n"
                f"  fix: install it on this host, or put it in {label['directory']}"
            ) from None
        contents.objects.update(objects)
        contents.specs.extend(specs)
        contents.names.extend(label.get("names", ()))
    return contents


def enter(code: str) -> Contents:
    """Makes a worker as the script was: in its directory, if this host has that, and with its IDs and its classes."""
    for label in labels(code)[:1]:
        if os.path.isdir(label["directory"]):
            os.chdir(label["directory"])
        sources.lazy_imports.update(label.get("imports", ()))
    contents = unpack(code, is_apart=False)
    if contents.specs:
        import gymnasium

        gymnasium.registry.update({spec.id: spec for spec in contents.specs})
    # Where `pickle` looks for them, as it saves a `state_dict`.
    vars(sys.modules["__main__"]).update(contents.classes)
    return contents


def find(objects: Mapping[str, Any], name: str) -> Any:
    if name not in objects:
        raise Unusable(
            f"{name!r} stands for a script's own code, which is not here\n"
            "  fix: use the run's folder, or name an environment yourself"
        )
    return objects[name]
