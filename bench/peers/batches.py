"""EnvPool and PettingZoo as Stable-Baselines3's vector environments."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class Batch(VecEnv):
    """Only stepping is needed."""

    def step_async(self, actions: Any) -> None:
        self.actions = actions

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def unused(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    close = set_attr = env_method = env_is_wrapped = unused


class Pool(Batch):
    """It counts a step that only resets, which troupe does not."""

    def __init__(self, name: str, count: int, threads: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(name, num_envs=count, num_threads=threads)
        self.infos: list[dict[str, Any]] = [{}] * count
        super().__init__(count, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self.pool.step(self.actions)
        return observations, rewards, terminated | truncated, self.infos


class Games(Batch):
    """Each agent of each game is an environment. A game's agents all end together."""

    def __init__(self, make: Any, count: int) -> None:
        self.games = [make() for _ in range(count)]
        game = self.games[0]
        agent = game.possible_agents[0]
        super().__init__(count * len(game.possible_agents), game.observation_space(agent), game.action_space(agent))

    def reset(self) -> Any:
        return np.array([own for game in self.games for own in game.reset()[0].values()])

    def step_wait(self) -> Any:
        rows = []
        for game, actions in zip(self.games, self.actions.reshape(len(self.games), -1)):
            observations, rewards, *_ = game.step(dict(zip(game.agents, actions)))
            is_over = not game.agents
            shown = game.reset()[0] if is_over else observations
            rows += [(shown[agent], reward, is_over) for agent, reward in rewards.items()]
        return *map(np.array, zip(*rows)), [{}] * self.num_envs
