"""A run's files, under users' hands and on file systems that misbehave."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from harness import Folder, Process, evaluate, rewrite, train, until


def test_a_disk_that_is_full_for_a_moment_loses_nothing(mock):
    options = (
        "--env tasks:Constant --env-arg sleep=0.001 --envs 1 --set rollout.length=8 --steps 800 --set eval.every=1"
    )
    process, run = Process(f"train {options} --out run", env=mock(full=Path("full").absolute())), Folder().advances()
    Path("full").touch()
    process.says("best.safetensors")
    Path("full").unlink()
    process.ends()
    assert run.summary["status"] == "finished" and [line["update"] for line in run.metrics] == list(range(1, 101))
    assert evaluate("run/best.safetensors")["step"] == 800


def test_the_last_save_is_tried_again_too(mock):
    process, run = Process("train --steps 1e9 --out run", env=mock(full=Path("full").absolute())), Folder().advances()
    Path("full").touch()
    process.says("metrics are kept").popen.send_signal(signal.SIGUSR1)
    process.says("tried again")
    Path("full").unlink()
    process.ends(128 + signal.SIGUSR1)
    assert run.summary["status"] == "stopped" and run.metrics[-1]["step"] == evaluate(run.checkpoints[0])["step"]


def test_checkpoints_that_a_user_copied_are_neither_resumed_from_nor_removed():
    run = train("--steps 1k --set checkpoint.keep=1")
    names = ["update-best.ckpt", "update-1.ckpt", "update-999999999.ckpt", "update-notes.partial"]
    for name in names:
        shutil.copy(run.path / "checkpoints/update-000000001.ckpt", run.path / "checkpoints" / name)
    train("--steps 3k")
    assert "resuming from update 3" in train("--steps 5k").process.err
    assert sorted(os.listdir("run/checkpoints")) == sorted([*names, "update-000000005.ckpt"])


def test_damage_to_anything_that_acts_is_refused_unless_the_user_dropped_the_checksum():
    train("--env Pendulum-v1 --steps 1")

    def flip(tensors, _):
        tensors["normalizer.observations.mean"].view(np.uint8)[5] ^= 1

    for damage in [
        flip,
        lambda _, metadata: metadata.update(network=metadata["network"].replace("tanh", "relu")),
        lambda _, metadata: metadata.update(spaces=metadata["spaces"].replace("[2.0]", "[3.0]")),
    ]:
        rewrite("run/policy.safetensors", "damaged", damage)
        for command in [
            "eval damaged",
            "export damaged --onnx x",
            "train --env Pendulum-v1 --steps 1 --init-from damaged",
        ]:
            Process(command).errs(2, "damaged: its normaliser, spaces")
        rewrite("damaged", "edited", lambda _, metadata: metadata.pop("weights_sha256"))
        Process("export edited --onnx x").ends()


def test_a_repeat_of_a_stopped_runs_config_goes_to_its_end():
    assert train("--steps 200k --stop-after 1ms").summary["status"] == "stopped"
    again = train("run/config.toml", out="again")
    assert again.summary["status"] == "finished" and "stop_after" in again.process.err


def test_the_config_of_a_copied_folder_extends_the_copy():
    original = train("--steps 1k")
    before = original.contents()
    shutil.copytree("run", "copy")
    Process("train copy/config.toml --steps 3k").ends()
    assert Folder("copy").summary["updates"] == 3 and original.contents() == before


def test_a_run_that_starts_again_does_not_keep_the_last_attempts_best_policy():
    for pay in (90, 20):
        Path("pay").write_text(str(pay))
        shutil.rmtree("run/checkpoints", ignore_errors=True)
        Path("run/policy.safetensors").unlink(missing_ok=True)
        said = train("--env tasks:Scripted --envs 1 --steps 1 --set eval.every=1").process.err
    scores = []
    for name in ["best", "discarded-best"]:
        rewrite(f"run/{name}.safetensors", "x", lambda _, metadata: scores.append(metadata["eval_return_mean"]))
    assert scores == ["20", "90"] and "discarded-best" in said


def test_a_finished_runs_policy_is_restored_and_init_from_is_said_to_be_unused():
    train("--steps 1", out="other")
    train("--steps 1k --seed 1")
    before = evaluate("run")
    Path("run/policy.safetensors").unlink()
    Process("eval run").errs(2, "name the checkpoint run/checkpoints/update-000000001.ckpt")
    assert "restored" in train("").process.err and evaluate("run") == before
    assert "--init-from other is not used" in train("--steps 2k --init-from other").process.err


@pytest.mark.parametrize("local", [{"flock": 1}, {"flock": 1, "ranges": 1}])
def test_a_live_run_is_seen_from_a_host_that_its_locks_do_not_reach(mock, local):
    first, run, login = Process("train --steps 1e9 --out run"), Folder().advances(), mock(host="login", **local)
    assert Process("status run", env=login).ends().out.startswith("running")
    Process("train --steps 1 --out run", env=login).errs(2, "another run")
    first.popen.kill()
    first.ends(None)
    until(lambda: "killed" in Process("status run").ends().out)
    assert Process("status run", env=login).ends().out.startswith("running")
    os.utime(run.path / "summary.json", (0, time.time() - 60))
    assert "killed" in Process("status run", env=login).ends().out
    assert train("--steps 1", env=login).summary["status"] == "finished"


def test_a_file_system_that_cannot_sync_a_directory_will_do(mock):
    assert len(train("--steps 1", env=mock(fsync=1)).checkpoints) == 1


def test_a_tensorboard_that_is_already_reading_follows_a_resume():
    run = train("--steps 5k")
    train("--steps 9k")
    events = EventAccumulator("run", size_guidance={"tensors": 0})
    events.Reload()
    run.checkpoints[-1].unlink()
    for steps in ["12k --set train.lr=0.0001", "15k"]:
        train(f"--steps {steps}")
        events.Reload()
        found = [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors("train/learning_rate")]
        assert found == [(line["step"], pytest.approx(line["lr"])) for line in run.metrics]


def test_a_report_tells_hundreds_of_settings_apart():
    config = (train("--steps 1").path / "config.toml").read_text()
    for number in range(600):
        shutil.copytree("run", f"runs/{number}", ignore=shutil.ignore_patterns("checkpoints", "*.safetensors"))
        own = config.replace("lr = 0.002", f"lr = {number // 2}e-6").replace("seed = 0", f"seed = {number % 2}")
        Path(f"runs/{number}/config.toml").write_text(own)
    groups = json.loads(Process(f"report {' '.join(map(str, Path('runs').iterdir()))} --json").ends().out)["groups"]
    assert [(group["count"], list(group["settings"])) for group in groups] == [(2, ["train.lr"])] * 300
