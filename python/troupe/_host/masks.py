"""Where an environment keeps its action mask, and the mask as a byte for each value of each choice."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import accumulate
from operator import getitem
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from . import spaces
from .channel import Breach, notice

# From an observation and its info to the mask.
Reader = Callable[[Any, Any], Any]
NAMES = ("action_mask", "action_masks")
IGNORED = "so illegal actions may be taken"


def choices(space: Any) -> list[int]:
    """The number of values of each choice. A bit has two."""
    if spaces.is_nested(space):
        return [count for _, part in spaces.parts(space) for count in choices(part)]
    if isinstance(space, Discrete):
        return [int(space.n)]
    if isinstance(space, MultiDiscrete):
        return [int(count) for count in space.nvec.ravel()]
    return [2] * spaces.action_width(space) if isinstance(space, MultiBinary) else []


def is_nested(mask: Any) -> bool:
    is_list = isinstance(mask, (tuple, list))
    return isinstance(mask, Mapping) or is_list and not all(isinstance(x, (int, float, np.generic)) for x in mask)


def pieces(mask: Any) -> list[bytes]:
    if is_nested(mask):
        inner = [mask[key] for key in sorted(mask, key=str)] if isinstance(mask, Mapping) else mask
        return [piece for part in inner for piece in pieces(part)]
    if mask is None:
        return []
    array = spaces.numbers(mask, "the action mask")
    legal = array.astype(np.bool_)
    if array.dtype != np.bool_ and (legal != array).any():
        raise Breach("the action mask holds a number other than 0 (illegal) and 1 (legal)")
    return [legal.tobytes()]


def flattener(space: Any, path: str = "action") -> Callable[[Any], bytes]:
    """Takes one flat array, or a mask that is nested like the action, each part of which must fit its own."""
    ends = list(accumulate(choices(space), initial=0))
    inner = (
        [(key, flattener(part, f"{path}.{key}")) for key, part in spaces.parts(space)]
        if spaces.is_nested(space)
        else []
    )

    def flatten(mask: Any) -> bytes:
        if isinstance(space, Dict) and isinstance(mask, Mapping):
            if unknown := [key for key in mask if key not in space.spaces]:
                raise Breach(f"the action mask has the key {unknown[0]!r}, and {path} has {list(space.spaces)}")
            return b"".join([part(mask.get(key)) for key, part in inner])
        if isinstance(space, Tuple) and isinstance(mask, (tuple, list)) and len(mask) == len(inner) and is_nested(mask):
            return b"".join([part(mask[key]) for key, part in inner])
        found = pieces(mask)
        lengths = [len(piece) for piece in found]
        is_split_wrongly = len(found) > 1 and len(ends) > 2 and max(lengths) > 1 and {*accumulate(lengths)} - {*ends}
        if sum(lengths) != ends[-1] or is_split_wrongly:
            has, needs = (" + ".join(map(str, each)) or "0" for each in (lengths, choices(space)))
            raise Breach(f"the action mask has {has:.200} entries for {path}, and {space} needs {needs:.200}")
        return b"".join(found)

    return flatten


def from_info(key: str, _: Any, info: Any) -> Any:
    if not (isinstance(info, dict) and key in info):
        raise Breach(f'info has no "{key}", though the first reset gave one')
    return info[key]


def from_attribute(layer: Any, name: str, *_: Any) -> Any:
    found = getattr(layer, name)
    return found() if callable(found) else found


def from_observation(keys: tuple[Any, ...], observation: Any, _: Any) -> Any:
    return reduce(getitem, keys, observation)


def observation_keys(space: Any) -> Iterator[tuple[Any, ...]]:
    for key, part in spaces.parts(space) if spaces.is_nested(space) else []:
        yield from [(key,)] if key in NAMES else ((key, *rest) for rest in observation_keys(part))


def layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        own = vars(env) if hasattr(env, "unwrapped") else {}
        env = next((own[name] for name in ("env", "venv", "aec_env") if name in own), None)


def takes_nothing(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return all(own.default is not own.empty or own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD) for own in parameters)


def declared(env: Any, info: dict[str, Any]) -> Iterator[tuple[str, Reader]]:
    """The two conventions, which are obeyed or else end the run."""
    for layer in layers(env):
        if callable(getattr(layer, "action_masks", None)):
            yield "action_masks()", partial(from_attribute, layer, "action_masks")
    if "action_mask" in info:
        yield 'info["action_mask"]', partial(from_info, "action_mask")


def implied(env: Any, info: dict[str, Any]) -> Iterator[tuple[str, Reader]]:
    """Other things with a mask's name, which are obeyed if they fit the action space."""
    for keys in observation_keys(env.observation_space):
        yield "observation" + "".join(f"[{key!r}]" for key in keys), partial(from_observation, keys)
    if "action_masks" in info:
        yield 'info["action_masks"]', partial(from_info, "action_masks")
    for layer in layers(env):
        for name in NAMES:
            found = getattr(layer, name, None)
            if found is not None and (not callable(found) or takes_nothing(found)):
                yield f"the attribute `{name}`", partial(from_attribute, layer, name)


def find(env: Any, action_space: Any, observation: Any, info: dict[str, Any], rules: int) -> Reader | None:
    """Where masks will come from, going by the first reset. One that cannot be obeyed is named."""
    for place, read in declared(env, info):
        if choices(action_space):
            return read
        notice(f"{place} is ignored, because every action is continuous")
        return None
    for place, read in implied(env, info):
        try:
            if not any(flattener(action_space)(read(observation, info))):
                raise Breach("it allows no action")
        except (Breach, LookupError, TypeError) as error:
            notice(f"{place} cannot be used as an action mask ({error}), {IGNORED}")
            continue
        if rules > 1:
            return read
        notice(f"this run began without the mask in {place}, and goes on without it, {IGNORED}\n  fix: start a new run")
    return None


def notice_late(info: Any) -> None:
    if isinstance(info, dict) and any(name in info for name in NAMES):
        notice(
            f"step() gives an action mask in its info, and the first reset() did not. It is not used, {IGNORED}\n"
            '  fix: return {"action_mask": mask} as the info of reset() too'
        )
