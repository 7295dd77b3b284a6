"""Saving and restoring an environment that has `state_dict`, or has a wrapper with one."""

from __future__ import annotations

import pickle
import random
from collections import deque
from typing import Any

import gymnasium
import numpy as np

from ..channel import notice
from ..masks import layers

MOST_BYTES = 1_000_000
# What troupe saves of a wrapper by itself.
COUNTS = {gymnasium.wrappers.TimeLimit: "_elapsed_steps"}
NOT_SAVED = "so its episodes start again after a resume or a fault, and summary.json counts those restarts"
ATOMS = (bool, int, float, str, type(None), np.random.Generator, np.random.RandomState, random.Random)
# A longer collection is a log, and one that is nested more deeply may hold itself.
MOST_ITEMS, DEEPEST = 1000, 4
# For each layer, its attributes by name, pickled.
Memories = list[dict[str, bytes]]


def has_state_dict(layer: Any) -> bool:
    """Its own, since some wrappers pass on whatever they lack."""
    return hasattr(type(layer), "state_dict")


def can_save(env: Any) -> bool:
    savers = [layer for layer in layers(env) if has_state_dict(layer)]
    for layer in savers:
        if not hasattr(layer, "load_state_dict"):
            kind = type(layer).__name__
            notice(f"{kind} has state_dict() and no load_state_dict(), {NOT_SAVED}\n  fix: add that too")
            return False
    return bool(savers)


def is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if type(value) in (dict, list, tuple, set, deque):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= MOST_ITEMS and depth < DEEPEST and all(is_plain(item, depth + 1) for item in items)
    return type(value) in ATOMS or isinstance(value, np.generic)


def memories(env: Any) -> Memories:
    """The plain data of each wrapper that has no `state_dict`, around a layer that has one."""
    found = list(layers(env))
    innermost = max((depth for depth, layer in enumerate(found) if has_state_dict(layer)), default=0)
    attributes: list[dict[str, Any]] = [{} if has_state_dict(layer) else vars(layer) for layer in found[:innermost]]
    return [{name: pickle.dumps(own[name], 4) for name in own if is_plain(own[name])} for own in attributes]


def state_of(layer: Any) -> dict[str, Any]:
    own = vars(layer)
    names = [name for kind, name in COUNTS.items() if isinstance(layer, kind)]
    names += [name for name in ("_np_random", "np_random") if own.get(name) is not None]
    state: dict[str, Any] = {"attributes": {name: own[name] for name in names}}
    return state | {"state_dict": layer.state_dict()} if has_state_dict(layer) else state


def pickled(state: Any) -> bytes:
    try:
        return pickle.dumps(state, 4)
    except (pickle.PicklingError, AttributeError):
        # A class that cannot be found by its name, such as a namedtuple that a method makes.
        import cloudpickle

        return bytes(cloudpickle.dumps(state, 4))


def save(env: Any, as_built: Memories, own: dict[str, Any]) -> bytes:
    """`own` is what troupe itself keeps of the instance. No bytes stand for a state that cannot be saved."""
    changed = [
        {name: value for name, value in now.items() if value != built.get(name)}
        for built, now in zip(as_built, memories(env))
    ]
    state = {"layers": [state_of(layer) for layer in layers(env)], "memories": changed, "own": own}
    try:
        saved = pickled(state)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        notice(f"state_dict() cannot be pickled ({error}), {NOT_SAVED}\n  fix: return numbers, arrays and the like")
        return b""
    if len(saved) > MOST_BYTES:
        notice(
            f"state_dict() is over the limit of 1 MB, {NOT_SAVED}\n"
            "  fix: leave out what never changes, or what a reset would rebuild"
        )
        return b""
    return saved


def restore(env: Any, as_built: Memories, pickled: bytes) -> dict[str, Any]:
    """Gives what troupe itself had kept."""
    state, found = pickle.loads(pickled), list(layers(env))
    if [has_state_dict(layer) for layer in found] != ["state_dict" in saved for saved in state["layers"]]:
        raise ValueError("the saved state is of other wrappers")
    for layer, saved in reversed(list(zip(found, state["layers"]))):
        if "state_dict" in saved:
            layer.load_state_dict(saved["state_dict"])
    # Last, since loading may have drawn on a generator.
    for layer, saved in zip(found, state["layers"]):
        for name, value in saved["attributes"].items():
            now = vars(layer).get(name)
            # Other objects may hold the generator too.
            if isinstance(now, np.random.Generator) and type(now.bit_generator) is type(value.bit_generator):
                now.bit_generator.state = value.bit_generator.state
            else:
                vars(layer)[name] = value
    # Release 0.1 stored none. A value that is right already is left, since it may be an inner layer's own object.
    for layer, built, now, changed in zip(found, as_built, memories(env), state.get("memories", ())):
        wanted = {name: built[name] for name in built if name in now} | changed
        vars(layer).update({name: pickle.loads(value) for name, value in wanted.items() if value != now.get(name)})
    own: dict[str, Any] = state["own"]
    return own
