"""Stable-Baselines3 on one workload: `sb3.py WORKLOAD SECONDS`, which prints steps a second, or `sb3.py solve SEED`."""

import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

sys.path.append(str(Path(__file__).resolve().parent.parent))
from workloads import EPOCHS, MINIBATCHES, SOLVED, WORKLOADS


def solve(seed: int) -> None:
    """With RL Zoo's tuned settings for CartPole-v1."""
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed=seed),
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        seed=seed,
        device="cpu",
    )

    def is_solved() -> bool:
        return (
            len(model.ep_info_buffer) == 100 and mean(float(episode["r"]) for episode in model.ep_info_buffer) >= SOLVED
        )

    model.learn(150_000, lambda *_: model.num_timesteps % 256 > 0 or not is_solved())
    print("solved" if is_solved() else "unsolved")


def throughput(name: str, seconds: float) -> None:
    work, batch = WORKLOADS[name], WORKLOADS[name].envs * WORKLOADS[name].length
    envs: Any
    if name == "pong":
        import ale_py  # noqa: F401

        envs = VecFrameStack(make_atari_env(work.env, work.envs, env_kwargs={"frameskip": 1}), 4)
    else:
        envs = make_vec_env(work.env, work.envs)
    policy = "CnnPolicy" if name == "pong" else "MlpPolicy"
    model = PPO(policy, envs, n_steps=work.length, batch_size=batch // MINIBATCHES, n_epochs=EPOCHS, device="cpu")
    model.learn(batch)
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        model.learn(batch, reset_num_timesteps=False)
        steps += batch
    print(steps / (time.perf_counter() - began))


# It is fastest with its environments in its own process, on one thread for MLPs and all for the CNN.
if sys.argv[1] != "pong":
    torch.set_num_threads(1)
if sys.argv[1] == "solve":
    solve(int(sys.argv[2]))
else:
    throughput(sys.argv[1], float(sys.argv[2]))
