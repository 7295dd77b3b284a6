"""troupe, a distributed reinforcement-learning trainer.

>>> run = troupe.train("CartPole-v1", stop_at_return=475)
>>> action, _ = troupe.load(run.path).predict(observation)
"""

import importlib
import sys

from ._environment import make_env
from ._errors import Failed, Refused
from ._policy import Policy, load
from ._run import Run
from ._training import evaluate, train

__all__ = ["Failed", "Policy", "Refused", "Run", "evaluate", "load", "make_env", "train"]


def __getattr__(name: str) -> type:
    """The wrapper `Atari` imports Gymnasium, so it waits until it is asked for."""
    if name != "Atari":
        raise AttributeError(f"module 'troupe' has no attribute {name!r}")
    host = "_troupe_host" if "_troupe_host" in sys.modules else "troupe._host"
    wrapper: type = importlib.import_module(host).Atari
    return wrapper
