"""`train` and `evaluate`, which start the same program as the command does."""

from __future__ import annotations

import difflib
import functools
import inspect
import json
import os
import pathlib
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from ._errors import Refused
from ._program import Command, Message, ask
from ._ranks import ranks
from ._run import Run, in_callback, refresh_policy
from ._settings import config_text

Path = str | os.PathLike[str]
Environment = str | Callable[..., Any]
Callback = Callable[[Run, dict[str, Any]], object]


def flags(**given: object) -> list[str]:
    present = {
        name.replace("_", "-"): value for name, value in given.items() if value is not None and value is not False
    }
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in present.items()]


def path_of(given: Path) -> str:
    """No path may be taken for a flag."""
    if not isinstance(given, (str, os.PathLike)):
        raise Refused(f"{given!r:.100} is no path\n  fix: pass a Run, or the path of its folder or of a file")
    path = os.path.expanduser(given)
    refresh_policy(path)
    return f"./{path}" if path.startswith("-") else path


def check_keywords(function: Callable[..., Any], settings: dict[str, Any]) -> None:
    """The program suggests its own keys, and does not know the function's."""
    own = [name for name in inspect.signature(function).parameters if name not in ("env", "settings")]
    for key in settings:
        for close in difflib.get_close_matches(key, own, n=1, cutoff=0.8):
            raise Refused(f"there is no setting `{key}`\n  fix: did you mean `{close}`?")


def allow_flags(allow: str | Sequence[str]) -> list[str]:
    return [f"--allow={word}" for word in ([allow] if isinstance(allow, str) else allow)]


def wait_for(result: Awaitable[object]) -> object:
    """On a thread of its own, since a notebook's thread already has an event loop."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait() -> object:
        return await result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, wait()).result()


def check_callback(callback: Callback) -> None:
    if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
        raise Refused("`callback` has a `yield`, so calling it would run none of it\n  fix: use `return`")
    try:
        inspect.signature(callback).bind("run", "metrics")
    except TypeError as error:
        raise Refused(
            f"`callback` does not fit ({error})\n  fix: pass one function, which takes (run, metrics)"
        ) from None
    except ValueError:
        pass  # Some built-in functions tell no signature.


class Training(Command):
    def __init__(self, callback: Callback | None) -> None:
        super().__init__(self.call_back if callback else None)
        self.callback = callback
        self.raised: BaseException | None = None
        self.view: Run | None = None

    def call_back(self, message: Message) -> object:
        """One that raises stops the run, which is saved before the exception goes on. A resume calls it again."""
        assert self.callback and self.ending.folder
        run = self.view = self.view or Run(self.ending.folder)
        run.path = pathlib.Path(self.ending.folder)
        decisions = run._decisions = {"calls": [], "stops": False, "logs": []}
        run._line, run._ask_for_values = message["metrics"], functools.partial(self.ask_for_values, message["id"])
        run._is_python = message["is_python"]
        folder = os.path.realpath(run.path)
        in_callback[folder] = functools.partial(self.write_policy, message["id"])
        try:
            self.is_answering = True
            if self.raised is not None:
                return "interrupted"
            if inspect.isawaitable(result := self.callback(run, message["metrics"])):
                result = wait_for(result)
            decisions["stops"] = decisions["stops"] or result is False or result is np.False_
            return {"decided": decisions}
        except BaseException as error:
            self.raised = error
            return "interrupted"
        finally:
            self.is_answering = False
            run._decisions = None
            del in_callback[folder]


def train(
    env: Environment | None = None,
    *,
    config: Path | None = None,
    actors: int | None = None,
    callback: Callback | None = None,
    at: int | str | None = None,
    debug: bool = False,
    listen: str | None = None,
    token_file: Path | None = None,
    metrics_listen: str | None = None,
    **settings: Any,
) -> Run:
    """Trains until the run ends. An `out` that holds a run is resumed.

    Under `mpiexec` or `srun`, every rank calls this, takes a role, and gets the same `Run`.

    Args:
        env: Whatever `--env` takes, or a class, or any function that makes an environment.
        config: A TOML file of settings, which the keywords override.
        actors: How many local actors to start where there is no launcher. By default, one for each core.
        callback: Called as `callback(run, metrics)` after each update, or each `log.every`. The learner waits for it.
            If it returns False, the run stops.
        at: With `init_from`, the step of a policy that `save.every` kept.
        debug, listen, token_file, metrics_listen: As the command's flags.
        **settings: Any key of a config, such as `steps="1M"`. A table is a dict, as in `train={"lr": 3e-4}`.

    Raises:
        Refused: Nothing was trained.
        Failed: The run ended in an error.
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
    """
    world, training = ranks(), Training(callback)
    ending = training.ending
    try:
        check_keywords(train, settings)
        if callback is not None:
            check_callback(callback)
        if isinstance(source := settings.get("init_from"), (str, os.PathLike)):
            refresh_policy(os.path.expanduser(source))
        relay = [world.link.fileno()] if world.size > 1 else []
        greeting = {
            "settings": config_text({"env": env, **settings}) if world.rank == 0 else "",
            "ranks": [*relay, world.rank, world.size] if relay else None,
        }
        options = flags(
            python=sys.executable,
            actors=actors,
            at=at,
            debug=debug,
            listen=listen,
            token_file=token_file and path_of(token_file),
            metrics_listen=metrics_listen,
        )
        training.run(["train", *options, *([path_of(config)] if config else [])], greeting, relay)
        training.show(bytes(training.output))
    except BaseException as error:
        training.raised = error
    if training.raised is not None:
        ending.is_refusal = isinstance(training.raised, Refused)
        ending.error = str(training.raised) if ending.is_refusal else f"rank {world.rank} raised {training.raised!r}"
    ending = world.agree(ending)
    if training.raised is not None:
        raise training.raised
    ending.check()
    assert ending.folder
    return Run._at(ending.folder)


def evaluate(
    path: Path,
    episodes: int | None = None,
    *,
    env: Environment | None = None,
    at: int | str | None = None,
    opponent: Path | None = None,
    seed: int | None = None,
    sample: bool = False,
    video: Path | None = None,
    trust: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Plays a run's policy, a policy file or a checkpoint, and gives what `troupe eval --json` prints.

    Args:
        episodes: By default, the run's `eval.episodes`.
        env: Another environment than the run's own.
        at: The step of a policy that `save.every` kept.
        opponent: In a game of several agents, "random" or another run. The policy takes each seat in turn.
        seed: By default, one that gives other episodes than the run's evaluations did.
        sample: Sample actions as in training, instead of taking the most likely one.
        video: A .gif or .mp4 file for the first episode.
        trust: Let a policy file or a folder from elsewhere run whatever code it names.
        **settings: Such as `env_args`, which are added to the run's, `wrappers` and `allow`.
    """
    check_keywords(evaluate, settings)
    options = flags(json=True, python=sys.executable, episodes=episodes, seed=seed, sample=sample)
    options += flags(video=video and path_of(video), at=at, opponent=opponent and path_of(opponent), trust=trust)
    text = config_text({"env": env, **settings}, is_for_stored_run=True)
    result: dict[str, Any] = json.loads(ask(["eval", *options, path_of(path)], text))
    return result
