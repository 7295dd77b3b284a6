"""`make test-release`: the first release's own binary beside this one."""

import pytest

from harness import ROOT, Folder, Process, evaluate, train

RELEASE = str(ROOT / "target/first-release/troupe")
FRAMES = "--env troupe/Frames --envs 2 --steps 48 --set rollout.length=8 --set network.hidden=8"


@pytest.mark.parametrize("options", ["--stop-at-return 400 --set train.graphs=false", FRAMES])
def test_its_actor_trains_under_this_learner(options):
    learner = Process(f"learner {options} --listen 127.0.0.1:0 --out run")
    Process(f"actor --learner {Folder().address}", program=RELEASE).ends()
    learner.ends()
    assert Folder().summary["status"] == ("finished" if options == FRAMES else "solved")


@pytest.mark.parametrize("options", ["--stop-at-return 400", FRAMES])
def test_its_learner_trains_on_this_actor(options):
    learner = Process(f"learner {options} --listen 127.0.0.1:0 --out run", program=RELEASE)
    Process(f"actor --learner {Folder().address}").ends()
    learner.ends()
    assert Folder().summary["status"] == ("finished" if options == FRAMES else "solved")


def test_it_plays_a_policy_that_this_one_has_trained():
    train("--stop-at-return 475")
    assert evaluate("run", program=RELEASE)["return_mean"] > 450
