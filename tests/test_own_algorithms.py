"""Algorithms that users write in Python."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import games
import methods
import papers
import troupe
from harness import ROOT, TINY, TINY_KEYWORDS, TROUPE, Folder, Process, evaluate, report, train
from troupe import ops
from troupe.algorithms import PPO

CURIOUS = "--algo methods:Curious --envs 4 --set rollout.length=8 --set train.epochs=2 --set train.lr_schedule=constant"
# With normalised observations, the first update's are unlike the later ones'.
CURIOUS += " --set normalize.observations=false"
REPLAYING = "--steps 200 --set replay.start=32 --set replay.batch=16 --set network.hidden=[16,16]"


def weights(run):
    return run.summary["weights_sha256"]


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("ppo", "--steps 3k"),
        ("ppo", "--env Pendulum-v1 --steps 1k --envs 4 --set rollout.length=32 --set network.memory=gru"),
        ("ppo", "--steps 3k --set train={warmup=1024,target_kl=0.001,value_clip=0.1,critic_lr=0.01}"),
        ("sac", f"--env Pendulum-v1 {REPLAYING}"),
        ("sac", f"--env Pendulum-v1 {REPLAYING} --set train.temperature=0.1 --set train.warmup=32"),
        ("td3", f"--env Pendulum-v1 {REPLAYING}"),
        ("dqn", REPLAYING),
    ],
)
def test_each_class_gives_its_built_ins_weights(algo, options):
    built_in = train(f"--algo {algo} --actors 1 {options}")
    own = train(f"--algo troupe.algorithms:{algo.upper()} --actors 1 {options}", out="own")
    assert weights(own) == weights(built_in) and "no effect" not in own.process.err
    assert own.metrics[-1]["value_loss"] == built_in.metrics[-1]["value_loss"]


def test_any_launch_and_a_resume_give_the_same_weights_and_the_policy_needs_no_code():
    shutil.copy(ROOT / "tests/methods.py", "mine.py")
    options = CURIOUS.replace("methods", "mine.py")
    whole = train(f"{options} --steps 256", out="whole", np=3)
    train(f"{options} --steps 128 --actors 1")
    # The checkpoint's recipe serves, so no Python is needed.
    assert weights(train("--steps 256 --python /bin/false")) == weights(whole)
    assert whole.metrics[-1]["surprise"] < whole.metrics[0]["surprise"]
    assert "bonus" in train("--steps 288 --set algo_args.bonus=2").process.err
    assert weights(train("--steps 288", out="whole")) != weights(Folder())

    source = Path("mine.py").read_text()
    Path("mine.py").write_text(f"# A comment.\n{source}".replace("is_cut", "is_cut_off"))
    train("--steps 320")
    Path("mine.py").write_text(source.replace("0.01 * self.noise", "0.02 * self.noise"))
    for steps in (320, 352):
        Process(f"train --steps {steps} --out run").errs(2, "mine.py", "changed-code")
    train("--steps 352 --allow changed-code")
    shutil.copytree("run", "theirs", ignore=shutil.ignore_patterns("*seal*"))
    Process("train --steps 999 --out theirs").errs(2, "algorithm's class", "troupe trust")

    Path("mine.py").unlink()
    shutil.copy("run/policy.safetensors", "alone.safetensors")
    assert evaluate("alone.safetensors --episodes 2")["return_mean"] > 5


def test_a_scripts_class_trains_with_its_settings_and_an_edit_is_another_experiment():
    def run(scale, **keywords):
        class Scaled(PPO):
            shift: float = 0.0

            def reward(self, step):
                self.log("learnt_reward", scale * step.reward + self.shift)
                return scale * step.reward + self.shift

        return troupe.train(algo=Scaled, out="run", normalize={"rewards": False}, **TINY_KEYWORDS, **keywords)

    assert run(2, algo_args={"shift": 1}).metrics[0]["learnt_reward"] == 3
    with pytest.raises(troupe.Refused, match="the script's algorithm"):
        run(3, algo_args={"shift": 1})
    with pytest.raises(troupe.Refused, match="did you mean `shift`"):
        run(2, algo_args={"shifts": 1})


def test_a_built_in_refuses_a_classs_settings():
    Process(f"train {TINY} --set algo_args.bonus=1").errs(2, "only your own algorithm")


def test_a_sweep_varies_a_classs_setting_and_a_report_tells_the_runs_apart():
    Process(f"sweep {CURIOUS} --steps 256 --actors 1 --grid algo_args.bonus=0,1 --out runs").ends()
    assert sorted(group["name"][-19:] for group in report("runs")["groups"]) == [
        "algo_args.bonus = 0",
        "algo_args.bonus = 1",
    ]


def test_a_services_actor_needs_none_of_the_algorithms_code():
    shutil.copy(ROOT / "tests/methods.py", "mine.py")
    learner = Process(f"learner {CURIOUS.replace('methods', 'mine.py')} --steps 64 --listen 127.0.0.1:0 --out run")
    Process(f"actor --learner {Folder().address} --python /bin/false", cwd="/").ends()
    learner.ends()
    assert weights(Folder()) == weights(train(f"{CURIOUS} --steps 64 --actors 1", out="local"))


@pytest.mark.parametrize(
    "options",
    [
        "--env games:Nim --set network.memory=lstm",
        "--env games:Nim",
        "--env tasks:Film --set network.hidden=8",
        "--set network.encoder=encoders:Stateful",
        "--set train.backend=candle",
    ],
)
def test_an_added_term_learns_with_memory_masks_turns_images_and_encoders(options):
    lines = train(f"{CURIOUS} --steps 192 --actors 1 --set log.every=1 {options}").metrics
    assert 0 < lines[-1]["surprise"] < lines[0]["surprise"]


def test_a_way_of_acting_of_ones_own_is_played_loaded_and_exported():
    train(f"--algo methods:SoftQ --actors 1 {REPLAYING}")
    Process("export run --onnx model.onnx").ends()
    policy, seen = troupe.load("run"), np.random.default_rng(0).normal(0, 2, (500, 4)).astype("f")
    chances, greedy = policy.probabilities(seen), policy.predict(seen)[0]
    assert (greedy == chances.argmax(1)).all() and 0 < greedy.mean() < 1
    assert (onnxruntime.InferenceSession("model.onnx").run(None, {"observation": seen})[0] == greedy).all()
    sampled = policy.predict(seen.repeat(8, 0), deterministic=False)[0]
    assert sampled.mean() == pytest.approx(chances[:, 1].mean(), abs=0.05)


def shown(env, algo, **keywords):
    found = {}
    settings = {"actors": 1, "envs": 2, "steps": 24, "rollout": {"length": 12}, "normalize": {"observations": False}}
    troupe.train(env, algo=algo, callback=lambda run, _: found.update(run.values()), **settings | keywords)
    return found


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("algo", [methods.ShowingPPO, methods.ShowingDQN])
def test_each_row_has_its_own_info_and_the_observation_that_it_led_to(algo, mode):
    vector = {"env_args": {"mode": mode}, "rollout": {"length": 12, "vector": True}} if mode else {}
    minibatches = {"train": {"minibatches": 1}} if algo is methods.ShowingPPO else {}
    rows = shown(methods.counters if mode else methods.Counter, algo, **vector, **minibatches)
    assert (rows["next"] == rows["observation"] + 1).all() and (rows["count"] == rows["next"]).all()
    assert (
        (rows["terminated"] == (rows["next"] == 3)).all() and rows["terminated"].any() and (rows["lacking"] == 7).all()
    )


class Paid(games.Match):
    def step(self, actions):
        observations, rewards, *ends, _ = super().step(actions)
        return observations, rewards, *ends, {agent: {"count": {"steps": paid}} for agent, paid in rewards.items()}


def test_each_agent_has_its_own_info():
    rows = shown(
        Paid, methods.ShowingPPO, normalize={"rewards": False}, train={"minibatches": 1}, policies={"all": "*"}
    )
    assert (rows["count"] == rows["reward"]).all() and len(set(rows["count"])) > 1


def test_a_key_that_info_lacks_ends_the_run():
    Process(f"train {TINY} --algo methods:ShowingPPO --env tasks:Constant").errs(1, "info['count.steps']", "default=0")
    Process(f"train {TINY} --algo methods:ShowingPPO").errs(2, "written in Rust")


FORMULAS = """
    x.exp() + x.abs().sqrt() - (x * x + 1).log() / 2 ** x + x.abs() ** 1.5 + (x + 9) ** -2 + x ** 3
    x.sigmoid() * x.tanh() + x.relu() - x.erf() + (7 * x).sin() * (7 * x).cos() + (3 * x).round() + (3 * x).floor()
    F.elu(x) + F.silu(x) * F.gelu(x) + F.softplus(30 * x) + x.sign() + F.normalize(x, dim=-1)
    F.where((x > 0) & ~(x >= 0.5) | (x <= -1), x.clamp(-0.2, 0.3), F.minimum(x, -x)) + (3 * x).long()
    cube.sum(1) + cube.mean(1) * cube.amax(1) - cube.amin(1) + cube.argmax(1) + cube.min(1).indices
    cube.var(2) + cube.std(-1) + cube.logsumexp(2) + cube.norm(dim=2) + cube.sum((1, 2))[:, None]
    cube.softmax(1) + cube.log_softmax(-1) + cube.cumsum(1) + cube.cumsum(2)
    cube.sort(1).values + cube.sort(-1, descending=True).indices
    cube.transpose(1, 2) - x[:, None, 3:5] * x[:, 2:5, None]
    x.reshape(-1, 2, 1, 3).expand(-1, 2, 4, 3).transpose(1, 3)[:, 1:, ::2, -1]
    F.cat([cube, cube[..., :1]], 2) + F.stack([x[:, :4], x[:, 2:]], 1) + F.cat(x.chunk(3, -1)[::2], -1).unsqueeze(1)
    cube.gather(1, (-cube).argmax(1, keepdim=True)) + cube.gather(2, cube.sort(2).indices)[:, :1]
    x - x.mean(0) + x.mean() + np.float32(2) * x + x * F.tensor([1, 2, 3, 4, 5, 6])
""".strip().splitlines()


class Wide(methods.Counter):
    observation_space = gymnasium.spaces.Box(-9, 9, (6,))

    def reset(self, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        return self.step(0)[::4]

    def step(self, action):
        return self.np_random.normal(size=6), 0.0, False, False, {}


def test_operations_have_pytorchs_meanings():
    class Torch:
        def __getattr__(self, name):
            return getattr(torch.nn.functional, name, None) or getattr(torch, name)

    formulas = FORMULAS

    class Formulas(PPO):
        def learn(self, step):
            super().learn(step)
            names = {"x": step.observation, "cube": step.observation.reshape(-1, 2, 3), "F": ops, "np": np}
            for formula in formulas:
                value = eval(formula, names)
                self.show(f"{formula} {value.shape[1:]}", value)

    rows = shown(Wide, Formulas, train={"minibatches": 1})
    x = torch.tensor(rows["observation"])
    for formula in FORMULAS:
        expected = eval(formula, {"x": x, "cube": x.reshape(-1, 2, 3), "F": Torch(), "np": np})
        found = rows[f"{formula} {tuple(expected.shape[1:])}"]
        np.testing.assert_allclose(found, expected.flatten(1), atol=2e-5, rtol=1e-5, err_msg=formula)


def test_a_projection_keeps_the_mass_and_the_mean():
    class Projecting(PPO):
        def learn(self, step):
            super().learn(step)
            self.show("projected", ops.projection(step.observation, step.observation.softmax(), -1, 1, 5))

    rows = shown(Wide, Projecting, train={"minibatches": 1})
    x = torch.tensor(rows["observation"])
    mean = (x.clamp(-1, 1) * x.softmax(1)).sum(1)
    np.testing.assert_allclose(rows["projected"] @ np.linspace(-1, 1, 5), mean, atol=1e-5)
    np.testing.assert_allclose(rows["projected"].sum(1), 1, atol=1e-5)


MISTAKES = {
    "self.net(step.observation) - self.policy(step.observation)": "Value[rows, 3] and Value[rows, 2]",
    "self.net(step.observation)": "3 numbers for each row",
    "self.net(step.observation).sum(-1) + self.net(step.action).sum(-1)": "takes an observation",
    "step.features.sum(-1) if step.reward > 0 else 0": "ops.where",
    "np.exp(step.features).sum(-1)": "troupe.ops",
    "__import__('torch').tanh(step.features)": "troupe.ops",
    "step.features.detach().sum(-1)": "`mine` reaches no parameter",
    "step.features.sum(-1) + (step.features > 0).sum(-1)": "a part of the term `mine`",
    "(step.features @ step.features.T).sum(-1)": "InfoNCE",
    "step.features.softmax(0).sum(-1)": "across rows",
    "step.features.sum(-1) / step.features.shape[0]": "number of rows is not known",
    "ops.stack([step.features, step.features]).mean(0).sum(-1)": "ops.stack(values, -1)",
    "step.features.norm(1)": ".norm(dim=-1)",
    "step.features.sum(-1) * step.reward.std(correction=1)": "no correction",
    "step.features.var(0).sum(-1)": "loss across rows",
    "ops.discounted_sum(step.reward, 0.9) * step.features.sum(-1)": "`keep`",
}


@pytest.mark.parametrize("term", MISTAKES)
def test_a_mistake_is_refused_at_its_own_line_before_any_training(term):
    Path("mine.py").write_text(
        f"""import numpy as np
from troupe import ops
from troupe.algorithms import PPO
class Mine(PPO):
    def losses(self, step):
        self.net = self.network("net", outputs=3)
        term = {term}
        return super().losses(step) | {{"mine": term}}
"""
    )
    said = (
        Process(f"train {TINY} --algo mine.py:Mine --out run").errs(2, MISTAKES[term], "fix: ", 'mine.py", line 7').err
    )
    assert "site-packages" not in said and not Path("run/metrics.jsonl").exists()


HABITS = {
    "if self.every(2): pass": "`with self.every(n):`",
    "self.count = self.count + 1": "self.assign(self.count",
    "self.rounds += 1": "`learn` runs once",
    "old = self.policy(step.observation).detach(); super().learn(step); old.sum(-1)": "work it out again",
    "self.setting('train.gamma'); self.descend(None, self.policy(step.observation).sum(-1)); return": "step.discount",
    "pass\n    def targets(self, step): pass": "did you mean `target`",
    "pass\n    def losses(self, step): pass": "nothing uses its `losses`",
    "pass\n    default = {}": "did you mean `defaults`",
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_that_would_do_nothing_in_silence_is_refused(habit):
    Path("mine.py").write_text(
        f"""from troupe.algorithms import DQN
class Mine(DQN):
    rounds = 0
    def learn(self, step):
        self.count = self.variable("count")
        {habit}
"""
    )
    Process(f"train {TINY} --algo mine.py:Mine --set replay.n_step=2").errs(2, HABITS[habit])


def test_a_reward_that_nothing_calls_is_refused_and_an_unread_setting_is_named():
    class Ignoring(methods.SoftQ):
        def reward(self, step):
            return -step.reward

    with pytest.raises(troupe.Refused, match=r"use self.reward\(step\)"):
        troupe.train(algo=Ignoring, **TINY_KEYWORDS)
    Path("mine.py").write_text("import methods\nclass Mine(methods.SoftQ):\n    lr = 0.5")
    run = train(f"{TINY} --algo mine.py:Mine")
    assert "`algo_args.lr` has no effect" in run.process.err


def test_a_method_of_ones_own_has_rows_of_one_step_whatever_the_preset(script):
    script("""
        import torch
        from troupe import ops
        class Mine(troupe.algorithms.DQN):
            def target(self, step):
                return ops.minimum(super().target(step), torch.pi)
        troupe.train("CartPole-v1", algo=Mine, steps=1, actors=1, out="run")
        """).ends()  # fmt: skip
    assert "n_step = 1\n" in Path("run/config.toml").read_text()


def test_a_pytorch_module_is_one_of_the_networks_and_resumes_exactly():
    Path("mine.py").write_text(
        """from torch import nn
from methods import Curious
class Small(nn.Sequential):
    def __init__(self, inputs):
        super().__init__(nn.Linear(inputs, 8), nn.Dropout(0.1), nn.Mish(), nn.Linear(8, 4))
class Mine(Curious):
    defaults = {"train.backend": "torch"}
    def network(self, name, **_):
        return super().network(name, module=Small)
"""
    )
    options = f"{CURIOUS.replace('methods:Curious', 'mine.py:Mine')} --actors 1"
    whole, _ = train(f"{options} --steps 128", out="whole"), train(f"{options} --steps 64")
    assert weights(train("--steps 128")) == weights(whole)
    assert whole.metrics[-1]["surprise"] < whole.metrics[0]["surprise"]


def test_each_descent_on_one_network_has_its_own_adam():
    class Twice(PPO):
        def learn(self, step):
            number = self.number("number", 0.0)
            super().learn(step)
            self.descend(number, number, rate=0.1)
            with self.every(2), self.every(2):
                self.descend(number, -100 * number, rate=0.01, max_grad_norm=1e9)

    troupe.train(algo=Twice, out="run", train={"epochs": 2, "minibatches": 2}, **TINY_KEYWORDS)
    assert papers.parts(Folder())["number.weights"].view("f")[0] == pytest.approx(-4 * 0.1 + 0.01, abs=1e-4)


def test_the_pages_code_runs():
    page = (ROOT / "docs/own-algorithm.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    Path("page.py").write_text(re.sub(r'steps="\w+"', 'steps="2k", actors=1', script))
    environment = {"PYTHONPATH": str(ROOT / "python"), "TROUPE_PROGRAM": TROUPE}
    said = Process("page.py", program=sys.executable, env=environment).ends()
    assert said.err.count("finished") == page.count("troupe.train(")


def test_a_debugger_in_the_environment_and_in_the_algorithm_reads_the_terminal():
    Path("mine.py").write_text(
        """import methods
class Env(methods.Lottery):
    def __init__(self):
        secret = 6
        breakpoint()
class Mine(methods.PPO):
    def reward(self, step):
        breakpoint()
        return step.reward
"""
    )
    command = [TROUPE, *"train --env mine.py:Env --algo mine.py:Mine --debug --steps 1 --out run".split()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        said = b""
        for number, typed in enumerate([b"p secret * 7", b"c", b"p step.action", b"c"], 1):
            while said.count(b"(Pdb)") < number:
                said += process.stderr.read(1) or pytest.fail(said.decode())
            process.stdin.write(typed + b"\n")
        process.communicate()
    assert process.returncode == 0 and b"42" in said and b"Value[rows, 1]" in said
