"""From the text of `env` and `wrappers` to a function that makes an environment."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import gymnasium

from troupe.channel import Unusable, install

Factory = Callable[..., Any]
# Families that register their IDs when imported: the start of an ID, the module and its package.
FAMILIES = [("ALE/", "ale_py", "ale-py"), ("MiniGrid-", "minigrid", "minigrid"), ("BabyAI-", "minigrid", "minigrid")]


def load_module(name: str, package: str | None = None) -> Any:
    if name.endswith(".py"):
        return load_file(Path(name).expanduser().absolute())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        fix = install(package) if package else "install it, run from its folder, or use --python"
        raise Unusable(f"{sys.executable} has no module `{error.name}`\n  fix: {fix}") from None


def load_file(path: Path) -> Any:
    if not path.is_file():
        raise Unusable(f"there is no file {path}\n  fix: check the path, which counts from the working directory")
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def suggestion(typed: str, known: list[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), by_lower, n=1)
    return f"did you mean `{by_lower[close[0]]}`? " if close else ""


def attribute(module: Any, source: str, name: str, others: list[str]) -> Factory:
    try:
        found: Factory = reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = suggestion(name, [*dir(module), *others])
        raise Unusable(f"{source} has no `{name}`\n  fix: {hint}Name a class, a function or a registered ID") from None
    return found


def registered(name: str) -> Factory | None:
    versions = [spec for spec in gymnasium.registry.values() if name in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        return None
    # troupe checks the contract itself, at every step.
    return partial(gymnasium.make, name, disable_env_checker=True)


def base_factory(env: str) -> Factory:
    source, _, name = env.rpartition(":")
    if name.endswith(".py"):
        raise Unusable(f"it names a file, and nothing in it\n  fix: add the class, as in --env {env}:MyEnv")
    for start, family, package in FAMILIES:
        if name.startswith(start):
            load_module(family, package)
    module = load_module(source) if source else None
    in_file = source.endswith(".py") and hasattr(module, name)
    factory = None if in_file else registered(name)
    if factory is not None:
        return factory
    known = list(gymnasium.registry)
    if module is not None:
        return attribute(module, source, name, known)
    raise Unusable(
        f"Gymnasium has no such ID\n  fix: {suggestion(name, known)}"
        "For a package's environment use module:ID, and for your own path/file.py:NAME"
    )


def factory(env: str, wrappers: list[str]) -> Callable[[dict[str, Any], list[dict[str, Any]]], Any]:
    """Imports all that is named, so that a mistake shows before any instance is made."""
    if int(gymnasium.__version__.split(".")[0]) < 1:
        raise Unusable(f"Gymnasium {gymnasium.__version__} is too old\n  fix: {install('gymnasium>=1')}")
    sys.path.insert(0, os.getcwd())
    base, layers = base_factory(env), []
    for wrapper in wrappers:
        source, _, name = wrapper.rpartition(":")
        source = source or "gymnasium.wrappers"
        layers.append(attribute(load_module(source), source, name, []))

    def make(arguments: dict[str, Any], wrapper_arguments: list[dict[str, Any]]) -> Any:
        try:
            made = base(**arguments)
            for layer, own in zip(layers, wrapper_arguments):
                # TOML has no tuples, and Gymnasium's wrappers insist on them.
                made = layer(made, **{key: tuple(x) if isinstance(x, list) else x for key, x in own.items()})
        except gymnasium.error.DependencyNotInstalled as error:
            raise Unusable(f"{sys.executable} lacks a package\n  fix: {error}") from None
        return made

    return make
