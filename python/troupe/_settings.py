"""From keywords to the text of a config."""

from __future__ import annotations

import datetime
import enum
import importlib.machinery
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._code import Code, own_folders
from ._errors import Refused
from ._fingerprint import secrets
from ._registry import is_script_file, registered, stock_specs

# Stable-Baselines3 takes a function or a class for these.
NO_FUNCTION = {
    "train.lr": 'pass the first learning rate, and set `train.lr_schedule` to "linear" or "constant"',
    "train.clip": 'pass the first clip range, and set `train.clip_schedule` to "linear" or "constant"',
    "network.activation": 'pass its name, such as "relu"',
}


def argument(value: Any, code: Code) -> Any:
    """What an environment is to get, as `common/src/config/literal.rs` stores it."""
    kind = type(value)
    if kind is str and (variable := secrets().get(value)):
        return f"{{env:{variable}}}"
    if kind in (bool, float, str) or kind is int and abs(value) < 2**63:
        return value
    if value is None:
        return {"$none": True}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return argument(value.item(), code)
    if kind in (list, tuple):
        items = [argument(item, code) for item in value]
        return items if kind is list else {"$tuple": items}
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: argument(inner, code) for key, inner in value.items()}
    return {"$object": code.add(value)}


def setting(value: Any) -> Any:
    """One of troupe's own keys. What has no place there becomes text, which the program refuses by its key."""
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): setting(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple, range, set)):
        return [setting(item) for item in value]
    if isinstance(value, datetime.timedelta):
        return f"{round(value.total_seconds() * 1000)}ms"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return setting(value.value)
    is_plain = isinstance(value, float) or isinstance(value, int) and abs(value) < 2**63
    return value if is_plain else "none" if value is None else str(value)


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def maker(given: Any, code: Code) -> str:
    """The name of an environment, a wrapper, an encoder or an algorithm. A worker must never import the script."""
    if isinstance(given, os.PathLike):
        given = os.fspath(given)
    if not isinstance(given, str):
        if any(hasattr(given, name) for name in ("reset", "named_buffers", "descend")) and not isinstance(given, type):
            raise Refused(
                f"{code.what} is an instance of {type(given).__name__}, and each process has to make its own\n"
                "  fix: pass its class, or a function that makes it, such as `lambda: gymnasium.make(…)`"
            )
        if not callable(given):
            raise Refused(f"{code.what} is {given!r:.100}\n  fix: pass an ID, a class, or a function that makes one")
        return code.add(given)
    source, _, name = given.rpartition(":")
    code.modules.append(os.path.basename(source).removesuffix(".py"))
    main = sys.modules["__main__"]
    found = importlib.machinery.PathFinder.find_spec(source.partition(".")[0], own_folders()) if source else None
    file = source if source.endswith(".py") else found.origin if found else None
    if source == "__main__" or is_script_file(file):
        if hasattr(main, name):
            return code.add(getattr(main, name))
        code.named.append(name)
        return name
    is_elsewhere = (
        found and not source.endswith(".py") and not importlib.machinery.PathFinder.find_spec(found.name, [os.getcwd()])
    )
    is_registered_here = source in ("", "gymnasium") and bool(registered([name], exactly=True))
    if is_elsewhere or is_registered_here:
        code.named.append(given)
    # The program's built-in environments have some of Gymnasium's IDs.
    return f"gymnasium:{name}" if is_registered_here and name in stock_specs("gymnasium") else given


def has_own_id(env: Any) -> bool:
    """Whether it is an ID that the script made up, which may look like one that has a preset."""
    specs = registered([env], exactly=True) if isinstance(env, str) else []
    packages = {str(spec.entry_point).partition(".")[0] for spec in specs}
    return bool(specs) and not packages & {"gymnasium", "minigrid", "ale_py", "minatar"}


def wrapper(given: Any, code: Code) -> dict[str, Any]:
    table = dict(given) if isinstance(given, Mapping) else {"name": given}
    return {key: maker(own, code) if key == "name" else argument(own, code) for key, own in table.items()}


def arguments(given: Any, key: str, code: Code) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise Refused(
            f"`{key}` is {given!r:.100}\n  fix: pass a dict of keyword arguments, such as {{'config': config}}"
        )
    return {str(name): argument(value, code) for name, value in given.items()}


def levels(given: Any) -> Any:
    """Each becomes the argument of a call, and keeps its type."""
    code = Code("a level")
    found = [argument(own, code) for own in (given.tolist() if isinstance(given, np.ndarray) else given)]
    if code.pack():
        raise Refused(
            "`curriculum.levels` holds an object\n  fix: use numbers, text, and lists, tuples or dicts of them"
        )
    return found


def config_text(keywords: dict[str, Any], is_for_stored_run: bool = False) -> str:
    """A keyword that is None is left to its default. In a table, None turns a setting off."""
    seed = keywords.get("seed")
    seed = int(seed) if isinstance(seed, (int, np.integer)) else 0
    env, encoder = Code("the environment", seed), Code("the encoder", seed)
    algo = Code("the algorithm", seed)
    dotted: dict[str, Any] = {}
    for key, value in keywords.items():
        if isinstance(value, Mapping) and key not in ("env_args", "wrappers") and "." not in key:
            dotted |= {f"{key}.{name}": inner for name, inner in value.items()}
        elif value is not None:
            dotted[key] = value
    lines: dict[str, Any] = {}
    for key, value in dotted.items():
        env.mark = "new " if is_for_stored_run else ""
        if key == "env" or key == "network.encoder" and value is not None:
            env.mark = ""
            lines[key] = maker(value, env if key == "env" else encoder)
        elif key == "algo" and (not isinstance(value, str) or ":" in value):
            lines[key] = maker(value, algo)
        elif key in ("env_args", "network.encoder_args") or key == "eval.env_args" and value is not None:
            lines[key] = arguments(value, key, encoder if key == "network.encoder_args" else env)
        elif key == "curriculum.levels":
            lines[key] = levels(value)
        elif key in ("wrappers", "eval.wrappers") and value is not None:
            lines[key] = [wrapper(own, env) for own in (value if isinstance(value, (list, tuple)) else [value])]
        elif callable(value) and key in NO_FUNCTION:
            raise Refused(f"`{key}` cannot be a function or a class\n  fix: {NO_FUNCTION[key]}")
        else:
            lines[key] = setting(value)
    env.order = list(lines.get("env_args", ()))
    if "preset" not in lines and not is_for_stored_run and has_own_id(dotted.get("env")):
        lines["preset"] = "none"
    codes = {"code.env": env, "code.encoder": encoder, "code.algo": algo}
    lines |= {key: text for key, code in codes.items() if (text := code.pack())}
    return "".join(f"{toml(key)} = {toml(value)}\n" for key, value in lines.items())
