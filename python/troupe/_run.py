"""A run's folder, as Python sees it."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._code import MOST_BYTES, Code
from ._errors import Refused
from ._settings import argument

if TYPE_CHECKING:
    from ._policy import Policy

# What only some lines of metrics have.
TAKEN = ("eval_return_mean", "eval_info", "eval_returns", "held_out_loss", "info", "info_share", "level", "pool_score")
# While a callback runs: its run's folder, and a function that has the learner write this update's policy there.
in_callback: dict[str, Callable[[], None]] = {}


def refresh_policy(path: str) -> None:
    """Call it before a path is read as a policy."""
    for folder, write_policy in list(in_callback.items()):
        if os.path.realpath(path) in (folder, os.path.join(folder, "policy.safetensors")):
            write_policy()


class Run:
    """A run that is going on or has ended. Its properties read the folder anew each time."""

    __module__ = "troupe"
    # What the callback has asked for, while one runs.
    _decisions: dict[str, Any] | None = None
    _is_python = True
    _line: dict[str, Any]
    _ask_for_values: Callable[[], Any]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        if not (self.path / "summary.json").is_file():
            raise Refused(f"{self.path} holds no run: it has no summary.json\n  fix: name a run's folder")

    @classmethod
    def _at(cls, path: str) -> Run:
        """For a rank on another host, which may not see the learner's folder."""
        run = cls.__new__(cls)
        run.path = Path(path)
        return run

    def __repr__(self) -> str:
        return f"troupe.Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def summary(self) -> dict[str, Any]:
        """`summary.json`: the status, steps, mean return and speed."""
        summary: dict[str, Any] = json.loads((self.path / "summary.json").read_bytes())
        return summary

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, as `pandas.DataFrame` takes them."""
        file = self.path / "metrics.jsonl"
        lines = []
        for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else [], 1):
            try:
                lines.append(json.loads(line))
            except ValueError as error:
                warnings.warn(f"line {number} of {file} is damaged, and is left out: {error}", stacklevel=2)
        return lines

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> None:
        """In a callback: calls this method on every training environment, before it acts on the new weights.

        The call is kept in checkpoints. An environment that is made anew gets all earlier calls, and is then reset.
        """
        calls = self._open("call")["calls"]
        if not isinstance(method, str):
            raise TypeError(f"run.call takes the method's name first, and got {method!r:.100}")
        if not self._is_python:
            raise Refused(
                f"the environment is written in Rust, and has no method `{method}` to call\n"
                "  fix: use a Python one, such as gymnasium:CartPole-v1"
            )
        code = Code(f"an argument of {method}()")
        stored = {"arguments": argument(list(arguments), code), "keywords": argument(keywords, code)}
        text = json.dumps(stored | {"code": code.pack()})
        if len(text) > 2 * MOST_BYTES:
            raise Refused(f"the arguments of {method}() take over 2 MB\n  fix: pass the name of a file that holds them")
        calls.append((method, text))

    def policy(self, **keywords: Any) -> Policy:
        """What `troupe.load` gives, with the same keywords. In a callback, it is this update's policy."""
        from ._policy import load

        return load(self, **keywords)

    def log(self, name: str, number: float) -> None:
        """In a callback: adds a number to this update's line of metrics, and to TensorBoard."""
        logs = self._open("log")["logs"]
        if not isinstance(name, str) or not re.fullmatch(r"[\w/-]{1,100}", name):
            raise Refused(f"a metric cannot be called {name!r:.100}\n  fix: use up to 100 letters, digits, _, - and /")
        if name in self._line or name in TAKEN or any(name == logged for logged, _ in logs):
            raise Refused(f"this update's line has `{name}` already, or may have\n  fix: give your metric another name")
        if np.size(number) != 1:
            raise Refused(f"`{name}` is {number!r:.100}, and a metric is one number\n  fix: log its .mean()")
        logs.append((name, float(number) if math.isfinite(number) else None))

    def values(self, policy: str | None = None) -> dict[str, NDArray[np.float32]]:
        """In a callback: what the algorithm logs, keeps and shows, on a minibatch of this update's rows, by name.

        Each is `[rows]` or `[rows, width]`, under the weights as they are now. There are none before learning starts.
        """
        self._open("values")
        each = dict(self._ask_for_values())
        if policy not in each and (policy is not None or len(each) > 1):
            raise Refused(f"this run's policies are {list(each)}\n  fix: name one with policy=")
        named = each.get(policy, next(iter(each.values())))
        arrays = {name: np.array(bits, np.uint32).view(np.float32).reshape(-1, width) for name, width, bits in named}
        return {name: array if array.shape[1] > 1 else array[:, 0] for name, array in arrays.items()}

    def stop(self) -> None:
        """In a callback: saves the run and ends it as `stopped`, once the callback returns."""
        self._open("stop")["stops"] = True

    def _open(self, what: str) -> dict[str, Any]:
        if self._decisions is None:
            raise RuntimeError(f"run.{what}() works only inside a callback, on the run that the callback was given")
        return self._decisions
