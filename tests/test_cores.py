"""More actors than cores."""

import os
import signal
from pathlib import Path

import psutil

from harness import Folder, Process, train, until

ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
HOPPER = "--env Hopper-v5 --envs 4 --set rollout.length=32 --set train.epochs=1 --set train.minibatches=1"


def test_a_simulator_gets_one_actor_a_core_unless_told_and_the_weights_are_the_same():
    usual = train(f"{HOPPER} --steps 512", out="usual", np=3, before=ONE_CORE)
    told = train(f"{HOPPER} --steps 512 --set rollout.oversubscribe=True", out="told", np=3, before=ONE_CORE)
    assert [len(run.summary["actors"]) for run in (usual, told)] == [1, 2]
    assert "1 of 2 actors work" in usual.process.err and "stand by" not in told.process.err
    assert usual.summary["weights_sha256"] == told.summary["weights_sha256"]


def test_a_users_own_environment_gets_every_actor_until_a_resume_says_otherwise():
    own = "--env tasks:Engine --env-arg 'port={index}' --env-arg sleep=0.002 --envs 4 --set rollout.length=8 --actors 2"
    first = train(f"{own} --steps 640", before=ONE_CORE).summary
    assert len(first["actors"]) == 2 and "rollout.oversubscribe=false" in first["bottleneck"]
    resumed = train(f"{own} --steps 1280 --set rollout.oversubscribe=false", before=ONE_CORE).summary
    assert sorted(actor["steps"] for actor in resumed["actors"]) == [320, 960]


def test_an_actor_that_stands_by_takes_over_from_a_killed_one_which_leaves_no_zombie():
    process = Process(f"train {HOPPER} --steps 1e9 --actors 2 --out run", before=ONE_CORE)
    run = Folder().advances()
    (name,) = [actor["name"] for actor in until(lambda: run.summary["actors"])]
    (rank,) = [rank for rank in (1, 2) if name.startswith(f"rank {rank} ")]
    os.kill(run.pid(rank), signal.SIGKILL)
    until(lambda: len(run.summary["actors"]) == 2)
    process.says("restarting it")
    assert psutil.STATUS_ZOMBIE not in [child.status() for child in psutil.Process(process.popen.pid).children()]
    process.popen.terminate()
    process.ends(None)


def test_mujocos_profiler_is_off():
    Path("timed.py").write_text(
        "import gymnasium\n"
        "class Timed(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        *rest, info = self.env.step(action)\n"
        "        timer = self.unwrapped.data.timer[0]\n"
        "        return *rest, {'seconds': timer.duration, 'calls': timer.number}\n"
        "def make():\n"
        "    return Timed(gymnasium.make('Hopper-v5'))\n"
    )
    info = train("--env timed.py:make --envs 2 --actors 1 --steps 256").metrics[-1]["info"]
    assert info["seconds"] == 0 and info["calls"] > 0
