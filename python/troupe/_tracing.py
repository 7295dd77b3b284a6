"""The link to the recipe that is being declared. `recipe/src/calls.rs` lists the calls."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from ._errors import Refused

# Set only in the worker that traces an algorithm.
link: Callable[[dict[str, Any]], dict[str, Any]] | None = None
OWN_FILES = ("<troupe", os.path.dirname(globals().get("__file__", "<troupe/")) + os.sep)


def call(call_name: str, /, **arguments: Any) -> Any:
    if link is None:
        raise Refused(
            "an algorithm's values exist only while troupe traces it\n"
            "  fix: use them in the class's methods, and pass the class itself as `algo`"
        )
    reply = link({call_name: arguments})
    if "refusal" in reply:
        raise Refused(reply["refusal"])
    return reply["answer"]


def users_line() -> tuple[str, int] | None:
    """The file and the line of the nearest caller that is not troupe's."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(OWN_FILES):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame and frame.f_code.co_filename[0] != "<" else None
