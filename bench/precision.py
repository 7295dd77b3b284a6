"""Steps a second in bf16 and in f32, beside the release's. Arguments pick workloads by name."""

import sys
from collections.abc import Callable
from functools import partial

from measure import PRECISIONS, ROOT, TROUPE, in_turn, print_figures, settings, troupe
from speed import RUNS, options_for
from workloads import WORKLOADS


def rate(name: str, program: str, more: list[str]) -> float:
    return float(troupe(options_for(name) + more, program=program).summary["steps_per_s"])


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        builds: dict[str, Callable[[], float]] = {
            f"troupe in {own}": partial(rate, name, TROUPE, settings(train__precision=own)) for own in PRECISIONS
        }
        builds["the release"] = partial(rate, name, str(ROOT / "target/release-0.1/troupe"), [])
        print_figures(f"{name}, steps/s", in_turn(builds, RUNS), ",.0f")
