"""Environments and small algorithms for the tests of users' own algorithms."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import troupe
from troupe import ops
from troupe.algorithms import DQN, PPO


class Tunnel(gymnasium.Env):
    """Only its far end pays, and a random walk gets there once in millions of episodes."""

    observation_space, action_space = Box(0, 1, (30,)), Discrete(2)

    def reset(self, seed=None, options=None):
        self.place = self.steps = 0
        return np.eye(30, dtype="f")[0], {}

    def step(self, action):
        self.place, self.steps = max(0, self.place + (1 if action == self.place % 2 else -1)), self.steps + 1
        is_there = self.place == 29
        return np.eye(30, dtype="f")[self.place], float(is_there), is_there, self.steps == 36, {}


class Tolls(gymnasium.Env):
    """Action 1 pays 1 and costs 1 where the observation is 1, and elsewhere pays 0.2 for the same cost."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def look(self):
        self.side = self.np_random.integers(2)
        return np.float32([self.side])

    def step(self, action):
        reward, self.steps = action * (1.0 if self.side else 0.2), self.steps + 1
        return self.look(), reward, False, self.steps == 10, {"cost": float(action)}


class Deaf(Tolls):
    def step(self, action):
        return super().step(1)


class Lottery(gymnasium.Env):
    """One step, whose reward is uniform from 0 to 1 more than the action."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), self.np_random.random() * (1 + action), True, False, {}


class Counter(gymnasium.Env):
    """Its observation and its `info` count its steps. The third terminates; every other episode is cut at step 2."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)
    episodes = 0

    def reset(self, seed=None, options=None):
        self.steps, self.episodes = 0, self.episodes + 1
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        is_cut = self.steps == 2 and self.episodes % 2 == 0
        return np.float32([self.steps]), 1.0, self.steps == 3, is_cut, {"count": {"steps": self.steps}}


def counters(num_envs, mode):
    return gymnasium.vector.SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)


class Showing:
    def learn(self, step):
        super().learn(step)
        self.show("next", step.next_observation)
        self.show("count", step.info("count.steps"))
        self.show("lacking", step.info("lacking", default=7))


class ShowingPPO(Showing, PPO):
    pass


class ShowingDQN(Showing, DQN):
    defaults = {"replay": {"n_step": 1, "start": 0}}


class Curious(PPO):
    bonus: float = 0.5

    def setup(self):
        super().setup()
        self.fixed = self.network("fixed", hidden=[8], outputs=4)
        self.guess = self.network("guess", hidden=[8], outputs=4)

    def surprise(self, step):
        return ((self.guess(step.next_observation) - self.fixed(step.next_observation).detach()) ** 2).mean(-1)

    def reward(self, step):
        mean, _ = self.running_statistics("surprise", self.surprise(step))
        return step.reward + self.bonus * (self.surprise(step) - mean) + 0.01 * self.noise(1)

    def losses(self, step):
        return super().losses(step) | {"surprise": self.surprise(step)}


class Boltzmann(troupe.distributions.Distribution):
    """A way of acting that troupe does not have."""

    def __init__(self, values, noise):
        self.values, self.noise = values, noise

    def mode(self):
        return self.values.sort(descending=True).indices[:, :1]

    def sample(self):
        return (self.values.softmax().cumsum(-1) < self.noise(1, uniform=True)).sum(-1).clamp(max=1)

    def probabilities(self):
        return self.values.softmax()


class SoftQ(troupe.Algorithm):
    learns_from = "replay"

    def setup(self):
        self.policy = self.policy_network(outputs=self.actions.count)

    def act(self, observation):
        return Boltzmann(self.policy(observation), self.noise)

    def learn(self, step):
        target = step.reward + step.discount * self.policy(step.next_observation).logsumexp(-1)
        error = ops.chosen(step.action, self.policy(step.observation)) - target.detach()
        self.descend(self.policy, 0.5 * (error**2).mean())
