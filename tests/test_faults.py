"""Processes that die or freeze, and environments that hang or crash."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from harness import Folder, Process, train, until

# Long enough for a fault to land in the middle.
LONG = "--steps 800k --set checkpoint.every=200ms --set timeout.actor=2s --set timeout.learner=3s"
ENGINES = "--env tasks:Engine --env-arg 'port={index}' --env-arg sleep=0.001 --envs 6 --set rollout.length=8"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(LONG, out=str(tmp_path_factory.mktemp("unbroken"))).summary["weights_sha256"]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_role_is_restarted_and_the_weights_are_those_of_an_unbroken_run(unbroken, rank, how):
    process, run = Process(f"train {LONG} --out run", np=4), Folder().advances()
    victim = run.pid(rank)
    until(lambda: run.checkpoints)
    os.kill(victim, how)
    process.ends().says("restarting it")
    assert (run.summary["status"], run.summary["weights_sha256"]) == ("finished", unbroken)
    steps = [line["step"] for line in run.metrics]
    assert steps == sorted(set(steps)) and run.pid(rank) != victim


def test_a_killed_actors_python_environments_are_made_again_elsewhere():
    process, run = Process(f"train {ENGINES} --steps 10k --out run", np=3), Folder().advances()
    os.kill(run.pid(1), signal.SIGKILL)
    process.ends()
    assert run.summary["status"] == "finished" and run.summary["restarts"] >= 3 and "OSError" not in process.err


@pytest.mark.parametrize(
    ("how", "parts"),
    [
        ("raise", ["RuntimeError: the simulator broke", "Traceback"]),
        ("hang", ["hung for 1s (timeout.env_step)", "in step", "last output"]),
        ("segfault", ["SIGSEGV", "in step", "last output"]),
    ],
)
def test_a_faulty_environment_is_named_and_replaced(how, parts):
    options = "--env-arg 'index={index}' --envs 4 --steps 2k --set timeout.env_step=1s"
    run = train(f"--env tasks:Faulty --env-arg how={how} {options}", np=3)
    assert run.summary["status"] == "finished" and run.summary["restarts"] >= 1
    assert all(part in run.process.err for part in ["index 1,", "tasks.py", *parts]), run.process.err


def test_one_that_saves_its_state_gets_one_more_try_from_there_which_changes_no_weight():
    options = "--env games:BrittleCorridor-v0 --envs 4 --actors 1 --set rollout.length=16 --steps 384 --allow crashes"
    never, once, always = (train(f"{options} --env-arg how={how}", out=how) for how in ("never", "once", "always"))
    assert "SIGKILL; its group of environments goes on from its saved state" in once.process.err
    assert (once.summary["restarts"], once.summary["weights_sha256"]) == (0, never.summary["weights_sha256"])
    assert (always.summary["status"], always.summary["restarts"]) == ("finished", 4)


def test_one_that_keeps_failing_ends_the_run_and_its_traceback_is_shown_once():
    process = Process(
        "train --env tasks:Faulty --env-arg how=raise --env-arg always=true --env-arg 'index={index}' --out run", np=4
    )
    assert process.errs(1, "index 1,", "the simulator broke", "5 times").err.count("Traceback") == 1
    assert Folder().summary["status"] == "failed" and "the simulator broke" in Folder().summary["error"]


def test_a_slow_start_is_no_fault_and_the_wait_is_explained():
    timeouts = "--set timeout.env_step=1s --set timeout.actor=2s --set timeout.learner=2s"
    run = train(f"--env tasks:Engine --env-arg slow_reset=6 --envs 1 --steps 1 {timeouts}")
    assert run.summary["restarts"] == 0 and "warning" not in run.process.err
    assert "waiting for rank 1" in run.process.err


def test_a_run_whose_actors_keep_dying_fails_with_the_cause():
    Path("killer.py").write_text("import os, signal\nos.kill(os.getppid(), signal.SIGKILL)\n")
    Process("train --env killer.py:Env --out run", np=2).errs(1, "no actor is left", "SIGKILL")


@pytest.mark.parametrize(
    ("np", "how"), [(4, signal.SIGINT), (4, signal.SIGKILL), (None, signal.SIGINT), (None, signal.SIGKILL)]
)
def test_no_process_outlives_ctrl_c_or_a_kill(np, how):
    process, run = Process(f"train {ENGINES} --steps 1e9 --out run", np=np), Folder().advances()
    family = psutil.Process(process.popen.pid).children(recursive=True)
    assert sum(member.name() == "sleep" for member in family) == 6
    process.popen.send_signal(how)
    process.ends(130 if (np, how) == (None, signal.SIGINT) else None)

    def is_alive(member):
        try:
            return member.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(map(is_alive, family)))
    if (np, how) == (None, signal.SIGINT):
        assert run.summary["status"] == "stopped" and run.checkpoints
        assert Path("engines.log").read_text().count("closed") == 6
    assert not Process("status run").ends().out.startswith("running")


def test_one_that_fails_only_at_each_episodes_end_ends_the_run_too():
    Process(
        "train --env tasks:Scripted --env-arg length=40 --env-arg raises=true --envs 1 --set rollout.length=8"
    ).errs(1, "5 times")


def test_a_restarted_learner_that_cannot_go_on_fails_and_keeps_its_work():
    Path("mine.py").write_text("from tasks import Constant")
    process = Process("train --env mine.py:Constant --steps 1e9 --actors 1 --set checkpoint.every=100ms")
    run = Folder(until(lambda: list(Path().glob("runs/*")))[0])
    until(lambda: run.checkpoints)
    Path("mine.py").write_text("half typed")
    os.kill(run.pid(0), signal.SIGKILL)
    process.errs(1, "SyntaxError")
    assert run.checkpoints and run.summary["status"] == "failed"


def test_a_learner_killed_after_the_end_does_not_start_the_run_again():
    process, run = Process("train --env tasks:Scripted --env-arg closing=3 --envs 1 --steps 1 --out run"), Folder()
    until(lambda: run.summary["status"] == "finished")
    os.kill(run.pid(0), signal.SIGKILL)
    assert "resuming" not in process.ends().err and run.summary["status"] == "finished"


def test_a_hangup_saves_and_stops_unless_under_nohup():
    for before, status in [(["env", "--default-signal=HUP"], 128 + signal.SIGHUP), (["nohup"], 128 + signal.SIGTERM)]:
        process, run = Process("train --steps 1e9 --out run", before=before).says("parameters"), Folder().advances()
        process.popen.send_signal(signal.SIGHUP)
        if before == ["nohup"]:
            run.advances().advances()
            process.popen.terminate()
        assert process.ends(status) and run.summary["status"] == "stopped"
