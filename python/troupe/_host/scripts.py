"""Unpacking the functions, classes and objects that `troupe.train` was given. `_code.py` packs them."""

from __future__ import annotations

import base64
import json
import os
import pickle
import platform
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from .channel import Unusable

PYTHON = ".".join(platform.python_version_tuple()[:2])


class Contents(NamedTuple):
    objects: dict[str, Any]
    # The Gymnasium IDs that the script may have registered itself.
    specs: list[Any]


# What this very process has packed. Unpickling a class beside its original would replace the original's methods.
packed_here: dict[str, Contents] = {}


def stands_for_code(name: str) -> bool:
    return name.startswith("<") and name.endswith(">")


def label(code: str) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(code.partition(":")[2])
    return found


def unpack(code: str) -> Contents:
    if code in packed_here:
        return packed_here[code]
    stored = label(code)
    if stored["python"] not in (None, PYTHON):
        raise Unusable(
            f"its code was pickled by Python {stored['python']}, and {sys.executable} is {PYTHON}\n"
            "  fix: use that version, or run the script again under this one"
        )
    sys.path += [folder for folder in stored["path"] if folder not in sys.path]
    try:
        return Contents(*pickle.loads(base64.b64decode(stored["pickle"])))
    except ModuleNotFoundError as error:
        raise Unusable(
            f"the script's code needs the module `{error.name}`, which {sys.executable} does not find\n"
            f"  fix: install it on this host, or put it in {stored['directory']}"
        ) from None


def enter(code: str) -> dict[str, Any]:
    """Makes a worker as the script was: in its directory, if this host has that, and with its IDs registered."""
    import gymnasium

    if os.path.isdir(directory := label(code)["directory"]):
        os.chdir(directory)
    objects, specs = unpack(code)
    for spec in specs:
        gymnasium.registry.setdefault(spec.id, spec)
    return objects


def find(objects: Mapping[str, Any], name: str) -> Any:
    if name not in objects:
        raise Unusable(
            f"{name!r} stands for a script's own code, which a policy file outside its run's folder may not run\n"
            "  fix: if you trust the file, add --trust, or trust=True in Python; or name an environment yourself"
        )
    return objects[name]
