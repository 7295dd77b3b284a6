"""What the parts of the GPU check share: running troupe in a scratch folder, within the command's time."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KIT, WORK = Path(__file__).resolve().parent, tempfile.TemporaryDirectory()
ALONE, UNDER_MPI = [KIT / "troupe"], ["mpiexec", "-np", "4", KIT / "troupe"]
# With this, all is small enough for the test double, and PyTorch runs on the CPU.
IS_QUICK = "--quick" in sys.argv
END = time.monotonic() + 560
os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", OMPI_MCA_rmaps_base_oversubscribe="1")
os.environ["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), f"{KIT}/packages", str(KIT)]))


class Note(Exception):
    """What a part has to say that is neither a pass nor a failure."""


def need(tool):
    if not shutil.which(tool):
        raise Note(f"not run, as there is no {tool}")


def run(command, timeout=90, **env):
    options = {"env": {**os.environ, **env}, "cwd": WORK.name, "capture_output": True, "text": True}
    done = subprocess.run(command, timeout=max(1, min(timeout, END - time.monotonic())), **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def doctor(**env):
    return json.loads(run([*ALONE, "doctor", "--json", "--python", sys.executable], **env).stdout)


def command(name, options, program=ALONE):
    device = [] if "--place" in options or "--device" in options else ["--device", "cuda"]
    return [*program, "train", *device, "--python", sys.executable, "--out", name, *options.split()]


def read(name, file):
    text = Path(WORK.name, name, file).read_text()
    return [json.loads(line) for line in text.splitlines()] if file.endswith("l") else json.loads(text)


def train(name, options, program=ALONE, **env):
    said = run(command(name, options, program), **env).stderr
    return read(name, "summary.json"), read(name, "metrics.jsonl"), said
