"""The numbers in an episode's last `info`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .channel import notice

MOST_NUMBERS = 64
LONGEST_KEY = 100
DEEPEST = 8
SCALARS = (int, float, np.integer, np.floating, np.bool_)


def number(value: Any) -> float | None:
    """A number, or the only one in a list, an array or a tensor."""
    if isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
        value = value.item()
    try:
        return float(value) if isinstance(value, SCALARS) else None
    except OverflowError:
        return math.inf


def numbers(info: Any) -> list[tuple[str, float]]:
    """Nested keys are joined with dots. Where there are too many, the outer ones are kept."""
    kept: dict[str, float] = {}
    level = [("", info)] if isinstance(info, Mapping) else []
    for _ in range(DEEPEST):
        items = [(f"{start}{key}", value) for start, table in level for key, value in table.items()]
        level = [(f"{key}.", value) for key, value in items if isinstance(value, Mapping)]
        for key, value in items:
            if (found := number(value)) is None:
                continue
            if not math.isfinite(found):
                notice(
                    f"info[{key!r:.200}] is {found} at the end of an episode, and such values are left out of its mean"
                )
            elif len(key.encode(errors="replace")) > LONGEST_KEY or not key.isprintable():
                notice(f"info[{key!r:.200}] is not recorded: a key must be printable, and at most {LONGEST_KEY} bytes")
            elif len(kept) < MOST_NUMBERS:
                kept.setdefault(key, found)
            else:
                notice(f"info has over {MOST_NUMBERS} numbers, so {key!r} and those after it are not recorded")
                return list(kept.items())
        if not level:
            break
    return list(kept.items())
