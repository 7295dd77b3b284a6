"""The Gymnasium IDs that a script has registered, which a worker would not find, or would find with other settings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import runpy
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

# The functions with which the packages that a worker imports by itself register their IDs.
FAMILIES = {
    "minigrid": ["register_minigrid_envs"],
    "ale_py.registration": ["register_v0_v4_envs", "register_v5_envs"],
}


@contextlib.contextmanager
def restored(registry: dict[str, Any]) -> Iterator[None]:
    before = dict(registry)
    try:
        yield
    finally:
        registry.clear()
        registry.update(before)


@functools.cache
def stock_specs(package: str) -> dict[str, Any]:
    """What the package registers, whatever the script has done since."""
    import gymnasium

    with restored(gymnasium.registry), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gymnasium.registry.clear()
        if package == "gymnasium":
            runpy.run_path(gymnasium.envs.__file__)
        for module in (module for module in FAMILIES if module.startswith(package) and module in sys.modules):
            for function in FAMILIES[module]:
                getattr(sys.modules[module], function, lambda: None)()
        return dict(gymnasium.registry)


def is_stock(spec: Any) -> bool:
    package = str(spec.entry_point).partition(".")[0]
    return package in ("gymnasium", "minigrid", "ale_py") and stock_specs(package).get(spec.id) == spec


def is_script_file(file: str | None) -> bool:
    script = getattr(sys.modules["__main__"], "__file__", None)
    return bool(file and script and os.path.realpath(file) == os.path.realpath(script))


def portable(spec: Any) -> Any:
    """With the script's class itself in place of a name for it, since a worker must never import the script."""
    main, changes = sys.modules["__main__"], {}
    script = os.path.splitext(os.path.basename(getattr(main, "__file__", None) or ""))[0]
    for field in ("entry_point", "vector_entry_point"):
        module, _, name = str(getattr(spec, field)).partition(":")
        if module in ("__main__", script) and hasattr(main, name):
            changes[field] = getattr(main, name)
    return dataclasses.replace(spec, **changes) if changes else spec


def registered(texts: Iterable[str], exactly: bool = False) -> list[Any]:
    """The script's own IDs that these texts stand for or, unless `exactly`, are the start of."""
    starts = tuple(text for text in texts if len(text) > 3)
    specs = list(getattr(sys.modules.get("gymnasium"), "registry", {}).values())
    if exactly:
        specs = [spec for spec in specs if spec.id in starts or spec.id.rpartition("-v")[0] in starts]
    return [portable(spec) for spec in specs if spec.id.startswith(starts) and not is_stock(spec)]
