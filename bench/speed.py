"""Runs each workload for troupe and for Stable-Baselines3 in turn, and prints the tables of docs/performance.md.

Arguments pick workloads: cartpole, halfcheetah, pong, solve.
"""

import os
import sys
from statistics import median

from measure import ROOT, Measured, measure, settings, troupe
from workloads import EPOCHS, MINIBATCHES, SOLVED, WORKLOADS

RUNS, SEEDS = 3, 5
# For each run, after its warm-up.
SECONDS = {"cartpole": 5, "halfcheetah": 5, "pong": 12}
PEER = [sys.executable, str(ROOT / "bench/peers/sb3.py")]


def spread(values: list[float], digits: int = 0) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def megabytes(runs: list[Measured]) -> str:
    return f"{max(max(run.memory) for run in runs) / 1e6:,.0f} MB"


def limit(name: str) -> float:
    """Steps a second if all cores did nothing but the arithmetic, and step any Python environment."""

    def ask(what: str) -> float:
        return float(measure([sys.executable, str(ROOT / "bench/limits.py"), what]).stdout)

    work = WORKLOADS[name]
    return len(os.sched_getaffinity(0)) / (
        work.flops / ask("matrix") + (0 if name == "cartpole" else 1 / ask(work.env))
    )


def throughput(name: str) -> str:
    work = WORKLOADS[name]
    options = [
        "--env",
        work.env,
        "--envs",
        str(work.envs),
        "--steps",
        "1e9",
        "--device",
        "cpu",
        "--python",
        sys.executable,
    ]
    options += settings(
        rollout__length=work.length, train__epochs=EPOCHS, train__minibatches=MINIBATCHES, normalize__advantages=True
    )
    if name != "pong":
        options += settings(network__hidden=[64, 64], network__activation="tanh")
    ours, theirs = [], []
    for _ in range(RUNS):
        ours.append(troupe([*options, "--stop-after", str(2 * SECONDS[name])]))
        theirs.append(measure([*PEER, name, str(SECONDS[name])]))
    rates, peer_rates = [run.summary["steps_per_s"] for run in ours], [float(run.stdout) for run in theirs]
    cells = [
        spread(rates),
        spread(peer_rates),
        f"{median(rates) / median(peer_rates):.1f}",
        megabytes(ours),
        megabytes(theirs),
    ]
    return " | ".join([*cells, f"{median(rates) / limit(name):.0%}"])


def solve() -> str:
    ours, theirs = [], []
    for seed in map(str, range(SEEDS)):
        ours.append(
            troupe(["--env", "CartPole-v1", "--seed", seed, "--stop-at-return", str(SOLVED), "--device", "cpu"])
        )
        theirs.append(measure([*PEER, "solve", seed]))
    outcomes = [run.summary["status"] for run in ours] + [run.stdout.strip() for run in theirs]
    assert set(outcomes) == {"solved"}, outcomes
    times, peer_times = [run.seconds for run in ours], [run.seconds for run in theirs]
    cells = [spread(times, 2) + " s", spread(peer_times, 1) + " s", f"{median(peer_times) / median(times):.0f}"]
    return " | ".join([*cells, megabytes(ours), megabytes(theirs), ""])


if __name__ == "__main__":
    print("| workload | troupe | Stable-Baselines3 | times as fast | troupe's memory | its memory | of the limit |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or [*WORKLOADS, "solve"]:
        print(f"| {name} | {solve() if name == 'solve' else throughput(name)} |", flush=True)
