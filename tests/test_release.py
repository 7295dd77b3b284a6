"""What the first release stored, and programs written against it. `make test-release` runs its binary too."""

import hashlib
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import tomllib
from safetensors import safe_open

from harness import ROOT, Folder, Process, evaluate, train

RELEASE = ROOT / "tests/fixtures/first-release"


def keys(config):
    return {(name, key) for name, value in config.items() for key in (value if isinstance(value, dict) else [""])}


def test_a_run_that_it_stopped_half_way_evaluates_exports_and_resumes():
    shutil.copytree(RELEASE / "stopped", "run")
    stopped = Folder().summary
    theirs = Folder(RELEASE).json("eval.json")
    assert evaluate("run --episodes 5 --seed 1")["returns"] == pytest.approx(theirs["returns"], rel=1e-3)

    Process("export run --onnx ours.onnx").ends()
    random = np.random.default_rng(0)
    inputs = {"observation": random.normal(size=(9, 3)).astype("f4"), "state_in": random.random((9, 8), "f4")}
    ours, theirs = (
        onnxruntime.InferenceSession(path).run(None, inputs) for path in ["ours.onnx", RELEASE / "policy.onnx"]
    )
    np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), atol=1e-5)

    run = train("", np=3)
    assert stopped["status"] == "stopped" and f"resuming from update {stopped['updates']}," in run.process.err
    assert (run.summary["status"], run.summary["restarts"]) == ("finished", 0)
    assert re.findall(r"changed (\S+):", run.process.err) == ["stop_after"]
    after = next(line for line in run.metrics if line["update"] == stopped["updates"] + 1)
    assert after["lag_mean"] == 2 and after["explained_variance"] > 0.95
    # It had levelled off near -190, from an untrained policy's -1,200.
    assert min(line["return_mean"] for line in run.metrics if line["update"] > stopped["updates"]) > -260


def test_its_python_actor_and_its_proto_train_under_this_learner():
    learner = Process("learner --stop-at-return 150 --set train.precision=f32 --listen 127.0.0.1:0 --out run")
    Process(f"'{RELEASE}/examples/actor.py' {Folder().address}", program=sys.executable).ends()
    assert learner.ends().out.startswith("solved")


def test_a_policy_of_a_run_that_uses_nothing_new_has_only_the_keys_that_it_reads():
    with safe_open(train("--steps 1").path / "policy.safetensors", "numpy") as policy:
        ours = tomllib.loads(policy.metadata()["config"])
    assert keys(ours) == keys(tomllib.loads((RELEASE / "stopped/config.toml").read_text()))


@pytest.mark.parametrize(("name", "start"), [("corridor.rs", "a7f01902cc6e9b31"), ("residual.rs", "82de407886117fe7")])
def test_the_rust_examples_that_the_other_tests_build_are_its_own(name, start):
    assert hashlib.sha256((ROOT / "examples" / name).read_bytes()).hexdigest().startswith(start)
