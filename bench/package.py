"""The Python package beside Stable-Baselines3: its import, `predict`, and `pong` with that library's own NatureCNN."""

import os
import sys
import timeit
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from stable_baselines3 import PPO

import troupe
from measure import measure, settings
from measure import troupe as command
from speed import SECONDS, options_for, peer

RUNS = 3


def import_seconds(modules: str) -> float:
    timed = f"import time; began = time.perf_counter(); import {modules}; print(time.perf_counter() - began)"
    return median(float(measure([sys.executable, "-c", timed]).stdout) for _ in range(7))


def predict() -> None:
    with TemporaryDirectory() as folder:
        ours = troupe.load(troupe.train("CartPole-v1", steps=1, out=folder))
    theirs, observation = PPO("MlpPolicy", "CartPole-v1", device="cpu"), np.zeros(4, np.float32)
    calls = [lambda: ours.predict(observation), lambda: theirs.predict(observation, deterministic=True)]
    own, other = np.median([[timeit.timeit(call, number=1000) * 1e3 for call in calls] for _ in range(9)], 0)
    print(f"predict: {own:.1f} µs, and Stable-Baselines3's {other:.1f} µs, which is {other / own:.1f} times as long")


def pong() -> None:
    cores = len(os.sched_getaffinity(0))
    encoder = settings(network__encoder="stable_baselines3.common.torch_layers:NatureCNN", network__hidden=[])
    options = [*options_for("pong"), *encoder, "--stop-after", "40s", "--actors", "1", *settings(rollout__group=8)]
    rates = [
        (
            command(options, launcher=[]).summary["steps_per_s"],
            float(peer("Stable-Baselines3", "pong", "all", SECONDS["pong"]).stdout.split()[-1]),
        )
        for _ in range(RUNS)
    ]
    own, other = np.median(rates, 0)
    print(f"pong with NatureCNN on {cores} cores: {own:.0f} steps/s, and Stable-Baselines3's {other:.0f} ({rates})")


if __name__ == "__main__":
    print(f"import troupe: {import_seconds('numpy, troupe') - import_seconds('numpy'):.3f} s beyond NumPy's")
    predict()
    pong()
