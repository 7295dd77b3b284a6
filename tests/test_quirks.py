"""Environments that Gymnasium allows, and that could be trained wrongly without a word."""

import shutil
from pathlib import Path

import pytest

from harness import QUICK, ROOT, Folder, Process, evaluate, train


def learn(env, **options):
    return train(f"--env quirks:{env} {QUICK} --steps 40k --stop-at-return 5.7", **options)


def test_a_modules_own_name_wins_over_gymnasiums_unless_it_registered_it():
    assert "Discrete(2)" in Process("check --env quirks:Acrobot").ends().out
    Path("mine.py").write_text(
        "import gymnasium\nfrom quirks import Acrobot\ngymnasium.register('Acrobot-v7', Acrobot, max_episode_steps=2)"
    )
    assert train("--env mine:Acrobot --steps 1 --actors 1").metrics[-1]["length_mean"] == 2


@pytest.mark.parametrize("env", ["OnOneTable", "InTheClass", "OutsidePython"])
def test_check_finds_state_that_instances_share(env):
    Process(f"check --env quirks:{env}").errs(1, "share state", "rollout.isolate")


def test_train_names_shared_state_and_isolating_cures_it():
    for env, name in [("OnOneTable", "quirks.TABLE['side']"), ("InTheClass", "InTheClass.side")]:
        said = train(f"--env quirks:{env} --steps 1", out=env, np=3).process.err
        assert said.count("rollout.isolate") == 1 and name in said
    assert "do not disturb" in Process("check --env quirks:OnOneTable --set rollout.isolate=true").ends().out
    assert "warning" not in learn("Coin").process.err


def test_an_environment_that_can_be_made_once_in_a_process_is_told_to_isolate():
    Path("levels").mkdir()
    Process("check --env quirks:Wanders").errs(1, "levels", "rollout.isolate")
    Process("train --env quirks:Wanders --actors 1").errs(1, "levels", "rollout.isolate")
    assert train("--env quirks:Wanders --envs 2 --steps 1 --set rollout.isolate=true").summary["restarts"] == 0
    assert "isolate" not in Process("train --env quirks:Wanders --envs 64", cwd="levels").errs(2, "levels").err


@pytest.mark.parametrize("env", ["MaskInside", "MaskProperty", "MaskInSingular"])
def test_a_mask_is_obeyed_wherever_it_is_kept(env):
    run = train(f"--env quirks:{env} --steps 1 --actors 1")
    assert run.metrics[-1]["info"]["illegal"] == 0 and "masked" in run.process.err


@pytest.mark.parametrize(("env", "cause"), [("MaskComesLate", "first reset() did not"), ("MaskOfAnotherSize", "has 5")])
def test_a_mask_that_cannot_be_obeyed_is_named(env, cause):
    Process(f"train --env quirks:{env} --steps 1", np=3).errs(2, cause, "rollout.masks")
    Process(f"check --env quirks:{env}").errs(2, cause, "rollout.masks")


@pytest.mark.parametrize(
    ("space", "mask", "cause"),
    [
        ("dict", "{ a = [1, 1, 1, 1], b = [1, 1] }", "4 entries for action.a"),
        ("dict", "{ a = [1, 1], c = [1, 1, 1, 1] }", "the key 'c'"),
        ("tuple", "[[1, 1, 1], [1, 1]]", "3 entries for action.0"),
        ("multi", "[[1, 1, 1], [1, 1]]", "3 + 2 entries"),
    ],
)
def test_each_part_of_a_nested_mask_must_fit_its_own_part_of_the_action(space, mask, cause):
    Process(f"check --env quirks:MaskParts --env-arg space={space} --env-arg 'mask={mask}'").errs(2, cause)


@pytest.mark.parametrize(
    "options",
    [
        "--set network.channels=last",
        "--env-arg dtype=bool --set 'network.convolutions=[[8, 3, 1]]'",
        "--env-arg high=inf --env-arg ink=4000 --env-arg dtype=float64 --set network.channels=last",
        "--env-arg low=-2 --env-arg high=2 --env-arg ink=-2 --env-arg dtype=int8 --set network.channels=last",
    ],
)
def test_settings_for_images_make_an_image_of_any_dtype(options):
    run = train(f"--env quirks:Drawn {options} {QUICK} --set train.lr=0.002 --steps 100k --stop-at-return 5.7")
    assert run.summary["status"] == "solved" and "10 × 10 image with 2 channels" in run.process.err
    assert evaluate("run")["return_mean"] > 5


def test_a_picture_that_is_flattened_says_so():
    assert "set network.channels" in train("--env quirks:Drawn --steps 1 --actors 1").process.err


def test_spaces_are_read_after_the_first_reset():
    assert "action Discrete(3)" in train("--env quirks:SizedByItsLevel --steps 1 --actors 1").process.err


def test_a_feature_in_tiny_units_is_learned_from_and_played_by():
    run = learn("Scaled --env-arg unit=1e-10")
    assert (
        run.summary["status"] == "solved" and "warning" not in run.process.err and evaluate("run")["return_mean"] == 6
    )


def test_a_feature_that_the_network_cannot_see_is_named():
    options = "--env-arg unit=1e-10 --set normalize.observations=false"
    assert "warning: observation.gauge[1] varies" in train(f"--env quirks:Scaled {options} --steps 1").process.err


def test_all_numbers_of_an_info_are_kept():
    run = train("--env quirks:Chatty --steps 1", np=3)
    line = run.metrics[-1]
    assert line["info"] == {"boxed": 7, "cost.deep.er": 3, "cost.fuel": 2.5, "fell": pytest.approx(0.25, abs=0.13)}
    assert run.process.err.count("info['odds']") == 1


@pytest.mark.parametrize("has_init", [True, False])
def test_a_file_with_relative_imports_loads_as_part_of_its_package(has_init):
    Path("src/pack/games").mkdir(parents=True)
    Path("src/pack/base.py").write_text("from quirks import Coin")
    Path("src/pack/games/one.py").write_text("from ..base import Coin\nclass Game(Coin): pass")
    for folder in ["src/pack", "src/pack/games"] if has_init else []:
        Path(folder, "__init__.py").touch()
    assert train("--env src/pack/games/one.py:Game --steps 1 --actors 1").summary["status"] == "finished"


@pytest.mark.parametrize(("options", "cause"), [("", "2 GB"), ("--set rollout.length=2", "parameters")])
def test_a_vast_observation_is_refused_before_a_second_instance_is_made(options, cause):
    Process(f"train --env quirks:Vast --actors 1 {options}").errs(2, cause)
    assert Path("made.txt").read_text() == "."


@pytest.mark.parametrize(("name", "worth"), [("first-rules", 3), ("format-2", 1)])
def test_a_stored_run_is_read_by_the_rules_that_it_began_with(name, worth):
    """`worth` counts the arguments that reached it as text. The first was stored by release 0.1."""
    shutil.copytree(ROOT / "tests/fixtures" / name, "run")
    stored = Folder().summary
    assert evaluate("run")["return_mean"] == 6 * worth
    again = train(f"--env quirks:Everything --env-arg hard=False --env-arg a.b=None --steps {stored['steps'] + 1}")
    assert again.summary["updates"] == stored["updates"] + 1 and again.summary["return_mean"] > 5 * worth
    assert ("masked" in again.process.err, "without the mask" in again.process.err) == (worth == 1, worth > 1)
    assert evaluate("run")["return_mean"] == 6 * worth
