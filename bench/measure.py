"""Running a trainer, and measuring it from outside."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
TROUPE = os.environ.get("TROUPE", str(ROOT / "target/release/troupe"))
OUT = ROOT / "bench/out"
PRECISIONS = ["bf16", "f32"] if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else ["f32"]
MPI = ["mpiexec", "--allow-run-as-root", "--oversubscribe", "-np", "4"]


@dataclass
class Measured:
    seconds: float
    stdout: str
    # Bytes resident over all its processes, about once a second.
    memory: list[int]
    # When each of those looks began.
    looks: list[float]
    summary: dict[str, Any] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)


def look(root: Any) -> int:
    """The bytes resident in its processes."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError):
                total += process.memory_info().rss
    return total


def measure(command: list[str], deadline: float = 3600) -> Measured:
    # These make OpenBLAS ignore the CPU that it runs on.
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began, memory, looks = time.perf_counter(), list[int](), list[float]()
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env)
        exited = os.pidfd_open(process.pid)
        # Each look takes a core from the trainer, so they soon become rare.
        while not select.select([exited], [], [], min(1, 0.25 * (1 + len(memory))))[0]:
            if time.perf_counter() - began > deadline:
                process.terminate()
            looks.append(time.perf_counter() - began)
            memory.append(look(process))
        seconds = time.perf_counter() - began
        os.close(exited)
        out.seek(0)
        err.seek(0)
        if process.wait() != 0:
            raise SystemExit(f"{' '.join(command)} failed:\n{err.read()}")
        return Measured(seconds, out.read(), memory or [0], looks)


def troupe(
    options: list[str],
    launcher: list[str] = MPI,
    deadline: float = 3600,
    then: Callable[[str], object] = str,
    program: str = TROUPE,
) -> Measured:
    """`then` is given the run's folder, before that is removed."""
    with tempfile.TemporaryDirectory() as folder:
        measured = measure([*launcher, program, "train", *options, "--out", folder], deadline)
        measured.summary = json.loads(Path(folder, "summary.json").read_text())
        measured.metrics = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        then(folder)
    return measured


def in_turn(trainers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each one's figures. Every other round goes backwards, so that none always follows the same one."""
    figures: dict[str, list[float]] = {name: [] for name in trainers}
    for number in range(rounds):
        for name in list(trainers)[:: (-1) ** number]:
            figures[name].append(trainers[name]())
    return figures


def print_figures(title: str, figures: dict[str, list[float]], form: str) -> None:
    print(f"\n| {title} | median | range |\n|---|---|---|")
    for name, own in figures.items():
        print(f"| {name} | {median(own):{form}} | {min(own):{form}}–{max(own):{form}} |", flush=True)


@contextlib.contextmanager
def busy_host() -> Iterator[None]:
    """Someone else's process, which never sleeps."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def settings(**values: object) -> list[str]:
    """`--set` options, with `__` for the dot in a key."""
    return [
        part for key, value in values.items() for part in ("--set", f"{key.replace('__', '.')}={json.dumps(value)}")
    ]
