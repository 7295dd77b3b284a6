"""PufferLib, with its CartPole in C and else Gymnasium's environments.

Those are in its own process with `one` thread or `all`, or in `workers`, half of which step while it acts for the rest.
The CNN has all threads in any setup.
"""

import os
import sys
import tempfile
from typing import Any

import peers.torchscript  # noqa: F401

# isort: split
import gymnasium
import pufferlib.pufferl
import pufferlib.vector
import torch
from pufferlib.ocean.cartpole.cartpole import Cartpole
from torch import nn

from peers.peer import CORES, NAME, NUMBER, SETUP, ZOO, gymnasium_env, is_solved, print_rate, print_solved
from workloads import EPOCHS, MINIBATCHES, WORKLOADS


def mlp(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Policy(nn.Module):
    def __init__(self, envs: Any) -> None:
        super().__init__()
        inputs, space = envs.single_observation_space.shape[0], envs.single_action_space
        self.log_std = nn.Parameter(torch.zeros(space.shape)) if space.shape else None
        outputs = space.shape[0] if space.shape else space.n
        if NAME == "pong":
            layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3), nn.Flatten()]
            self.torso = nn.Sequential(
                *[part for layer in layers[:3] for part in (layer, nn.ReLU())],
                layers[3],
                nn.Linear(3136, 512),
                nn.ReLU(),
            )
            self.policy, self.value = nn.Linear(512, outputs), nn.Linear(512, 1)
        else:
            self.policy, self.value = mlp(inputs, outputs), mlp(inputs, 1)

    def forward(self, observations: Any, _: Any = None) -> Any:
        features = self.torso(observations / 255) if NAME == "pong" else observations.float()
        head = self.policy(features)
        if self.log_std is not None:
            head = torch.distributions.Normal(head, self.log_std.exp().expand_as(head), validate_args=False)
        return head, self.value(features)

    forward_eval = forward


def vector(make: Any, count: int) -> Any:
    def emulated(buf: Any = None, seed: int = 0) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(make(), buf=buf)

    if SETUP == "workers":
        options = {"backend": "Multiprocessing", "num_workers": CORES, "batch_size": count // 2}
        return pufferlib.vector.make(emulated, num_envs=count, **options)
    return pufferlib.vector.make(emulated, num_envs=count, backend="Serial")


def updater(envs: Any, length: int, **settings: Any) -> Any:
    del sys.argv[1:]
    config = pufferlib.pufferl.load_config("default")["train"]
    config |= {"env": NAME, "device": "cpu", "optimizer": "adam", "learning_rate": 3e-4, "adam_eps": 1e-5}
    config |= {"bptt_horizon": length, "data_dir": tempfile.gettempdir(), "checkpoint_interval": 10**9, **settings}
    trainer = pufferlib.pufferl.PuffeRL(config, envs, Policy(envs))
    trainer.print_dashboard = trainer.save_checkpoint = lambda: None
    return lambda: (trainer.evaluate(), trainer.train())


def solve() -> None:
    """Its own CartPole ends at 200 steps, so this takes Gymnasium's."""
    torch.manual_seed(NUMBER)
    returns: list[float] = []

    class Recorded(gymnasium.Wrapper[Any, Any, Any, Any]):
        score = 0.0

        def step(self, action: Any) -> Any:
            result = self.env.step(action)
            self.score += float(result[1])
            if result[2] or result[3]:
                returns.append(self.score)
                self.score = 0.0
            return result

    envs, length, steps = 32, 32, 500_000
    settings = {"update_epochs": 4, "minibatch_size": 256, "learning_rate": 2 * ZOO["lr"], "gamma": ZOO["gamma"]}
    made = vector(lambda: Recorded(gymnasium_env("CartPole-v1")), envs)
    update = updater(made, length, total_timesteps=steps, seed=NUMBER, vf_clip_coef=100, vf_coef=0.5, **settings)
    for _ in range(steps // (envs * length)):
        if not is_solved(returns[-100:]):
            update()
    print_solved(returns)


def throughput() -> None:
    work = WORKLOADS[NAME]
    envs = Cartpole(work.envs) if NAME == "cartpole" else vector(lambda: gymnasium_env(work.env), work.envs)
    print_rate(updater(envs, work.length, update_epochs=EPOCHS, minibatch_size=work.batch // MINIBATCHES), work.batch)
    envs.close()


torch.set_num_threads(CORES if SETUP == "all" or NAME == "pong" else 1)
solve() if NAME == "solve" else throughput()
# Its monitor's thread would keep the process alive.
sys.stdout.flush()
os._exit(0)
