"""The policy that is loaded, exported or started from is the one that was trained."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import troupe
from harness import TINY, TINY_KEYWORDS, Process, evaluate, metadata, train

MODEL = """
import torch
from gain import GAIN

class Net(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        return GAIN * self.layer(x)
"""


def test_two_runs_in_one_process_each_play_with_their_own_code(script):
    for folder, gain in [("first", 1), ("second", -3)]:
        Path(folder).mkdir()
        Path(folder, "model.py").write_text(MODEL)
        Path(folder, "gain.py").write_text(f"GAIN = {gain}")
        train(f"{TINY} --set network.encoder=model:Net --set train.lr=0", cwd=folder)
    script(
        MODEL.replace("from gain import GAIN", "import pathlib, pytest")
        + f"""
def value(policy):
    return policy.value([1, 0, 1, 0])

loaded, values = [], []
for GAIN in [1, -3]:
    run = troupe.train(network={{"encoder": Net}}, train={{"lr": 0}}, **{TINY_KEYWORDS})
    loaded.append(troupe.load(run))
    values.append(value(loaded[-1]))
loaded += [troupe.load("first/run"), troupe.load("second/run")]
assert values[0] != values[1] and [value(policy) for policy in loaded] == 2 * values

pathlib.Path("first/gain.py").write_text("GAIN = 200")
with pytest.raises(troupe.Refused, match="gain.py"):
    troupe.load("first/run")
assert value(troupe.load("first/run", allow="changed-code")) != values[0]
"""
    ).ends()


def test_threads_that_share_a_policy_each_keep_their_own_memory(script):
    train(f"{TINY} --set network.memory=lstm")
    script("""
        import sys, numpy as np
        from concurrent.futures import ThreadPoolExecutor

        policy = troupe.load("run")
        sys.setswitchinterval(1e-6)

        def states(number):
            return {policy.predict(np.full(4, number))[1].tobytes() for _ in range(1500)}

        assert [len(own) for own in ThreadPoolExecutor(4).map(states, range(4))] == [1] * 4
        """).ends()


@pytest.mark.parametrize("wrapper", ['name="RescaleAction",min_action=-1.0,max_action=1.0', 'name="traps:Doubled"'])
def test_a_policy_is_not_handed_over_without_the_wrappers_that_change_its_values(wrapper):
    train(f"--env gymnasium:Pendulum-v1 --set 'wrappers=[{{{wrapper}}},{{name=\"traps:Shaped\"}}]' {TINY}")
    name = wrapper.split('"')[1].rpartition(":")[2]
    with pytest.raises(troupe.Refused, match=f"does not hold them: {name}\n.*wrapped=True"):
        troupe.load("run")
    Process("export run --onnx policy.onnx").errs(2, name, "--wrapped")
    Process("export run --onnx policy.onnx --wrapped").ends()
    listed = [metadata("run/policy.safetensors")["wrappers"], onnx.load("policy.onnx").metadata_props[0].value]
    assert [*map(json.loads, listed), troupe.load("run", wrapped=True).wrappers] == [[name]] * 3


def test_make_env_gives_the_environment_as_it_was_trained(script):
    script(f"""
        import gymnasium as gym, pytest, traps

        def make(pay):
            return gym.wrappers.TransformAction(traps.Plain(pay=pay), lambda action: 1 - action, None)

        run = troupe.train(make, env_args={{"pay": 4}}, wrappers=[traps.Shaped], **{TINY_KEYWORDS})
        with pytest.raises(troupe.Refused, match="TransformAction"):
            troupe.load(run)
        for env, reward in [(troupe.make_env(run), 5), (troupe.make_env(run, pay=9), 10)]:
            env.reset()
            assert env.step(0)[1] == reward
        assert troupe.make_env(troupe.train(**{TINY_KEYWORDS})).spec.id == "CartPole-v1"
        """).ends()


SAC = "--env Pendulum-v1 --algo sac --set network.hidden=[64,64] --set replay.batch=64"


@pytest.mark.parametrize(
    ("options", "steps", "source", "floor"),
    [
        (SAC, "12k", "first --steps 10k", -260),
        (SAC, "12k", "policy.safetensors --steps 32k", -260),
        ("--env CartPole-v1 --algo dqn", "100k", "first --steps 10k", 400),
    ],
)
def test_a_run_from_an_off_policy_policy_starts_as_good_as_it_was_and_stays_so(options, steps, source, floor):
    shutil.copy(train(f"{options} --steps {steps} --actors 1", "first").path / "policy.safetensors", ".")
    assert evaluate("first --episodes 20")["return_mean"] > floor
    run = train(f"{options} --init-from {source} --actors 1 --set eval.every=1k --set eval.episodes=20")
    assert min(line["eval_return_mean"] for line in run.metrics if "eval_return_mean" in line) > floor


def test_cloning_at_no_rate_leaves_the_policy_as_it_was():
    train("--env Pendulum-v1 --actors 1 --steps 2k --envs 4", "first")
    angles = np.linspace(0, 0.1, 64)
    seen = np.stack([np.cos(angles), np.sin(angles), angles], 1)
    np.savez("data.npz", observations=seen, actions=np.zeros((64, 1)))
    train("--env Pendulum-v1 --algo bc --data data.npz --init-from first --steps 20k --set train.lr=1e-12")
    np.testing.assert_allclose(*(troupe.load(run).predict(seen)[0] for run in ["first", "run"]), atol=1e-6)


def test_a_policy_that_had_masks_does_not_act_without_them():
    train(f"--env traps:Coupon {TINY}")
    policy = troupe.load("run")
    with pytest.raises(ValueError, match="action masks from env.action_masks, and got none"):
        policy.predict([1.0])
    assert policy.predict([1.0], action_masks=[True, False])[0] == 0
