"""Trains PettingZoo's games with their presets on three seeds, and prints their table in docs/learning.md.

Arguments pick rows by a part of their name. The rows left out keep their last results.
"""

import json
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from measure import OUT, ROOT, TROUPE, measure, settings, troupe

GAMES = 1000
BLANKED = f"{ROOT}/bench/blanked.py:Blanked"
# Each row's options, and what is counted of its evaluation. With none, the last training episodes count.
ROWS = {
    "simple_spread_v3": (["--env", "simple_spread_v3", "--steps", "1M"], None),
    "simple_speaker_listener_v4": (["--env", "simple_speaker_listener_v4"], "return_mean"),
    "the same, with the message blanked": (["--env", BLANKED, *settings(preset="speaker-listener")], "return_mean"),
    "tic-tac-toe, losses": (["--env", "classic/tictactoe-v3"], "losses"),
    "Connect Four, wins": (["--env", "classic/connect_four-v3"], "wins"),
}


def result(name: str, seed: int) -> tuple[float, float]:
    """A seed's score, and the seconds that its training took."""
    path = OUT / f"agents-{name}-{seed}.json"
    if not sys.argv[1:] or any(part in name for part in sys.argv[1:]):
        (options, counted), python, counts = ROWS[name], ["--python", sys.executable], list[float]()

        def evaluate(folder: str) -> None:
            if counted:
                against = ["--opponent", "random"] * (counted != "return_mean") + ["--episodes", str(GAMES), "--json"]
                counts.append(json.loads(measure([TROUPE, "eval", folder, *against, *python]).stdout)[counted])

        alone = ["--seed", str(seed), "--actors", "1", "--device", "cpu", *settings(train__threads=1)]
        run = troupe([*options, *alone, *python], [], then=evaluate)
        path.write_text(json.dumps([counts[0] if counted else run.summary["return_mean"], run.seconds]))
    score, seconds = json.loads(path.read_text()) if path.exists() else (math.nan, math.nan)
    return score, seconds


def main() -> None:
    OUT.mkdir(exist_ok=True)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    pending = [[pool.submit(result, name, seed) for seed in range(3)] for name in ROWS]
    scores, seconds = zip(*(zip(*(future.result() for future in row)) for row in pending))
    floors: list[Callable[[list[float]], bool]] = [
        lambda own: mean(own) >= -11.5,
        lambda own: not min(own) <= max(scores[2]),
        lambda own: True,
        lambda own: max(own) <= 0.01 * GAMES,
        lambda own: min(own) >= 0.95 * GAMES and max(seconds[4]) < 600,
    ]
    print("| task | mean | seeds 0, 1, 2 | seconds on one core | |\n|---|---|---|---|---|")
    verdicts = []
    for name, own, times, holds in zip(ROWS, scores, seconds, floors):
        verdicts.append("not run" if math.isnan(sum(own)) else "ok" if holds(own) else "MISSED")
        each = ", ".join(f"{score:.1f}" for score in own)
        print(f"| {name} | {mean(own):.1f} | {each} | {mean(times):.0f} | {verdicts[-1]} |")
    sys.exit("MISSED" in verdicts)


if __name__ == "__main__":
    main()
