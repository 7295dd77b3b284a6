"""The wrappers that a policy cannot do without, and those that it cannot be trained under.

A wrapper that changes shapes cannot be forgotten in silence, since the policy then refuses the observation. One that
changes actions, or only the values of observations, can. So a policy file lists those, and `load` asks for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any

import numpy as np

from .. import spaces, waivers
from ..masks import layers

BASES = {"Wrapper", "VectorWrapper", "VecEnvWrapper", "BaseWrapper", "BaseParallelWrapper"}
CHANGERS = {"ActionWrapper", "ObservationWrapper", "VectorActionWrapper", "VectorObservationWrapper"}
NORMALISERS = {"VecNormalize", "NormalizeObservation", "NormalizeReward"}
# Classes whose `step` passes actions and observations on as they are.
PASSING = {
    *("Wrapper", "RewardWrapper", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
    *("VectorWrapper", "VectorRewardWrapper"),
}
VECTORS = {"VectorEnv", "VecEnv"}
HARMLESS = {"VecMonitor", "VecCheckNan", "VecVideoRecorder"}


def kinds(layer: Any) -> set[str]:
    return {kind.__name__ for kind in type(layer).__mro__}


def around(env: Any, bare: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each wrapper outside `bare`, with what it wraps. In a vector environment, its first one's come last."""
    chain = list(layers(env))
    for layer, inner in takewhile(lambda pair: pair[0] is not bare, zip(chain, chain[1:])):
        if kinds(layer) & BASES:
            yield layer, inner
    if isinstance(members := getattr(chain[-1], "__dict__", {}).get("envs"), list) and kinds(chain[-1]) & VECTORS:
        yield from around(members[0])


def refuse_normalisers(env: Any) -> None:
    for layer, _ in around(env):
        if kinds(layer) & NORMALISERS:
            waivers.refuse(
                "running-statistics",
                f"{type(layer).__name__} keeps running statistics that are not saved with the policy, so the policy "
                "would not play as it trained, or returns would not be the task's own",
                "leave it out, since troupe normalises observations and rewards itself and saves those statistics",
            )


def shapes(layer: Any) -> list[tuple[str, Any]]:
    space = getattr(layer, "observation_space", None)
    return [(name, getattr(leaf, "shape", None)) for name, leaf in spaces.leaves(space, "")]


def frozen(value: Any) -> Any:
    """A copy that compares by value, and that a later change in place leaves alone."""
    if isinstance(value, Mapping):
        return {key: frozen(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return [frozen(part) for part in value]
    try:
        return np.asarray(value, np.float32).tobytes()
    except (TypeError, ValueError, RuntimeError):
        return None


class Watch:
    """Names the wrappers that change values: by their classes or, for those with a `step` of their own, by watching."""

    def __init__(self, env: Any, bare: Any, will_step: bool) -> None:
        self.changers: list[str] = []
        self.unknown: list[tuple[Any, Any]] = []
        for layer, inner in around(env, bare):
            stepper = next((kind for kind in type(layer).__mro__ if "step" in vars(kind)), type(layer))
            is_stock = type(layer).__module__.startswith("pettingzoo.") or type(layer).__name__ in HARMLESS
            changes_actions = bool(kinds(layer) & {"ActionWrapper", "VectorActionWrapper"})
            if is_stock or stepper.__name__ in PASSING or not changes_actions and shapes(layer) != shapes(inner):
                continue
            can_be_watched = will_step and kinds(layer) & {"Wrapper", "VectorWrapper"}
            if kinds(layer) & CHANGERS or not can_be_watched:
                self.note(layer)
            else:
                self.unknown.append((layer, inner))

    def note(self, layer: Any) -> None:
        if type(layer).__name__ not in self.changers:
            self.changers.append(type(layer).__name__)

    def call(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """`step` must look the environment's own `step` up as it runs."""
        passed: dict[int, list[Any]] = {}

        def spy_on(layer: Any) -> Callable[..., Any]:
            original, log = layer.step, passed.setdefault(id(layer), [])

            def spy(action: Any) -> Any:
                given = frozen(action)
                result = original(action)
                log.append((given, frozen(result[0]) if isinstance(result, (tuple, list)) and result else None))
                return result

            return spy

        watched = {id(layer): layer for pair in self.unknown for layer in pair}.values()
        own_steps = {id(layer): vars(layer).get("step") for layer in watched}
        for layer in watched:
            vars(layer)["step"] = spy_on(layer)
        try:
            return step(*arguments)
        finally:
            for layer in watched:
                del vars(layer)["step"]
                vars(layer).update({"step": own_steps[id(layer)]} if own_steps[id(layer)] else {})
            for layer, inner in self.unknown:
                if passed[id(layer)] != passed[id(inner)]:
                    self.note(layer)
