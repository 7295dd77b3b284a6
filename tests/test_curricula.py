"""Curricula, evaluation's own environment, environments that save their state, kept policies and sums of `info`."""

import os
import signal
from pathlib import Path

import pytest

import troupe
from harness import QUICK, Folder, Process, evaluate, train, until

LEVELS = (
    "--set curriculum.call=set_length --set curriculum.levels=[1,2,3,4,5,6] --set curriculum.metric=info.is_success "
    "--set curriculum.threshold=0.95 --set rollout.length=32 --set train.epochs=4 --set train.lr=0.003"
)


def test_a_curriculum_moves_on_only_by_episodes_of_its_level_and_is_evaluated_on_the_last():
    options = f"{LEVELS} --set log.every=1 --set eval.every=2k --stop-at-return 0.95 --lag 2"
    run = train(f"--env games:Corridor-v0 --env-arg 'log={{index}}.log' {options}")
    levels = [line["level"] for line in run.metrics]
    assert levels == sorted(levels) and (levels[-1], run.summary["status"], run.summary["level"]) == (5, "solved", 5)
    # Two rollouts were under way, and a third is the first on the new level.
    assert all(levels.count(level) >= 3 for level in range(1, 5))
    lengths = [int(line.split()[1]) for line in Path("0.log").read_text().splitlines()]
    assert lengths[0] == 12 and lengths[1:] == sorted(lengths[1:]) and set(lengths[1:]) == {1, 2, 3, 4, 5, 6}
    evaluated = [line for line in run.metrics if "eval_return_mean" in line]
    assert evaluated[0]["info"]["is_success"] > 0.5 > evaluated[0]["eval_info"]["is_success"]
    assert evaluate("run")["lengths"] == [6] * 10 and evaluate("run --env-arg length=2")["lengths"] == [2] * 10
    assert "success rate 100.0%" in Process("eval run").ends().out and "level 5" in run.process.out


def test_a_saved_environment_with_a_curriculum_ends_as_an_unbroken_run_after_a_kill_and_another_np():
    options = f"--env games:SavedCorridor-v0 --env-arg slips=0.2 {LEVELS} --steps 80k --lag 1 --set log.sum=cost"
    options += " --set checkpoint.every=50ms --set network.memory=gru --set network.memory_size=8"
    unbroken = train(f"{options} --actors 1", out="unbroken")
    process, run = Process(f"train {options} --out run", np=4), Folder()
    until(lambda: run.checkpoints and run.metrics and run.metrics[-1]["level"] >= 2)
    process.popen.kill()
    os.kill(run.pid(0), signal.SIGKILL)
    process.ends(None)
    assert run.summary["steps"] < 80_000 and "resuming from" in train(options, np=2).process.err
    for key in ("weights_sha256", "episodes", "level", "restarts"):
        assert run.summary[key] == unbroken.summary[key]
    assert run.metrics[-1]["info"] == unbroken.metrics[-1]["info"]
    assert run.metrics[-1]["info"]["cost.time"] == run.metrics[-1]["length_mean"]


def test_a_resume_with_other_levels_plays_those():
    options = f"--env games:Corridor-v0 {LEVELS} --actors 1 --set curriculum.threshold=0.1"
    assert train(f"{options} --set curriculum.levels=[1,2] --steps 3k").summary["level"] == 1
    run = train(f"{options} --set curriculum.levels=[3] --steps 12k")
    assert run.summary["level"] == 0 and run.metrics[-1]["length_mean"] >= 3 and "set_length(3)" in run.process.err


def test_a_missing_method_or_metric_is_named_early_and_the_corrected_command_goes_on():
    command = f"train --env games:Corridor-v0 {LEVELS} --actors 1 --steps 5k --out run"
    Process(f"{command} --set curriculum.call=set_lenght").errs(1, "did you mean `set_length`")
    assert Folder().summary["steps"] == 0
    Process(f"{command} --set curriculum.metric=info.success").errs(1, "`info.success`", "info.is_success")
    assert Folder().summary["steps"] <= 1024
    Process(command).ends()
    assert Folder().summary["level"] > 0


def test_evaluation_has_its_own_arguments_and_wrappers_and_a_mistake_in_them_is_refused_at_once():
    limit = "--set 'eval.wrappers=[{name=\"TimeLimit\", max_episode_steps=7}]'"
    options = f"--env games:Corridor --env-arg length=1 --steps 2k {QUICK} --set eval.every=1k {limit}"
    run = train(f"{options} --set eval.env_args.length=30")
    assert (run.summary["return_mean"], run.summary["eval_return_mean"], run.summary["eval_success_rate"]) == (1, 0, 0)
    assert evaluate("run")["lengths"] == [7] * 10 and evaluate("run --env-arg length=1")["return_mean"] == 1
    Process(f"train {options} --steps 1e9 --set eval.every=1e8 --set eval.env_args.size=3").errs(
        2, "eval.env_args", "size"
    )


def test_a_state_that_cannot_be_kept_is_named():
    Path("hoard.py").write_text(
        "from games import SavedCorridor, Corridor\n"
        "class Large(SavedCorridor):\n    def state_dict(self): return bytes(2_000_000)\n"
        "class Half(Corridor):\n    def state_dict(self): return 0\n"
    )
    assert "over the limit of 1 MB" in train("--env hoard.py:Large --actors 1 --steps 1", "large").process.err
    assert "no load_state_dict()" in train("--env hoard.py:Half --actors 1 --steps 1", "half").process.err


def test_kept_policies_are_picked_by_step_everywhere():
    options = "--set train.lr_schedule=constant --set save.every=5k --set log.every=5k"
    run, short = train(f"--steps 21k {options}"), train(f"--steps 10k {options}", out="short")
    assert [int(own.stem[5:]) for own in sorted(run.path.glob("saved/*"))] == [5120, 10240, 15360, 20480]
    assert [line["step"] for line in run.metrics] == [5120, 10240, 15360, 20480, 21504]
    assert (
        evaluate("run --at 10k")["returns"]
        == evaluate("short")["returns"]
        == troupe.evaluate("run", at=10240)["returns"]
    )
    assert troupe.load("run", at="10k").value([0.0] * 4) == troupe.load("short").value([0.0] * 4)
    first, second = (train(f"--steps 1 --init-from {own}", out=own[0]) for own in ("run --at 1e4", short.path.name))
    assert first.summary["weights_sha256"] == second.summary["weights_sha256"]
    Process("export run --at 12k --onnx x.onnx").errs(2, "10240 or 15360")
    Process("eval r --at 1").errs(2, "save.every")


def test_a_pattern_that_sums_nothing_is_named_and_a_script_sets_all_of_this(script):
    process = script(
        """
        run = troupe.train(
            "games:Corridor-v0", steps="4k", actors=1, out="run", log={"sum": ["cost.*", "speed"]},
            curriculum={"call": "set_length", "levels": range(1, 3), "threshold": 0.5, "episodes": 10},
            eval={"every": "2k", "env_args": {"length": 1, "log": None}},
        )
        print(run.summary["level"], run.summary["eval_success_rate"])
        """
    ).ends()
    assert process.out == "1 1.0\n" and "'speed'" in process.err and "'cost.*'" not in process.err
    assert Folder().metrics[-1]["info"]["cost.time"] == pytest.approx(Folder().metrics[-1]["length_mean"])
