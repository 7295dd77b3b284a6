"""What all kinds of environment have in common, and a single one that is held to the Gymnasium API."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from . import arguments, infos, masks, saving, scripts, spaces
from .channel import Breach, Unusable, notice, suggestion

if TYPE_CHECKING:
    from .loading import Request

SPACES = ("observation_space", "action_space")


class Hosted:
    """One Python object that the actor has asked for."""

    # As `exchange.rs` reads them, once it has been started.
    spaces: Any
    # The attributes that are saved beside the environment's own state.
    kept: tuple[str, ...] = ()

    def __init__(self, env: Any, run: Request) -> None:
        self.env, self.run = env, run
        self.sums = infos.Sums(run.summed)
        # What it was restored from and how many calls it had had by then, until it has had those again.
        self.restored: tuple[bytes, int] | None = None

    def start(self, seed: int) -> bytes:
        """The first reset, after which the spaces are known."""
        raise NotImplementedError

    def reset(self, seed: int | None = None) -> bytes:
        raise NotImplementedError

    def dtypes(self) -> dict[str, str]:
        raise NotImplementedError

    def render(self) -> Any:
        return self.env.render()

    def method(self, name: str) -> Any:
        """The outermost wrapper that has the method gets the call."""
        return next((getattr(own, name) for own in masks.layers(self.env) if callable(getattr(own, name, None))), None)

    def call(self, method: str, stored: dict[str, Any]) -> None:
        if (found := self.method(method)) is None:
            hint = suggestion(method, [name for layer in masks.layers(self.env) for name in dir(layer)])
            raise Breach(f"it has no method `{method}` to call\n  fix: {hint}Name one of its own, or of a wrapper's")
        objects = scripts.unpack(stored["code"]).objects if stored.get("code") else {}
        found(*arguments.restore(stored["arguments"], objects), **arguments.restore(stored["keywords"], objects))

    def save(self) -> bytes:
        own = {name: getattr(self, name) for name in self.kept}
        return saving.save(self.env, own | {"sums": self.sums.totals})

    def restore(self, pickled: bytes) -> None:
        own = saving.restore(self.env, pickled)
        self.sums.totals = own.pop("sums")
        vars(self).update(own)


class Instance(Hosted):
    """It resets as soon as an episode ends."""

    def __init__(self, env: Any, run: Request) -> None:
        super().__init__(env, run)
        self.read_mask: masks.Reader | None = None
        spaces.check_size(getattr(env, "observation_space", None), run.most_row_bytes)
        if run.rules == 1:
            self.read_spaces()

    def summing_step(self, action: Any) -> Any:
        result = self.env.step(action)
        if isinstance(result, (tuple, list)) and len(result) == 5:
            self.sums.add(0, result[4])
        return result

    def read_spaces(self) -> None:
        for name in SPACES:
            if getattr(self.env, name, None) is None:
                raise Unusable(f"it has no `{name}`\n  fix: subclass gymnasium.Env, and set both spaces in __init__")
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        self.spaces = {
            "observation": spaces.describe(self.observation_space, "observation"),
            "action": spaces.describe(self.action_space, "action"),
        }
        spaces.check_size(self.observation_space, self.run.most_row_bytes)
        self.encode = spaces.encoder(self.observation_space, "observation")
        self.flatten_mask = masks.flattener(self.action_space)

    def dtypes(self) -> dict[str, str]:
        observed = spaces.unusual_dtypes(self.observation_space, "observation")
        return observed | spaces.unusual_dtypes(self.action_space, "action")

    def start(self, seed: int) -> bytes:
        if not hasattr(self.env, "reset"):
            kind = type(self.env).__name__
            raise Unusable(
                f"it is a {kind}, with no reset()\n  fix: name a gymnasium.Env, or a function that returns one"
            )
        try:
            observation, info = checked(self.env.reset(seed=seed))
        except TypeError as error:
            if not re.search(r"reset\(\) (got an unexpected keyword argument '(seed|options)'|missing)", str(error)):
                raise
            raise Unusable(
                f"its reset() does not have Gymnasium's signature ({error})\n"
                "  fix: write `def reset(self, *, seed=None, options=None)`, call `super().reset(seed=seed)` in it, "
                "and return (observation, info)"
            ) from None
        if self.run.rules > 1:
            self.read_spaces()
        self.read_mask = masks.find(self.env, self.action_space, observation, info, self.run.rules)
        self.began_with_mask = any(name in info for name in masks.NAMES)
        self.spaces["masked"] = self.read_mask is not None
        self.watch_spaces()
        return self.view(observation, info)

    def reset(self, seed: int | None = None) -> bytes:
        observation, info = checked(self.env.reset() if seed is None else self.env.reset(seed=seed))
        self.watch_spaces()
        return self.view(observation, info)

    def notice_mask(self, info: Any) -> None:
        """Names a mask in a step's info, unless the first reset had one, which was named then."""
        if not self.began_with_mask:
            masks.notice_late(info)

    def watch_spaces(self) -> None:
        for name in SPACES:
            now, trained = getattr(self.env, name), getattr(self, name)
            if now is not trained and now != trained:
                notice(
                    f"reset() has changed `{name}`, and the policy keeps to {trained!s:.200}\n"
                    "  fix: keep one space for all episodes, and mask the actions that an episode lacks"
                )

    def last_mask(self, observation: Any, info: Any) -> bytes:
        """An environment need not have a mask once its episode is over."""
        if self.read_mask is None:
            return b""
        try:
            return self.flatten_mask(self.read_mask(observation, info))
        except Exception as error:
            notice(
                f"a truncated episode's last step has no action mask ({error}), so every action counts as legal there"
            )
            return bytes(sum(masks.choices(self.action_space)))

    def view(self, observation: Any, info: Any) -> bytes:
        """The observation's row, and then its mask."""
        row = self.encode(observation)
        if self.read_mask is None:
            return row
        return row + self.flatten_mask(self.read_mask(observation, info))


def checked(result: Any) -> Any:
    if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], dict)):
        raise Breach("reset() did not return (observation, info)\n  fix: return both, as Gymnasium expects")
    return result
