"""`troupe.load`: its actions beside those of `to_torch`, the ONNX file and `troupe eval`."""

import copy
import pickle

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import tasks
import troupe
from harness import Process

SMALL = {
    "steps": 256,
    "envs": 4,
    "actors": 1,
    "rollout": {"length": 16},
    "train": {"lr": 0.02, "epochs": 2, "minibatches": 2},
}


def named(value, path=()):
    if not isinstance(value, (dict, tuple)):
        return {".".join(path): value.numpy(force=True) if isinstance(value, torch.Tensor) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, inner in items for name, leaf in named(inner, (*path, str(key))).items()}


def agree(run, rows=20, has_value=True):
    """Holds `predict`, one by one and as a batch, `to_torch` and the ONNX file to each other."""
    policy = troupe.load(run.path)
    Process(f"export {run.path} --onnx policy.onnx").ends()
    session, space, random = (
        onnxruntime.InferenceSession("policy.onnx"),
        policy.observation_space,
        np.random.default_rng(0),
    )
    space.seed(0)
    singles = [space.sample() for _ in range(rows)]
    batch = concatenate(space, singles, create_empty_array(space, rows))
    inputs = {name or "observation": value for name, value in named(batch).items()}
    widths = {port.name: port.shape[-1] for port in session.get_inputs()}
    state = masks = None
    if "state_in" in widths:
        state = inputs["state_in"] = random.normal(size=(rows, widths["state_in"])).astype("f4")
    if "action_mask" in widths:
        masks = inputs["action_mask"] = (random.random((rows, widths["action_mask"])) < 0.5) | (
            np.arange(widths["action_mask"]) % 2 == 0
        )
    expected = dict(zip([port.name for port in session.get_outputs()], session.run(None, inputs)))

    def check(action, after, row=slice(None)):
        found = {f"action.{name}".rstrip("."): value for name, value in named(action).items()}
        assert found.keys() | ({"state_out"} if after is not None else set()) == expected.keys()
        for name, value in found.items():
            assert (value.dtype, value.shape) == (expected[name].dtype, expected[name][row].shape)
            np.testing.assert_allclose(value, expected[name][row], atol=1e-5, rtol=1e-5)
        if after is not None:
            np.testing.assert_allclose(named(after)[""].squeeze(), expected["state_out"][row], atol=1e-5)

    check(*policy.predict(batch, state, action_masks=masks))
    check(
        *policy.predict(
            singles[3], None if state is None else state[3], action_masks=None if masks is None else masks[3]
        ),
        3,
    )
    module = copy.deepcopy(policy.to_torch())
    result = module(batch, state, masks)
    check(*(result if state is not None else (result, None)))
    if has_value:
        values = policy.value(batch, state, action_masks=masks)
        np.testing.assert_allclose(module.value(batch, state, masks).detach(), values, atol=1e-5, rtol=1e-5)
    else:
        with pytest.raises(ValueError, match="critics"):
            policy.value(batch, state)
    return policy


@pytest.mark.parametrize(
    ("observation", "action", "network"),
    [
        ("box", "bounded", {}),
        ("list", "unbounded", {"memory": "gru"}),
        ("discrete", "multidiscrete", {"activation": "relu"}),
        ("multidiscrete", "multibinary", {"hidden": []}),
        ("multibinary", "integers", {"shared": True}),
        ("last", "discrete", {}),
        ("first", "bounded", {"memory": "lstm"}),
        ("nested", "mixed", {}),
    ],
)
def test_predict_to_torch_and_onnx_agree(observation, action, network):
    env = tasks.Sides(observation, action)
    policy = agree(
        troupe.train(tasks.Sides, env_args={"observation": observation, "action": action}, network=network, **SMALL)
    )
    assert policy.observation_space == env.observation_space and policy.action_space == env.action_space
    assert all(env.action_space.contains(policy.predict(env.reset()[0], deterministic=own)[0]) for own in (True, False))


def test_stable_baselines3_evaluates_a_loaded_policy_and_values_are_in_the_environments_rewards():
    policy = pickle.loads(pickle.dumps(troupe.load(troupe.train("CartPole-v1", steps="200k"))))
    assert evaluate_policy(policy, make_vec_env("CartPole-v1", 2, seed=0), 4)[0] > 475
    assert policy.value(gymnasium.make("CartPole-v1").reset(seed=0)[0]) == pytest.approx(1 / (1 - 0.99), rel=0.15)


def test_samples_follow_the_probabilities_and_masks_and_an_episodes_start_clears_memory():
    policy = agree(
        troupe.train(tasks.Masked, env_args={"source": "info", "delay": 1}, network={"memory": "lstm"}, **SMALL)
    )
    mask, seen = [1, 1, 1, 1, 0, 1, 0, 0], np.float32([1])
    np.random.seed(0)
    drawn = policy.predict([seen] * 20_000, deterministic=False, action_masks=[mask] * 20_000)[0]["side"]
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=6) / 20_000, policy.probabilities(seen, action_masks=mask)[2:], atol=0.015
    )
    assert set(drawn) <= {0, 1, 3}
    first = policy.predict(seen, action_masks={"side": np.int8(mask[2:]), "keys": np.int8(mask[:2])})[1]
    cleared, kept = policy.predict([seen] * 2, np.vstack([first] * 2), [True, False], action_masks=[mask] * 2)[1]
    assert np.allclose(cleared, first, atol=1e-6) and not np.allclose(kept, first)
    with pytest.raises(ValueError, match="trained with action masks"):
        policy.predict(seen)
    with pytest.raises(ValueError, match="no legal action"):
        policy.predict(seen, action_masks=[0] * 8)


def test_bad_input_is_named_and_only_to_torch_needs_pytorch(script):
    policy = troupe.load(troupe.train("Pendulum-v1", steps=1, out="run"))
    for arguments, words in [
        ([np.zeros(4)], r"shape \(4,\), and the policy takes \(3,\)"),
        ([(np.zeros(3), {})], "observation"),
        ([[0, np.nan, 0]], "finite"),
        ([np.zeros(3), None, None, True, [1]], "no action masks"),
    ]:
        with pytest.raises(ValueError, match=words):
            policy.predict(*arguments)
    with pytest.raises(ValueError, match="continuous"):
        policy.probabilities(np.zeros(3))
    with pytest.raises(troupe.Refused, match="nowhere"):
        troupe.load("nowhere")
    process = script(
        "import sys\nsys.modules['torch'] = None\npolicy = troupe.load('run')\n"
        "print(policy.predict([0, 0, 0])[0].shape)\npolicy.to_torch()"
    )
    assert process.ends(1).out == "(1,)\n" and "troupe.Refused: to_torch() needs PyTorch" in process.err
