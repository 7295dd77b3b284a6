"""RLlib. Its setups have the environments in the learner's process (`local`), or in a runner for each core."""

import os
import tempfile
from pathlib import Path

# Ray stays on loopback and sends no usage report.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", HOME=tempfile.mkdtemp())

import ray
from ray.rllib.algorithms.ppo import PPOConfig

from peers.peer import CORES, NAME, SETUP, print_rate
from workloads import EPOCHS, MINIBATCHES, WORKLOADS

# With no such file, it would still ask the clouds' metadata servers where it runs.
Path("~/ray_bootstrap_config.yaml").expanduser().write_text("{}")
work, runners = WORKLOADS[NAME], 0 if SETUP == "local" else CORES
ray.init(num_cpus=CORES + 1, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
config = (
    PPOConfig()
    .environment(work.id, disable_env_checking=True)
    .env_runners(
        num_env_runners=runners,
        num_envs_per_env_runner=work.envs // max(runners, 1),
        rollout_fragment_length=work.length,
    )
    .training(
        train_batch_size_per_learner=work.batch,
        minibatch_size=work.batch // MINIBATCHES,
        num_epochs=EPOCHS,
        use_kl_loss=False,
    )
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False})
)
print_rate(config.build_algo().train, work.batch)
