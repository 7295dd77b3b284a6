"""`make test-oldest`: a script, a vector environment and an export, on the oldest packages that troupe declares."""

import importlib.metadata
import re

import tomllib

from harness import ROOT, TINY_KEYWORDS


def test_these_are_the_declared_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["torch"]
    for name, oldest in re.findall(r"(\w+)>=([\d.]+)", " ".join(declared)):
        assert f"{importlib.metadata.version(name)}.".startswith((oldest + ".0.0")[:3]), name


def test_a_scripts_environment_and_encoder_train_load_and_export(script):
    script(f"""
        import os, subprocess, gymnasium as gym, numpy as np, onnxruntime, torch

        class Jolted(gym.RewardWrapper):
            def reward(self, reward):
                return reward + np.random.normal()

        class Net(torch.nn.Module):
            def __init__(self, space):
                super().__init__()
                self.layer = torch.nn.Linear(3, 4)

            def forward(self, x):
                return self.layer(x)

        run = troupe.train(lambda: Jolted(gym.make("Pendulum-v1")), network={{"encoder": Net}}, **{TINY_KEYWORDS})
        subprocess.run([os.environ["TROUPE_PROGRAM"], "export", run.path, "--onnx", "policy.onnx"], check=True)
        seen = np.random.default_rng(0).normal(size=(5, 3)).astype("f4")
        exported = onnxruntime.InferenceSession("policy.onnx").run(None, {{"observation": seen}})[0]
        np.testing.assert_allclose(exported, troupe.load(run).predict(seen)[0], atol=1e-5)
        """).ends()


def test_vector_environments_train(script):
    script("""
        import gymnasium as gym
        from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

        def cartpole():
            return gym.make("CartPole-v1")

        for make in [
            lambda num_envs: DummyVecEnv([cartpole] * num_envs),
            lambda num_envs: SubprocVecEnv([cartpole] * num_envs, "fork"),
            lambda num_envs: gym.vector.SyncVectorEnv([cartpole] * num_envs),
        ]:
            run = troupe.train(make, actors=1, envs=2, steps=256, rollout={"vector": True})
            assert run.metrics[-1]["return_mean"] == run.metrics[-1]["length_mean"]
        """).ends()
