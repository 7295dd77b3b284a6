"""What one core can do at best: the f32 FLOP/s for `matrix`, or the steps/s for an environment's ID."""

import importlib
import os
import sys
import time
from collections.abc import Callable

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium
import numpy as np


def rate(work: Callable[[], object]) -> float:
    """Calls a second, in the best of three seconds."""
    best = 0.0
    for _ in range(3):
        began, calls = time.perf_counter(), 0
        while time.perf_counter() - began < 1:
            work()
            calls += 1
        best = max(best, calls / (time.perf_counter() - began))
    return best


def stepping(name: str) -> float:
    random = np.random.default_rng(0)
    if name.startswith("ALE/"):
        from ale_py.vector_env import AtariVectorEnv

        games = AtariVectorEnv(name[4:-3].lower(), num_envs=8, num_threads=1)
        games.reset()
        return 8 * rate(lambda: games.step(random.integers(6, size=8)))
    source, _, name = name.rpartition(":")
    if source == "envpool":
        import envpool

        pool = envpool.make_gymnasium(name, num_envs=256, num_threads=1)
        pool.reset()
        return 256 * rate(lambda: pool.step(random.integers(2, size=256)))
    if source == "mpe2":
        game = importlib.import_module(f"mpe2.{name}").parallel_env()
        game.reset(seed=0)
        moves = [{agent: game.action_space(agent).sample() for agent in game.agents} for _ in range(100)]
        return 100 * rate(lambda: [game.reset() for own in moves if game.step(own) and not game.agents])
    env = gymnasium.make(name, disable_env_checker=True)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(100)]
    return 100 * rate(lambda: [env.reset() for action in actions if any(env.step(action)[2:4])])


if __name__ == "__main__":
    square = np.ones((1024, 1024), np.float32)
    print(2 * 1024**3 * rate(lambda: square @ square) if sys.argv[1] == "matrix" else stepping(sys.argv[1]))
