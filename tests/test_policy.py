"""Judging a trained policy, and taking it elsewhere."""

import pickle
import shutil
from pathlib import Path

import gymnasium
import imageio.v3 as iio
import numpy as np
import onnxruntime
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from harness import ROOT, Folder, Process, evaluate, rewrite, train


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return train("--steps 200k --set eval.every=40k", out=str(tmp_path_factory.mktemp("cartpole")))


def test_evaluation_keeps_the_best_policy_and_changes_no_weight(cartpole):
    lines = [line for line in cartpole.metrics if "eval_return_mean" in line]
    assert [line["step"] // 40_000 for line in lines] == [1, 2, 3, 4, 5]
    best = max(lines, key=lambda line: (line["eval_return_mean"], line["step"]))
    again = evaluate(f"{cartpole.path}/best.safetensors --seed 0")
    assert (again["return_mean"], again["return_std"]) == (best["eval_return_mean"], best["eval_return_std"])
    assert cartpole.summary["weights_sha256"] == train("--steps 200k").summary["weights_sha256"]


def test_evaluation_has_instances_of_its_own_and_changes_no_weight_in_python():
    options = "--env gymnasium:CartPole-v1 --steps 5k --lag 1"
    with_it, without = train(f"{options} --set eval.every=2k", np=3), train(options, out="without")
    assert with_it.summary["weights_sha256"] == without.summary["weights_sha256"]
    train("--env tasks:Engine --env-arg 'port={index}' --envs 2 --steps 1 --set eval.every=1", out="engines")
    assert [line.split()[0] for line in Path("engines.log").read_text().splitlines() if " 2 " in line] == [
        "made",
        "closed",
    ]


def test_eval_plays_other_episodes_than_those_that_chose_the_best_policy_and_names_it():
    run = train("--env Pendulum-v1 --steps 5k --set eval.every=2k")
    best = max((line for line in run.metrics if "eval_return_mean" in line), key=lambda line: line["eval_return_mean"])
    fresh, replayed = evaluate("run/best.safetensors"), evaluate("run/best.safetensors --seed 0")
    assert replayed["return_mean"] == best["eval_return_mean"] and not set(fresh["returns"]) & set(replayed["returns"])
    assert (fresh["policy"], fresh["step"]) == ("run/best.safetensors", best["step"])
    assert f"run/policy.safetensors (step {run.summary['steps']})" in Process("eval run").ends().out


def test_a_checkpoint_is_played_exported_and_started_from_like_its_policy(cartpole):
    checkpoint = cartpole.checkpoints[-1]
    assert evaluate(checkpoint) == {**evaluate(cartpole.path), "policy": str(checkpoint)}
    for name, source in [("a.onnx", checkpoint), ("b.onnx", cartpole.path)]:
        Process(f"export {source} --onnx {name}").ends()
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    started = train(f"--init-from {checkpoint} --steps 1 --set train.lr=0")
    assert started.summary["weights_sha256"] == cartpole.summary["weights_sha256"]


def test_an_export_takes_choices_in_their_own_dtype():
    train("--env tasks:Recorded --env-arg observation=narrow --steps 1 --actors 1")
    Process("export run --onnx policy.onnx").ends()
    assert onnxruntime.InferenceSession("policy.onnx").get_inputs()[0].type == "tensor(int32)"


def test_an_exported_action_at_its_bound_is_inside_a_float64_box():
    train("--env quirks:Throttle --steps 1 --actors 1")
    for bias in (-9, 9):
        rewrite(
            "run/policy.safetensors", "p", lambda t, m, b=bias: (t["policy.head.bias"].fill(b), m.pop("weights_sha256"))
        )
        Process("export p --onnx policy.onnx").ends()
        (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": np.float32([[1]])})
        assert action.dtype == np.float64 and action.item() == np.sign(bias) * 0.1


def test_eval_is_greedy_unless_told_and_follows_its_seed():
    train("--env Pendulum-v1 --steps 1")
    first = evaluate("run --episodes 3")
    assert first == evaluate("run/policy.safetensors --episodes 3") and len(first["returns"]) == first["episodes"] == 3
    assert (first["return_mean"], first["return_std"]) == pytest.approx(
        (np.mean(first["returns"]), np.std(first["returns"]))
    )
    assert first != evaluate("run --episodes 3 --seed 1") and first != evaluate("run --episodes 3 --sample")
    assert "eval.max_steps" in Process("eval run --episodes 2 --set eval.max_steps=5").ends().err


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "gymnasium:Pendulum-v1"])
def test_a_gif_shows_movement(env):
    train(f"--env {env} --steps 1")
    Process("eval run --episodes 1 --sample --set eval.max_steps=12 --video 'é vidéo.gif'").ends()
    frames = iio.imread("é vidéo.gif", index=None)
    assert len(frames) >= 8 and (frames[0] != frames[-1]).any()


def test_an_mp4_holds_each_step_of_the_first_episode(cartpole):
    Process(f"eval {cartpole.path} --episodes 2 --set eval.max_steps=20 --video out.mp4").ends()
    count = "-v error -count_frames -show_entries stream=nb_read_frames -of csv=p=0 out.mp4"
    assert Process(count, program="ffprobe").ends().out.strip() == "20"


def test_a_policy_that_cannot_be_used_is_refused_with_the_cause(cartpole):
    good = cartpole.path / "policy.safetensors"
    Path("cut").write_bytes(good.read_bytes()[:-10])
    Path("notes.txt").write_text("These are no weights.")
    shutil.make_archive("sb3", "zip", cartpole.path)
    save_file({"weight": np.zeros(3)}, "foreign")
    with safe_open(good, "numpy") as policy:
        tensors = {name: policy.get_tensor(name) for name in policy.keys()}
        save_file(tensors, "newer", {**policy.metadata(), "troupe_policy_format": "99"})
    for name, cause in [
        ("missing", "No such file"),
        ("cut", "cut off"),
        ("foreign", "no policy of"),
        ("newer", "upgrade"),
        ("sb3.zip", "zip archive"),
        ("notes.txt", "not a safetensors file"),
    ]:
        Process(f"eval {name}").errs(2, name, cause)
        Process(f"export {name} --onnx out.onnx").errs(2, name, cause)
    Process(f"eval {good} --env Acrobot-v1").errs(2, "Discrete(3)", "Discrete(2)")
    Process(f"eval {good} --video out.avi").errs(2, ".gif or .mp4")
    train("--env tasks:Constant --steps 1 --actors 1")
    Process("eval run --video out.gif").errs(2, "cannot render")
    assert not list(Path().glob("out.*")) and not list(Path().glob(".tmp*"))


def scramble(path):
    """Keeps the normaliser, and draws weights that make every layer and bias matter on any CPU."""
    random, tensors = np.random.default_rng(0), {}
    with safe_open(path, "numpy") as policy:
        metadata = {key: value for key, value in policy.metadata().items() if key != "weights_sha256"}
        for name in sorted(policy.keys()):
            tensors[name] = old = policy.get_tensor(name)
            if not name.startswith("normalizer"):
                deviation = (1.5 / old[0].size ** 0.5) if name.endswith("weight") else 0.05
                tensors[name] = random.normal(0, deviation, old.shape).astype(np.float32)
    save_file(tensors, path, metadata)


def leaves(space, value, path=""):
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.items() if isinstance(space, gymnasium.spaces.Dict) else enumerate(space)
        return {name: leaf for key, part in parts for name, leaf in leaves(part, value[key], f"{path}.{key}").items()}
    return {path: np.asarray(value, space.dtype)}


@pytest.mark.parametrize(
    "options",
    [
        "--env-arg observation=wide --env-arg action=bounded",
        "--env-arg observation=wide --env-arg action=integers",
        "--env-arg observation=last --env-arg action=unbounded --set network.shared=true --set network.activation=relu",
        "--env-arg observation=first --env-arg action=multidiscrete --set network.memory=gru",
        "--env-arg observation=discrete --env-arg action=unbounded --set network.memory=lstm",
        "--env-arg observation=multidiscrete --env-arg action=multibinary --env-arg masked=true",
        "--env-arg observation=nested --env-arg action=mixed --env-arg masked=true --set network.memory=lstm",
        "--env-arg observation=float16 --env-arg action=bounded --set normalize.observations=false",
        "--env-arg observation=narrow --env-arg action=narrow",
        "--env-arg observation=depths --env-arg action=unbounded --set network.channels=first",
        "--env-arg observation=bool --set 'network.hidden=[]'",
    ],
)
def test_onnxruntime_takes_troupes_greedy_action_on_raw_observations(options):
    train(f"--env tasks:Recorded {options} --steps 1 --actors 1")
    scramble("run/policy.safetensors")
    Process("eval run --episodes 10 --env-arg record=steps.pickle").ends()
    Process("export run --onnx policy.onnx").ends()
    (observation_space, action_space), *steps = pickle.loads(Path("steps.pickle").read_bytes())
    session = onnxruntime.InferenceSession("policy.onnx")
    states = {
        port.name: np.zeros((10, port.shape[1]), np.float32) for port in session.get_inputs() if port.name == "state_in"
    }
    assert len(steps) == 100 and len({pickle.dumps(action) for *_, action in steps}) > 1
    for step in range(10):
        rows = [
            {**leaves(observation_space, seen), **({} if mask is None else {".action_mask": mask})}
            for seen, mask, _ in steps[step::10]
        ]
        feed = {name[1:] or "observation": np.stack([row[name] for row in rows]) for name in rows[0]}
        found = dict(zip([port.name for port in session.get_outputs()], session.run(None, feed | states)))
        states = {name: found.pop("state_out") for name in states}
        for row, (*_, action) in enumerate(steps[step::10]):
            expected = leaves(action_space, action, "action")
            assert found.keys() == expected.keys()
            for name, leaf in expected.items():
                assert (found[name].dtype, found[name].shape[1:]) == (leaf.dtype, leaf.shape)
                assert action_space.contains(found[name][row]) or name != "action"
                # The relative bound is for the Box of 100 to 300, where a float32 has no finer steps.
                assert found[name][row] == pytest.approx(leaf, abs=1e-5, rel=1e-5)


def test_an_exported_cartpole_policy_needs_only_onnxruntime_and_gymnasium(cartpole):
    Process(f"export {cartpole.path} --onnx policy.onnx").ends()
    session, env, score = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("CartPole-v1"), 0
    for seed in range(10):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            action = session.run(["action"], {"observation": observation[None]})[0][0]
            observation, reward, *ends, _ = env.step(action)
            score, done = score + reward / 10, any(ends)
    assert score >= 475


def test_a_policy_and_a_config_stored_in_format_1_open():
    shutil.copytree(ROOT / "tests/fixtures/format-1", "stored")
    assert evaluate("stored/policy.safetensors")["return_mean"] > 300
    assert evaluate("stored")["step"] == Folder("stored").summary["steps"]
    Process("export stored --onnx policy.onnx").ends()
    assert train("stored/config.toml --steps 1").summary["env"] == "CartPole-v1"


def test_a_resume_keeps_a_best_policy_that_is_newer_than_its_checkpoint():
    for pay, steps in [(10, 128), (90, 256), (20, 384)]:
        Path("pay").write_text(str(pay))
        run = train(f"--env tasks:Scripted --envs 1 --steps {steps} --set eval.every=1")
        if pay == 90:
            run.checkpoints[-1].unlink()
    with safe_open("run/best.safetensors", "numpy") as best:
        assert best.metadata()["eval_return_mean"] == "90" and run.metrics[-1]["eval_return_mean"] == 20
