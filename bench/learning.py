"""Trains each environment with its preset on three seeds, prints the table of docs/learning.md and draws its curves.

Arguments pick rows by a part of their name. The rows left out keep their last results.
"""

import json
import sys
from statistics import mean

import matplotlib.pyplot as plt

from measure import OUT, ROOT, troupe

# Environment, algorithm, steps, the least that is acceptable, and published PPO returns of CleanRL and RL Zoo.
ROWS: list[tuple[str, str, int, float, float | None, float | None]] = [
    ("CartPole-v1", "ppo", 500_000, 490, 490, 500),
    ("CartPole-v1", "appo", 500_000, 490, None, None),
    ("CartPole-v1", "impala", 500_000, 490, None, None),
    ("Acrobot-v1", "ppo", 500_000, -85, -86, -74),
    ("MountainCar-v0", "ppo", 1_000_000, -115, -200, -110),
    ("Pendulum-v1", "ppo", 300_000, -200, None, -172),
    ("LunarLander-v3", "ppo", 1_000_000, 240, None, 242),
    ("HalfCheetah-v5", "ppo", 1_000_000, 4000, 1443, 5819),
    ("Hopper-v5", "ppo", 1_000_000, 2300, 2383, 2410),
    ("Walker2d-v5", "ppo", 1_000_000, 2500, 2288, 3479),
    ("MiniGrid-DoorKey-5x5-v0", "ppo", 200_000, 0.9, None, 0.96),
]
Curve = list[tuple[int, float]]


def curves(env: str, algo: str, steps: int) -> list[Curve]:
    path = OUT / f"learning-{env}-{algo}.json"
    if not path.exists() or not sys.argv[1:] or any(part in f"{env} {algo}" for part in sys.argv[1:]):
        options = ["--env", env, "--algo", algo, "--steps", str(steps), "--python", sys.executable]
        runs = [troupe([*options, "--seed", str(seed)], launcher=[]).metrics for seed in range(3)]
        points = [
            [(line["step"], line["return_mean"]) for line in run if line["return_mean"] is not None] for run in runs
        ]
        path.write_text(json.dumps(points))
    found: list[Curve] = json.loads(path.read_text())
    return found


def main() -> None:
    OUT.mkdir(exist_ok=True)
    figure, axes = plt.subplots(3, 4, figsize=(13, 8), layout="constrained")
    print("| environment | steps | mean | seeds 0, 1, 2 | at least | |\n|---|---|---|---|---|---|")
    misses = 0
    for (env, algo, steps, least, *published), axis in zip(ROWS, axes.flat):
        runs, digits = curves(env, algo, steps), 2 if least == 0.9 else 0
        finals = [run[-1][1] for run in runs]
        misses += mean(finals) < least
        each, verdict = (
            ", ".join(f"{final:.{digits}f}" for final in finals),
            "ok" if mean(finals) >= least else "MISSED",
        )
        print(f"| {env}, {algo} | {steps:,} | {mean(finals):.{digits}f} | {each} | {least} | {verdict} |", flush=True)
        for seed, run in enumerate(runs):
            axis.plot(
                [step / 1e6 for step, _ in run], [y for _, y in run], "C0", lw=1, label=None if seed else "troupe"
            )
        for name, value, colour in zip(["CleanRL", "RL Zoo"], published, ["C1", "C2"]):
            if value is not None:
                axis.axhline(value, color=colour, ls="--", lw=1, label=name)
        axis.set(title=f"{env}, {algo.upper()}", xlabel="million steps")
    axes.flat[-1].axis("off")
    axes.flat[-1].legend(*axes.flat[0].get_legend_handles_labels(), loc="center", title="mean return of 100 episodes")
    figure.savefig(ROOT / "docs/learning.png", dpi=80)
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
