"""The built-in algorithms in Python, to read, subclass or copy. Each has its built-in's weights and defaults."""

from .dqn import DQN
from .ppo import PPO
from .sac import SAC
from .td3 import TD3

__all__ = ["DQN", "PPO", "SAC", "TD3"]
