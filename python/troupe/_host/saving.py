"""Saving and restoring an environment that has `state_dict`, or has a wrapper with one."""

from __future__ import annotations

import pickle
from collections import deque
from typing import Any

import gymnasium
import numpy as np

from .channel import notice
from .masks import layers

MOST_BYTES = 1_000_000
# What troupe saves of a wrapper by itself.
COUNTS = {gymnasium.wrappers.TimeLimit: "_elapsed_steps"}
NOT_SAVED = "so its episodes start again after a resume or a fault, and summary.json counts those restarts"
STATEFUL = (np.ndarray, deque, list, float)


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
    for layer in layers(env) if savers else ():
        if layer is savers[0]:
            break
        if any(isinstance(value, STATEFUL) for value in vars(layer).values()):
            notice(
                f"the wrapper {type(layer).__name__} has no state_dict(), so whatever it remembers is lost when a run "
                "resumes or its actors change\n  fix: subclass it, and add state_dict() and load_state_dict(state)"
            )
    return bool(savers)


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


def save(env: Any, own: dict[str, Any]) -> bytes:
    """`own` is what troupe itself keeps of the instance. No bytes stand for a state that cannot be saved."""
    state = {"layers": [state_of(layer) for layer in layers(env)], "own": own}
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


def restore(env: Any, pickled: bytes) -> dict[str, Any]:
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
    own: dict[str, Any] = state["own"]
    return own
