"""Messages name the real cause, and no setting is ignored or misread in silence."""

import re
from pathlib import Path

import pytest

from harness import ROOT, TROUPE, Process, train


def test_each_name_in_the_migration_table_leads_to_its_setting():
    rows = [line.split("|")[1:4] for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line[:3] == "| `"]
    for *theirs, ours in rows:
        for name in re.findall(r"`([a-z_]+)`", "".join(theirs)):
            said = Process(f"train --set {name}=1").errs(2).err
            assert any(f"`{key}`" in said.partition("fix:")[2] for key in re.findall(r"`([a-z_.]+)`", ours)), said
    assert len(rows) > 10


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ("--set network.channels=first", '`network.channels` = "first" has no effect'),
        ("--set network.memory_size=8", "`network.memory` is none"),
        ("--set network.log_std_init=0", "no action is continuous"),
        ("--set train.gpu_memory=1GB", "the learner is on the CPU"),
        ("--set rollout.isolate=true", "not a Python one"),
        ("--set max_lag=3", "`lag` is not `free`"),
        ("--algo impala --set train.clip=0.1", "IMPALA does not read it"),
    ],
)
def test_a_setting_that_may_not_do_what_was_meant_gets_a_notice(options, notice):
    assert train(f"--steps 1 {options}", np=2).process.err.count(notice) == 1


def test_a_plain_run_and_its_repeat_get_no_warning():
    assert "warning" not in train("--steps 1").process.err + train("run/config.toml", out="again").process.err


def test_a_small_return_keeps_its_digits():
    run = train("--env quirks:Pennies --steps 1 --actors 1")
    others = [Process(command).ends().out for command in ["status run", "eval run", "report run --html page"]]
    for shown in [run.process.out, *others, Path("page").read_text(), Process("check --env quirks:Pennies").ends().out]:
        assert re.search(r"0\.000+[1-9]\d\d", shown), shown


def test_what_keeps_python_from_starting_is_named():
    Process("train --env FrozenLake-v1", env={"TMPDIR": "/nowhere"}).errs(2, "/nowhere", "TMPDIR")
    many = "train --env FrozenLake-v1 --set rollout.isolate=true --actors 1 --envs 20"
    assert "--python" not in Process(many, before=["prlimit", "--nofile=48"]).errs(2, "ulimit -n").err


def test_a_seed_that_is_too_large_says_so():
    Process(f"train --seed {2**63}").errs(2, "too large", str(2**63 - 1))


@pytest.mark.parametrize(
    "command", ["train --init-from no", "train --env no.py:X", "train --device cuda:9", "learner --out /proc/x"]
)
def test_a_process_with_no_launcher_does_not_call_itself_a_rank(command):
    assert "rank" not in Process(command + " --listen 127.0.0.1:0").errs(2).err.partition("error: ")[2]


def test_a_result_that_cannot_be_written_is_a_failure():
    train("--steps 1")
    commands = [
        "eval run --json",
        "eval run",
        "status run",
        "report run --json",
        "doctor --json",
        "export run --onnx x",
    ]
    for command in [*commands, "check --env CartPole-v1", "--version", "train --steps 1", "train --steps 1 --out run"]:
        Process(f"-c '{TROUPE} {command} >/dev/full'", program="sh").errs(1, "No space left")
