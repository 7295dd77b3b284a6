"""Measures memory, many actors, large messages and scaling. Arguments pick measurements by name."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import harmonic_mean, median

import psutil

from measure import ROOT, TROUPE, Measured, busy_host, settings, troupe

CARTPOLE = ["--envs", "256", *settings(rollout__length=32, train__epochs=4, train__minibatches=4)]
SLEEPY = ["--env", f"{ROOT}/bench/sleepy.py:Sleepy", "--algo", "appo", *settings(rollout__length=64, rollout__group=1)]


def growth(run: Measured) -> str:
    """From the second tenth of the run, when buffers have been made, to the last."""
    tenth = len(run.memory) // 10
    early, late = max(run.memory[tenth : 2 * tenth]), max(run.memory[-tenth:])
    updates = run.summary["updates"]
    return f"{early / 1e6:.0f} MB early and {late / 1e6:.0f} MB late ({late / early - 1:+.1%}), over {updates} updates"


def long_run() -> str:
    return "20M steps, 40 times CartPole's usual: " + growth(
        troupe([*CARTPOLE, "--steps", "20M", *settings(checkpoint__every="2s")])
    )


def slow_learner() -> str:
    options = ["--env", "troupe/Frames", "--algo", "appo", "--steps", "1e9", "--stop-after", "20s", "--envs", "8"]
    runs = {
        lag: troupe([*options, "--lag", lag, *settings(rollout__length=16, train__epochs=8)]) for lag in ("2", "free")
    }
    return "; ".join(
        f"lag {lag}, learner busy {1 - run.summary['learner_wait']:.0%}: {growth(run)}" for lag, run in runs.items()
    )


def many_actors() -> str:
    options = [*CARTPOLE, "--envs", "1000", "--steps", "2M", *settings(rollout__group=1)]
    many, one = (troupe([*options, "--actors", count], launcher=[]) for count in ("1000", "1"))
    assert len(many.summary["actors"]) == 1000 and many.summary["weights_sha256"] == one.summary["weights_sha256"]
    began, rate = many.metrics[0]["seconds"], many.summary["steps_per_s"]
    settled = many.metrics[len(many.metrics) // 5]["seconds"]
    training = [size for when, size in zip(many.looks, many.memory) if when > settled]
    return (
        f"1,000 actors start in {began:.0f} s, and give one actor's weights at {rate:,.0f} steps/s; "
        f"{training[0] / 1e6:,.0f} MB grow by {max(training) / training[0] - 1:.1%}"
    )


def large_model() -> str:
    run = troupe(
        [
            "--envs",
            "3",
            "--steps",
            "48",
            *settings(network__hidden=[3600, 3600], rollout__length=4, train__epochs=1, train__minibatches=1),
        ]
    )
    return f"104 MB of weights, 4 updates, to {len(run.summary['actors'])} actors: {run.seconds:.1f} s"


def large_rollout() -> str:
    small = settings(network__convolutions=[[4, 8, 8]], network__hidden=[8], train__epochs=1)
    run = troupe(["--env", "troupe/Frames", "--envs", "144", "--steps", str(4 * 144 * 128), *small])
    return f"4 rollouts of {144 * 129 * 4 * 84 * 84 / 1e6:.0f} MB of stacked frames: {run.seconds:.1f} s"


def actors(count: int = 32) -> str:
    options = [*SLEEPY, "--lag", "1", "--python", sys.executable]
    one, many = (
        troupe([*options, "--envs", str(n), "--actors", str(n), "--steps", str(20 * 64 * n)], launcher=[])
        for n in (1, count)
    )
    slow, fast = one.summary["steps_per_s"], many.summary["steps_per_s"]
    return f"5 ms a step at lag 1: {slow:.0f} steps/s with one actor, {fast:,.0f} with {count}: {fast / slow:.1f}×"


def busy_actors() -> str:
    with busy_host():
        return actors(16)


def served(sleeps: list[float]) -> float:
    """Steps a second at a free lag, with a service actor for each sleep."""
    count = str(len(sleeps))
    with tempfile.TemporaryDirectory() as out:
        options = [*SLEEPY, "--lag", "free", "--envs", count, "--actors", count, "--steps", "20k", "--out", out]
        learner = subprocess.Popen(
            [TROUPE, "learner", *options, "--listen", "127.0.0.1:0"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while not Path(out, "placement.json").exists() and learner.poll() is None:
            time.sleep(0.05)
        join = [
            TROUPE,
            "actor",
            "--learner",
            json.loads(Path(out, "placement.json").read_text())["address"],
            "--python",
            sys.executable,
        ]
        started = [psutil.Popen(["env", f"SLEEP={sleep}", *join], stderr=subprocess.DEVNULL) for sleep in sleeps]
        assert [process.wait(300) for process in [learner, *started]] == [0] * (len(sleeps) + 1)
        return float(json.loads(Path(out, "summary.json").read_text())["steps_per_s"])


def straggler() -> str:
    alone, joined = served([0.005] * 7), served([0.005] * 7 + [0.05])
    return f"7 actors give {alone:,.0f} steps/s, and {joined:,.0f} with a tenfold slower eighth: {joined / alone:.0%}"


def cost_per_step() -> str:
    def rate(*more: str) -> float:
        return median(float(troupe([*CARTPOLE, "--steps", "3M", *more]).summary["steps_per_s"]) for _ in range(3))

    usual, wide, long = rate(), rate("--envs", "2560"), rate(*settings(rollout__length=320))
    return f"{usual / wide - 1:+.0%} at ten times the environments, {usual / long - 1:+.0%} at ten times the length"


def tenfold(options: list[str], usual: list[str], large: list[str]) -> str:
    small, big = (troupe([*options, "--actors", "1", "--python", sys.executable, *own], []) for own in (usual, large))
    slower, more = small.summary["steps_per_s"] / big.summary["steps_per_s"], max(big.memory) - max(small.memory)
    return f"a step takes {slower:.2f} times as long, and {max(small.memory) / 1e6:.0f} MB grow by {more / 1e6:.0f}"


def replay_size() -> str:
    options = ["--algo", "dqn", "--steps", "1.5M", "--envs", "32", *settings(replay__ratio=0.03)]
    return tenfold(options, settings(replay__size="100k"), settings(replay__size="1M"))


def agents() -> str:
    options = ["--env", f"{ROOT}/bench/crowd.py:Crowd", "--steps", "16k", "--envs", "4"]
    return tenfold(options, ["--env-arg", "agents=10"], ["--env-arg", "agents=100"])


def pool() -> str:
    options = ["--env", "classic/tictactoe-v3", "--steps", "100k"]
    options += settings(rollout__length=8, self_play__every=512, eval__every=0)
    return tenfold(options, settings(self_play__pool=10), settings(self_play__pool=100))


def full_replay() -> str:
    """Pong, with few gradient steps so that the buffer turns over as fast as it can."""

    def filled(size: int, steps: int, every: str) -> Measured:
        replay = settings(replay__size=size, replay__start=1000, replay__ratio=0.001, checkpoint__every=every)
        options = ["--env", "ALE/Pong-v5", "--algo", "dqn", "--steps", str(steps), "--actors", "1"]
        return troupe([*options, "--python", sys.executable, *replay], launcher=[])

    def rate(run: Measured) -> float:
        return harmonic_mean(float(line["steps_per_s"]) for line in run.metrics if line["step"] > 100_000)

    tiny, saved, unsaved = filled(2000, 10_000, "1h"), filled(100_000, 200_000, "10s"), filled(100_000, 200_000, "1h")
    tenth = len(saved.memory) // 10
    full, late = max(saved.memory[6 * tenth : 7 * tenth]), max(saved.memory[-tenth:])
    return (
        f"100,000 transitions add {(max(saved.memory) - max(tiny.memory)) / 1e6:.0f} MB to 2,000; "
        f"{full / 1e6:.0f} MB once full and {late / 1e6:.0f} MB at the end; "
        f"{rate(saved):,.0f} steps/s with a checkpoint every 10 s, and {rate(unsaved):,.0f} with none"
    )


ALL: list[Callable[[], str]] = [
    long_run,
    slow_learner,
    many_actors,
    large_model,
    large_rollout,
    actors,
    busy_actors,
    straggler,
    cost_per_step,
    replay_size,
    agents,
    pool,
    full_replay,
]

if __name__ == "__main__":
    for measurement in ALL:
        if not sys.argv[1:] or measurement.__name__ in sys.argv[1:]:
            print(f"{measurement.__name__}: {measurement()}", flush=True)
