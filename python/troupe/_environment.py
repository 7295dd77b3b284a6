"""A run's environment in the caller's own process."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from ._errors import Refused
from ._host import scripts, sources
from ._host.channel import Breach, Unusable
from ._program import ask
from ._registry import restored
from ._settings import config_text
from ._training import allow_flags, flags, path_of


def make_env(
    path: str | os.PathLike[str], *, trust: bool = False, allow: str | Sequence[str] = (), **env_args: Any
) -> Any:
    """Makes one instance of a run's environment as it was trained: with its arguments, its wrappers and, with a
    curriculum, on its last level. A vector environment has one environment.

    Args:
        trust: Let a policy file or a folder from elsewhere run whatever code it names.
        allow: Refusals to waive, such as "changed-code".
        **env_args: Added to the run's, as in `render_mode="human"`.
    """
    import gymnasium

    from ._host.environments import instance, loading

    arguments = ["__describe-env", *flags(trust=trust), *allow_flags(allow), path_of(path)]
    lines = ask(arguments, config_text({"env_args": env_args}, is_for_stored_run=True)).splitlines()
    asked, keywords, made = map(json.loads, lines)
    request, directory = loading.Request(**asked), made["directory"] or os.getcwd()
    if made["is_built_in"]:
        return gymnasium.make(request.env, **env_args)
    request.env, *request.wrappers = (
        sources.from_directory(own, directory) for own in [request.env, *request.wrappers]
    )
    try:
        with sources.apart([directory, *scripts.folders(request.code)]) as modules, restored(gymnasium.registry):
            script = scripts.unpack(request.code)
            gymnasium.registry.update({spec.id: spec for spec in script.specs})
            factory = loading.Factory(request, script)
            env = factory(keywords["arguments"], keywords["wrappers"], 1, request.seed)
        found = sources.checksums("env", factory.roots_of(env, keywords), sources.own_modules(modules, directory))
        sources.refuse_changed(made["sources"], found, "the environment's")
        if call := made["call"]:
            instance.Hosted(env, request).call(call["method"], json.loads(call["arguments"]))
    except (Breach, Unusable) as error:
        raise Refused(str(error)) from None
    return env
