"""Stable-Baselines3. Its setups have the environments in its own process, with `one` thread or `all`."""

import importlib
from typing import Any

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from peers.batches import Games, Pool
from peers.peer import CORES, NAME, NUMBER, SETUP, ZOO, is_solved, print_rate, print_sac_rate, print_solved
from workloads import EPOCHS, MINIBATCHES, WORKLOADS

THREADS = 1 if SETUP == "one" else CORES


def solve() -> None:
    batch = ZOO["envs"] * ZOO["length"]
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", ZOO["envs"], seed=NUMBER),
        learning_rate=lambda left: ZOO["lr"] * left,
        clip_range=lambda left: 0.2 * left,
        n_steps=ZOO["length"],
        batch_size=batch,
        n_epochs=ZOO["epochs"],
        gamma=ZOO["gamma"],
        gae_lambda=ZOO["lambda"],
        seed=NUMBER,
        device="cpu",
    )

    def returns() -> list[float]:
        return [episode["r"] for episode in model.ep_info_buffer or []]

    model.learn(ZOO["steps"], lambda *_: model.num_timesteps % batch > 0 or not is_solved(returns()))
    print_solved(returns())


def throughput() -> None:
    work = WORKLOADS[NAME]
    envs: Any
    if NAME == "pong":
        import ale_py  # noqa: F401

        envs = VecFrameStack(make_atari_env(work.env, work.envs, env_kwargs={"frameskip": 1}), 4)
    elif NAME == "envpool":
        envs = Pool(work.id, work.envs, THREADS)
    elif NAME == "spread":
        envs = Games(importlib.import_module(f"mpe2.{work.id}").parallel_env, work.envs)
    else:
        envs = make_vec_env(work.id, work.envs)
    rows = envs.num_envs * work.length
    policy = "CnnPolicy" if NAME == "pong" else "MlpPolicy"
    model = PPO(policy, envs, n_steps=work.length, batch_size=rows // MINIBATCHES, n_epochs=EPOCHS, device="cpu")
    print_rate(lambda: model.learn(rows, reset_num_timesteps=False), work.batch)


def sac() -> None:
    print_sac_rate(SAC)


torch.set_num_threads(THREADS)
{"solve": solve, "sac": sac}.get(NAME, throughput)()
