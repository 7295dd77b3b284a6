"""Where an environment of any kind keeps its action mask, and the mask as a byte for each value of each choice."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import accumulate
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from . import spaces, waivers
from .channel import Breach, Unusable, notice

# From an observation and its info to the mask.
Reader = Callable[[Any, Any], Any]
# From a name to a function that gives the environment's attribute or calls its method, if it has one.
Attributes = Callable[[str], Callable[[], Any] | None]
NAMES = ("action_mask", "action_masks")
# The second stands for a stored run that took no notice of masks.
UNMASKED = ("none", "unobeyed")
FIX = (
    "set rollout.masks to where the mask is (observation.KEY, info.KEY or env.NAME, after `not` if 1 means blocked), "
    "or to none"
)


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


class Place(NamedTuple):
    """Where a mask may be, as `rollout.masks` names it."""

    # `observation`, `info` or `env`.
    root: str
    keys: tuple[Any, ...]
    is_inverted: bool = False

    def __str__(self) -> str:
        return "not " * self.is_inverted + ".".join(map(str, (self.root, *self.keys)))

    @classmethod
    def parse(cls, setting: str) -> Place:
        root, *keys = setting.split()[-1].split(".")
        return cls(root, tuple(int(key) if key.isdigit() else key for key in keys), setting.startswith("not "))

    def reader(self, attributes: Attributes) -> Reader:
        fetch = attributes(self.keys[0]) if self.root == "env" else None

        def read(observation: Any, info: Any) -> Any:
            if fetch is not None:
                found = reduce(getitem, self.keys[1:], fetch())
            else:
                try:
                    found = reduce(getitem, self.keys, {"observation": observation, "info": info}[self.root])
                except (LookupError, TypeError):
                    raise Breach(f"there is no action mask in {self}\n  fix: give one at every step") from None
            return inverted(found) if self.is_inverted else found

        return read


class Mask(NamedTuple):
    place: Place
    read: Reader


def inverted(mask: Any) -> Any:
    if isinstance(mask, Mapping):
        return {key: inverted(part) for key, part in mask.items()}
    if is_nested(mask) or getattr(mask, "dtype", None) == np.dtype(object):
        return (tuple if isinstance(mask, tuple) else list)(map(inverted, mask))
    return None if mask is None else 1 - spaces.numbers(mask, "the action mask").astype(np.float64)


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


def attribute_of(env: Any, name: str) -> Callable[[], Any] | None:
    """That of the outermost layer which has one. A method that needs arguments is no mask."""
    for layer in layers(env):
        found = getattr(layer, name, None)
        if callable(found) and takes_nothing(found):
            return found  # type: ignore[no-any-return]
        if found is not None and not callable(found):
            return partial(getattr, layer, name)
    return None


def places(observation_space: Any, info: Any, attributes: Attributes) -> Iterator[Place]:
    """Those that have something with a mask's name, the commonest conventions first."""
    usual = [Place("env", ("action_masks",)), Place("info", ("action_mask",))]
    usual += [Place("observation", keys) for keys in observation_keys(observation_space)]
    for place in [*usual, Place("info", ("action_masks",)), Place("env", ("action_mask",))]:
        try:
            is_there = (
                attributes(place.keys[0]) if place.root == "env" else place.root != "info" or place.keys[0] in info
            )
        except Exception:
            is_there = True  # Reading it will say what it raises.
        if is_there:
            yield place


def find(
    setting: str,
    observation_space: Any,
    info: Any,
    attributes: Attributes,
    first_masks: Callable[[Mask], bytes | None],
) -> Mask | None:
    """Where masks will come from, going by the first reset.

    `first_masks` gives the flattened masks of those that are to act, if any are, and raises if the mask does not fit.
    """
    if setting == "unobeyed" and (place := next(places(observation_space, info, attributes), None)):
        notice(f"this run began without the mask in {place}, and goes on without it\n  fix: start a new run")
    if setting in UNMASKED:
        return None
    misfits = []
    for place in places(observation_space, info, attributes) if setting == "auto" else [Place.parse(setting)]:
        try:
            mask = Mask(place, place.reader(attributes))
            if (first := first_masks(mask)) is None or any(first):
                return mask
            misfits.append(f"{place} cannot be the action mask: it allows no action")
        except Exception as error:
            why = str(error).partition("\n")[0] if isinstance(error, Breach) else f"it raised {error!r}"
            misfits.append(f"{place} cannot be the action mask: {why}")
    if misfits:
        waivers.refuse(None, misfits[0], FIX)
    return None


def refuse_late(setting: str, info: Any, attributes: Attributes = lambda _: None) -> None:
    """For an environment that had no mask after its first reset."""
    for place in places(None, info if isinstance(info, Mapping) else (), attributes) if setting == "auto" else ():
        raise Unusable(
            f"step() gives an action mask in {place}, and the first reset() did not\n"
            "  fix: give it after reset() too, or set rollout.masks = none"
        )


def unknown_ending(why: object, width: int) -> bytes:
    """In place of the mask of a truncated episode's last observation, which DQN's target needs."""
    waivers.refuse(
        "unmasked-endings",
        f"a truncated episode's last observation has no action mask ({str(why).splitlines()[0]}), "
        "so DQN would bootstrap from illegal actions",
        "give the mask in that step's observation or info too",
    )
    return bytes(width)
