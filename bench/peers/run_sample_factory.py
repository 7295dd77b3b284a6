"""Sample Factory's APPO: `async` in processes of its own, as it is meant to run, or `serial` in one."""

import tempfile
import time
from typing import Any

import peers.torchscript  # noqa: F401

# isort: split
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from peers.peer import CORES, NAME, NUMBER, SETUP, ZOO, gymnasium_env, is_solved, print_solved
from workloads import EPOCHS, MINIBATCHES, WORKLOADS


def make(name: str, *_: Any, **__: Any) -> Any:
    return gymnasium_env(WORKLOADS[name].env)


class Watcher(AlgoObserver):  # type: ignore[misc]
    """Notes the time and the steps after each update, and ends the run."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []
        self.returns: list[float] = []

    def on_training_step(self, runner: Any, _: int) -> None:
        if is_solved(self.returns):
            return
        self.marks.append((time.perf_counter(), runner.env_steps.get(0, 0)))
        self.returns = list(runner.policy_avg_stats.get("reward", [[]])[0]) if NAME == "solve" else []
        is_timed = NAME != "solve" and len(self.marks) > 3 and self.marks[-1][0] - self.marks[1][0] > NUMBER
        if is_timed or is_solved(self.returns):
            runner.cfg.train_for_env_steps = 0


def main() -> None:
    name = "cartpole" if NAME == "solve" else NAME
    work, workers = WORKLOADS[name], CORES if SETUP == "async" else 1
    envs, length = (32, 32) if NAME == "solve" else (work.envs, work.length)
    settings: dict[str, Any] = {
        "env": name,
        "device": "cpu",
        "serial_mode": SETUP == "serial",
        "async_rl": SETUP == "async",
        "batched_sampling": True,
        "num_workers": workers,
        "worker_num_splits": min(workers, 2),
        "num_envs_per_worker": envs // workers,
        "rollout": length,
        "batch_size": envs * length // MINIBATCHES,
        "num_batches_per_epoch": MINIBATCHES,
        "num_epochs": EPOCHS,
        "use_rnn": False,
        "adaptive_stddev": False,
        "decorrelate_envs_on_one_worker": False,
    }
    if NAME == "pong":
        settings |= {"encoder_conv_architecture": "convnet_atari", "nonlinearity": "relu", "obs_scale": 255}
        settings |= {"normalize_input": False}
    else:
        settings |= {"encoder_mlp_layers": "64 64", "nonlinearity": "tanh", "actor_critic_share_weights": False}
    if NAME == "solve":
        settings |= {"seed": NUMBER, "learning_rate": ZOO["lr"], "train_for_env_steps": 500_000, "ppo_clip_ratio": 0.2}
    register_env(name, make)
    with tempfile.TemporaryDirectory() as folder:
        options = [part for key, value in settings.items() for part in (f"--{key}", *str(value).split())]
        options += ["--train_dir", folder]
        runner, watcher = make_runner(parse_full_cfg(parse_sf_args(options)[0], options))[1], Watcher()
        runner.register_observer(watcher)
        assert runner.init() == 0 and runner.run() == 0
    if NAME == "solve":
        print_solved(watcher.returns)
    else:
        (began, first), (ended, last) = watcher.marks[1], watcher.marks[-1]
        print((last - first) / (ended - began))


if __name__ == "__main__":
    main()
