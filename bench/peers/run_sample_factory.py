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

from peers.peer import CORES, NAME, NUMBER, SETUP, gymnasium_env
from workloads import EPOCHS, MINIBATCHES, WORKLOADS


def make(name: str, *_: Any, **__: Any) -> Any:
    return gymnasium_env(WORKLOADS[name].env)


class Watcher(AlgoObserver):  # type: ignore[misc]
    """Notes the time and the steps after each update, and ends the run."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_training_step(self, runner: Any, updates: int) -> None:
        self.marks.append((time.perf_counter(), updates * WORKLOADS[NAME].batch))
        if len(self.marks) > 2 and self.marks[-1][0] - self.marks[0][0] > NUMBER:
            runner.cfg.train_for_env_steps = 0


def main() -> None:
    work, workers = WORKLOADS[NAME], CORES if SETUP == "async" else 1
    settings: dict[str, Any] = {
        "env": NAME,
        "device": "cpu",
        "serial_mode": SETUP == "serial",
        "async_rl": SETUP == "async",
        "batched_sampling": True,
        "num_workers": workers,
        "worker_num_splits": min(workers, 2),
        "num_envs_per_worker": work.envs // workers,
        "rollout": work.length,
        "batch_size": work.batch // MINIBATCHES,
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
    register_env(NAME, make)
    with tempfile.TemporaryDirectory() as folder:
        options = [part for key, value in settings.items() for part in (f"--{key}", *str(value).split())]
        options += ["--train_dir", folder]
        runner, watcher = make_runner(parse_full_cfg(parse_sf_args(options)[0], options))[1], Watcher()
        runner.register_observer(watcher)
        assert runner.init() == 0 and runner.run() == 0
    (began, first), (ended, last) = watcher.marks[0], watcher.marks[-1]
    print((last - first) / (ended - began))


if __name__ == "__main__":
    main()
