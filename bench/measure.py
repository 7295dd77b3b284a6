"""Running a trainer, and measuring it from outside."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
TROUPE = os.environ.get("TROUPE", str(ROOT / "target/release/troupe"))
OUT = ROOT / "bench/out"
MPI = ["mpiexec", "--allow-run-as-root", "--oversubscribe", "-np", "4"]


@dataclass
class Measured:
    seconds: float
    stdout: str
    # Bytes resident over all its processes, about four times a second.
    memory: list[int]
    summary: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)


def resident(root: Any) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def measure(command: list[str], deadline: float = 3600) -> Measured:
    # These make OpenBLAS ignore the CPU that it runs on.
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, memory = time.perf_counter(), []
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env)
        while process.poll() is None:
            if time.perf_counter() - began > deadline:
                process.terminate()
            memory.append(resident(process))
            for _ in range(25):
                if process.poll() is None:
                    time.sleep(0.01)
        seconds = time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} failed:\n{err.read()}")
        return Measured(seconds, out.read(), memory)


def troupe(options: list[str], launcher: list[str] = MPI, deadline: float = 3600) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        measured = measure([*launcher, TROUPE, "train", *options, "--out", folder], deadline)
        measured.summary = json.loads(Path(folder, "summary.json").read_text())
        measured.metrics = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return measured


def settings(**values: object) -> list[str]:
    """`--set` options, with `__` for the dot in a key."""
    return [
        part for key, value in values.items() for part in ("--set", f"{key.replace('__', '.')}={json.dumps(value)}")
    ]
