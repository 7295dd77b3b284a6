"""Arguments for environments and wrappers, as a Python user types them."""

from pathlib import Path

import pytest

from harness import Process, train

TYPED = {
    "hard=False": False,
    "span=(1,9)": (1, 9),
    "rate=.5": 0.5,
    'config={"size": 3, "walls": [(0, None)]}': {"size": 3, "walls": [(0, None)]},
    "limit=None": None,
    "keys={1: 'a'}": {1: "a"},
    'word="False"': "False",
    "version=1-2": "1-2",
    "nested.size=3": {"size": 3},
}


def test_pythons_values_arrive_as_they_were_meant_through_a_resume_and_an_eval():
    expected = repr(dict(sorted((text.partition("=")[0].partition(".")[0], TYPED[text]) for text in TYPED)))
    flags = " ".join("--env-arg '{}'".format(text.replace("'", '"')) for text in TYPED)
    for command in [
        f"train --env quirks:Echo {flags} --steps 1 --envs 1 --out run",
        "train --steps 200 --out run",
        "eval run",
    ]:
        Process(command).ends()
        assert Path("arguments.txt").read_text() == expected
        Path("arguments.txt").unlink()


def test_a_wrapper_gets_the_array_that_its_signature_asks_for():
    wrapper = '{ name = "RescaleAction", min_action = [0.0], max_action = [4.0] }'
    typed = '{"name": "RescaleObservation", "min_obs": np.array([-1.]), "max_obs": np.array([1.])}'
    assert train(f"--env quirks:Throttle --set 'wrappers=[{wrapper}, {typed}]' --steps 1").summary["restarts"] == 0


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("quirks:FromGym", "def reset(self, *, seed=None, options=None)"),
        ("quirks:FromRllib", "--env-arg env_config.KEY=VALUE"),
        ("quirks:FromRllib --env-arg size=3", "--env-arg env_config.KEY=VALUE"),
        ("FrozenLake-v1 --env-arg slippery=false", "is_slippery"),
        ("""quirks:Coin --set 'wrappers=[{ name = "TimeLimit" }]'""", "add max_episode_steps = "),
    ],
)
def test_a_call_that_does_not_fit_its_signature_is_told_what_to_write(options, fix):
    for command in ("train", "check"):
        said = Process(f"{command} --env {options}").errs(2, fix).err
        assert said.count("TypeError") <= 1 and "Traceback" not in said
