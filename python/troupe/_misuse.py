"""Habits from code that runs at every step, which would do nothing in a class that is traced once."""

from __future__ import annotations

import difflib
import math
import sys
from typing import NoReturn

from ._errors import Refused
from ._tracing import call

# What troupe and its classes look for in a subclass.
HOOKS = ["setup", "act", "reward", "learn", "advantages", "losses", "target", "critic_outputs", "critic_loss"]
HOOKS += ["action_value", "defaults", "defaults_of", "learns_from"]
READ_FROM_THE_CLASS = {"defaults", "defaults_of", "learns_from"}


class During:
    """A `with` block of steps that run less often than the others. Inside another, it counts that one's runs."""

    def __init__(self, entered: list[tuple[str, int]], kind: str, every: int) -> None:
        self._entered, self._own = entered, (kind, every)

    def __bool__(self) -> NoReturn:
        raise Refused("`learn` runs once, so an `if` cannot count steps\n  fix: write `with self.every(n):`")

    def _declare(self) -> None:
        kinds = {kind for kind, _ in self._entered} or {"minibatch"}
        if len(kinds) > 1:
            raise Refused("`every` and `once_a_rollout` cannot be inside one another\n  fix: put one after the other")
        call("when", when={kinds.pop(): min(2**53, math.prod(every for _, every in self._entered))})

    def __enter__(self) -> None:
        self._entered.append(self._own)
        self._declare()

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._entered.pop()
            self._declare()


def check_rebinding(name: str, is_variable: bool, is_plain_in_learn: bool) -> None:
    if is_variable:
        raise Refused(f"`{name}` is a variable, and `=` would only rename it\n  fix: use self.assign(self.{name}, …)")
    if is_plain_in_learn:
        raise Refused(
            f"`learn` runs once, so `{name}` would not change from step to step\n"
            "  fix: use self.variable and self.assign, or `with self.every(n):`"
        )


def check_unused(algorithm: type, used: set[str], settings: list[str]) -> None:
    """Refuses what is meant as an override and overrides nothing, and names the settings that nothing reads."""
    own = [base for base in algorithm.__mro__[:-1] if base.__module__.partition(".")[0] != "troupe"]
    for name in dict.fromkeys(name for base in own for name in vars(base) if name[0] != "_"):
        if name in used or name in READ_FROM_THE_CLASS:
            continue
        hooks = [hook for hook in HOOKS if hasattr(algorithm, hook) and hook != name]
        meant = difflib.get_close_matches(name, hooks, 1, 0.85)
        if name in settings:
            print(
                f"warning: `algo_args.{name}` has no effect, because {algorithm.__name__} does not read self.{name}\n"
                '  fix: read it; troupe\'s own settings go in `defaults`, as in {"train.lr": 0.001}',
                file=sys.stderr,
                flush=True,
            )
        elif name == "reward":
            raise Refused("nothing calls its `reward`\n  fix: use self.reward(step) in place of step.reward")
        elif name in HOOKS or meant:
            fix = f"did you mean `{meant[0]}`?" if meant else "call it, or override a method that its base class has"
            raise Refused(f"nothing uses its `{name}`\n  fix: {fix}")
