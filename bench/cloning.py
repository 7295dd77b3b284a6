"""Clones trained policies from 25 episodes each, and measures cloning's memory. It prints docs/learning.md's table."""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np

import troupe as package
from measure import TROUPE, measure, troupe

EPISODES, JUDGED = 25, 100
# The last one's episodes are written by Minari's own collector.
EXPERTS = {"CartPole-v1": "100k", "Hopper-v5": "400k", "LunarLander-v3": "600k"}
PYTHON = ["--python", sys.executable]


def command(*words: str) -> str:
    return measure([TROUPE, *words, *PYTHON]).stdout


def score(run: str) -> float:
    return float(json.loads(command("eval", run, "--episodes", str(JUDGED), "--json"))["return_mean"])


def play(env: Any, act: Any, episodes: int) -> float:
    total = 0.0
    for seed in range(episodes):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, is_over = total + reward, terminated or truncated
    return total / episodes


def demonstrate(name: str) -> str:
    if name != list(EXPERTS)[-1]:
        command("record", f"expert-{name}", "--episodes", str(EPISODES), "--out", f"{name}.npz")
        return f"{name}.npz"
    policy, env = package.load(f"expert-{name}"), minari.DataCollector(gymnasium.make(name))
    play(env, lambda observation: policy.predict(observation)[0], EPISODES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return str(env.create_dataset("bench/expert-v0").id)


def share(name: str) -> float:
    """Of the expert's score, counted from random play's."""
    command("train", "--env", name, "--steps", EXPERTS[name], "--out", f"expert-{name}")
    command("train", "--algo", "bc", "--data", demonstrate(name), "--env", name, "--out", f"clone-{name}")
    env = gymnasium.make(name)
    env.action_space.seed(0)
    random = play(env, lambda _: env.action_space.sample(), JUDGED)
    expert, clone = score(f"expert-{name}"), score(f"clone-{name}")
    reached = (clone - random) / (expert - random)
    print(f"| {name} | {random:.0f} | {expert:.0f} | {clone:.0f} | {reached:.0%} |", flush=True)
    return reached


def memory() -> float:
    """The peak, in bytes, while cloning 4 GB of frames."""
    rows = 142_000
    frames = np.lib.format.open_memmap("frames.npy", "w+", np.uint8, (rows, 4, 84, 84))
    for block in np.array_split(frames, 200):
        block[:] = np.frombuffer(os.urandom(block.size), np.uint8).reshape(block.shape)
    np.savez("frames", observations=frames, actions=np.arange(rows) % 6, episode_ends=np.arange(1000, rows + 1, 1000))
    del frames, block
    Path("frames.npy").unlink()
    run = troupe(["--algo", "bc", "--data", "frames.npz", "--env", "ALE/Pong-v5", "--steps", "150k", *PYTHON], [])
    print(f"\nCloning {Path('frames.npz').stat().st_size / 1e9:.1f} GB of frames takes {max(run.memory) / 1e6:.0f} MB.")
    return max(run.memory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MINARI_DATASETS_PATH"] = f"{folder}/minari"
        print("| environment | random play | expert | clone | share |\n|---|---|---|---|---|")
        sys.exit(any([*(share(name) < 0.9 for name in EXPERTS), memory() > 1e9]))
