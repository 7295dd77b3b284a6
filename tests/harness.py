"""Starting troupe, and reading what it leaves."""

import json
import os
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parent.parent
TROUPE = os.environ.get("TROUPE", str(ROOT / "target/release/troupe"))
MPI_ALLOW = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# No test times anything: this only keeps a hang from stalling the rest.
DEADLINE = 300
# For tasks that a few thousand steps can teach.
QUICK = "--actors 1 --set rollout.length=16 --set train.epochs=4 --set train.minibatches=2 --set train.lr=0.005"

# One small update.
TINY = "--actors 1 --envs 2 --steps 16 --set rollout.length=8"
TINY_KEYWORDS = dict(actors=1, envs=2, steps=16, rollout={"length": 8})

# For tasks whose values are known.
EXACT = f"{QUICK} --steps 25k --set train.gamma=0.5 --set train.lr=0.02 --set network.hidden=16"


class Process:
    def __init__(self, arguments, np=None, env=None, before=(), program=TROUPE, cwd=None):
        launcher = ["mpiexec", "-np", str(np)] if np else []
        self.streams = [tempfile.TemporaryFile("a+"), tempfile.TemporaryFile("a+")]
        self.popen = subprocess.Popen(
            [*launcher, *before, program, *shlex.split(arguments)],
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self.streams[0],
            stderr=self.streams[1],
        )

    def read(self, stream):
        return os.pread(self.streams[stream].fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def out(self):
        return self.read(0)

    @property
    def err(self):
        return self.read(1)

    def ends(self, status=0):
        """Waits for it. A status of None accepts any."""
        try:
            self.popen.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            raise AssertionError(f"it hangs:\n{self.err}") from None
        assert status in (None, self.popen.returncode), f"exit {self.popen.returncode}:\n{self.err}"
        return self

    def says(self, text, times=1):
        until(lambda: self.err.count(text) >= times or self.popen.poll() is not None)
        assert self.err.count(text) >= times, self.err
        return self

    def errs(self, status, *parts):
        """It ends with exactly one error, which holds each of `parts`."""
        self.ends(status)
        assert self.err.count("error: ") == 1 and "panicked" not in self.err, self.err
        for part in parts:
            assert part in self.err[self.err.index("error: ") :], self.err
        return self


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, "what was waited for never came"
        time.sleep(0.02)
    return value


class Folder:
    def __init__(self, path="run"):
        self.path = Path(path)

    def json(self, name):
        until((self.path / name).exists)
        return json.loads((self.path / name).read_text())

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def ranks(self):
        return self.json("placement.json")["ranks"]

    @property
    def address(self):
        return self.json("placement.json")["address"]

    @property
    def metrics(self):
        path = self.path / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def checkpoints(self):
        return sorted(self.path.glob("checkpoints/*.ckpt"))

    def advances(self):
        """Waits for an update beyond those that it has now."""
        before = max((line["update"] for line in self.metrics), default=0)
        until(lambda: any(line["update"] > before for line in self.metrics[-1:]))
        return self

    def pid(self, rank):
        return until(lambda: self.ranks[rank]["pid"])

    def contents(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}


def train(arguments, out="run", **options):
    """Trains to the end, and gives the folder with the process as `process`."""
    folder = Folder(out)
    folder.process = Process(f"train {arguments} --out {shlex.quote(out)}", **options).ends()
    return folder


def evaluate(arguments, **options):
    return json.loads(Process(f"eval {arguments} --json", **options).ends().out)


def report(arguments):
    return json.loads(Process(f"report {arguments} --json").ends().out)


def metadata(path):
    with safe_open(path, "numpy") as policy:
        return policy.metadata()


def rewrite(source, target, change):
    """Saves a policy file again, after `change(tensors, metadata)`."""
    with safe_open(source, "numpy") as policy:
        tensors, metadata = {name: policy.get_tensor(name) for name in policy.keys()}, policy.metadata()
    change(tensors, metadata)
    save_file(tensors, target, metadata)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
