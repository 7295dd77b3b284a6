"""The chart of docs/performance.md."""

import math
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    """A panel for each workload, with a bar to each trainer's median and a line over its range."""
    figure, axes = plt.subplots(4, 2, figsize=(11, 12), layout="constrained")
    for (name, result), axis in zip(results.items(), axes.flat):
        for trainer, runs in result["runs"].items():
            figures = [value for value, _ in runs]
            middle, finite = median(figures), [value for value in figures if math.isfinite(value)]
            if math.isfinite(middle):
                axis.barh(trainer, middle, color="C0" if trainer.startswith("troupe") else "0.7")
                axis.plot([min(finite), max(finite)], [trainer] * 2, "k", lw=1)
                axis.text(max(finite), trainer, f" {middle:,.{1 if name == 'solve' else 0}f}", va="center")
        if "limit" in result:
            axis.axvline(result["limit"], color="C3", ls="--", lw=1, label="the cores' limit")
            axis.legend(loc="lower right", framealpha=1)
        axis.set_title(f"{name}: {'seconds, less is better' if name == 'solve' else 'steps a second'}", loc="left")
        axis.locator_params("x", nbins=5)
        axis.margins(x=0.12)
        axis.invert_yaxis()
        axis.spines[["top", "right"]].set_visible(False)
    for axis in axes.flat[len(results) :]:
        axis.axis("off")
    figure.savefig(path, dpi=85)
