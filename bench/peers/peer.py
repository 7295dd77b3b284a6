"""What the peers' scripts share. Each is run as `SCRIPT WORKLOAD SETUP SECONDS`, or as `SCRIPT solve SETUP SEED`.

Its last line of output is steps a second, or for `solve` whether it did.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from statistics import mean
from typing import Any

from workloads import SAC_BATCH, SOLVED, WORKLOADS

NAME, SETUP, NUMBER = sys.argv[1], sys.argv[2], int(sys.argv[3])
CORES = len(os.sched_getaffinity(0))
# RL Zoo's tuned settings for CartPole-v1. Its rate and clip range fall to 0 over `steps`.
ZOO: dict[str, Any] = {
    "envs": 8,
    "length": 32,
    "epochs": 20,
    "lr": 1e-3,
    "gamma": 0.98,
    "lambda": 0.8,
    "steps": 150_000,
}


def print_rate(update: Callable[[], object], steps: int) -> None:
    """After one update to warm up, each of which takes that many `steps`."""
    update()
    began, updates = time.perf_counter(), 0
    while time.perf_counter() - began < NUMBER:
        update()
        updates += 1
    print(updates * steps / (time.perf_counter() - began))


def print_sac_rate(sac: Any) -> None:
    """Takes the class of Stable-Baselines3, or one with its arguments."""
    from stable_baselines3.common.env_util import make_vec_env

    work = WORKLOADS["sac"]
    schedule = {"train_freq": work.length, "gradient_steps": work.batch, "learning_starts": 0}
    model = sac("MlpPolicy", make_vec_env(work.env, work.envs), batch_size=SAC_BATCH, device="cpu", **schedule)
    print_rate(lambda: model.learn(work.batch, reset_num_timesteps=False), work.batch)


def is_solved(returns: Iterable[float]) -> bool:
    last = deque(returns, 100)
    return len(last) == 100 and mean(map(float, last)) >= SOLVED


def print_solved(returns: Iterable[float]) -> None:
    print("solved" if is_solved(returns) else "unsolved")


def gymnasium_env(name: str) -> Any:
    """One instance, which gives four frames of 84 × 84 if it is a game."""
    import gymnasium
    from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

    if not name.startswith("ALE/"):
        return gymnasium.make(name, disable_env_checker=True)
    import ale_py  # noqa: F401

    game = gymnasium.make(name, frameskip=1, obs_type="grayscale", disable_env_checker=True)
    return FrameStackObservation(AtariPreprocessing(game), 4)
