"""From stored arguments to Python's own values, and what to say when they do not fit a signature."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import scripts
from .channel import Unusable

# As `common/src/config/literal.rs` writes what TOML lacks.
TAGS: dict[str, Callable[[Any], Any]] = {"$none": lambda _: None, "$tuple": tuple, "$array": np.array, "$dict": dict}


def restore(value: Any, objects: Mapping[str, Any]) -> Any:
    """`objects` are a script's own, which a config has only by their names."""
    if isinstance(value, list):
        return [restore(item, objects) for item in value]
    if not isinstance(value, dict):
        return value
    restored = {key: restore(inner, objects) for key, inner in value.items()}
    tag = next(iter(restored)) if len(restored) == 1 else None
    if tag == "$object":
        return scripts.find(objects, restored[tag])
    return TAGS[tag](restored[tag]) if tag in TAGS else restored


def annotation(target: Any, name: str) -> str:
    try:
        return str(inspect.signature(target).parameters[name].annotation).lower()
    except (KeyError, TypeError, ValueError):
        return ""


def fitted(
    target: Any, arguments: dict[str, Any], usual: Callable[[Any], Any], objects: Mapping[str, Any]
) -> dict[str, Any]:
    """A config's list stands for any sequence. It becomes the one that its parameter's type names, or else `usual`."""

    def fit(name: str, items: list[Any]) -> Any:
        wanted = annotation(target, name)
        kinds = [kind for kind in (usual, list, tuple) if re.search(rf"\b{kind.__name__}\b", wanted)]
        if not kinds and "ndarray" in wanted and "sequence" not in wanted:
            return np.array(items)
        return (kinds[0] if kinds else usual)(items)

    restored = {name: restore(value, objects) for name, value in arguments.items()}
    return {name: fit(name, value) if isinstance(value, list) else value for name, value in restored.items()}


def explain(error: TypeError, target: Any, wrapper: str | None) -> Unusable | None:
    """The fix, if it is the call itself that does not fit the signature, and not some call inside."""
    cause = error.__context__ if "was raised from the environment creator" in str(error) else error
    frames = traceback.extract_tb(cause.__traceback__) if cause else []
    if not frames or not re.search(r"^<troupe|gymnasium.envs.registration", frames[-1].filename):
        return None
    text, names = str(cause), re.findall(r"'([^']+)'", str(cause))
    if "required" in text and names and wrapper:
        fix = f"add {', '.join(f'{name} = …' for name in names)} to the table of {wrapper} in `wrappers`"
    elif "required" in text and "num_envs" in names:
        fix = "if it gives a vector environment, set rollout.vector = true, and troupe passes `num_envs`"
    elif "required" in text and names:
        forms = [f"{name}.KEY" if re.search("config|cfg|options|params", name) else name for name in names]
        fix = "pass " + " ".join(f"--env-arg {form}=VALUE" for form in forms)
    elif "unexpected keyword" in text or "takes no arguments" in text:
        known = list(inspect.signature(target).parameters)[bool(wrapper) :]
        fix = f"{wrapper or 'it'} takes {', '.join(known) or 'no arguments'}"
        fix += (
            f"; for an entry of a dict, write --env-arg {known[0]}.KEY=VALUE" if len(known) == 1 and not wrapper else ""
        )
    else:
        return None
    return Unusable(f"its arguments do not fit (TypeError: {text})\n  fix: {fix}")
