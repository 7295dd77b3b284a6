"""Vector, PettingZoo and saved environments whose values are known."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from pettingzoo import AECEnv, ParallelEnv

# With a discount of ½: of `Chain`'s positions when it terminates, and when it is cut off.
CHAIN_VALUES = {False: [3, 4, 4], True: [11 / 3, 16 / 3, 20 / 3]}
SEEN = spaces.Box(0, 1, (4,))
TWO = spaces.Discrete(2)


def hot(position):
    return np.eye(4, dtype=np.float32)[position]


class Chain(gymnasium.Env):
    """Pays 1, 2 and 4, and then ends back at position 1. With `masked`, the illegal action raises."""

    observation_space, action_space = SEEN, TWO

    def __init__(self, cut=False, masked=False):
        self.cut, self.masked = cut, masked

    def info(self):
        return {"action_mask": np.eye(2, dtype=np.int8)[self.position % 2]} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return hot(0), self.info()

    def step(self, action):
        assert not self.masked or action == self.position % 2
        reward, is_last = 2.0**self.position, self.position == 2
        self.position = 1 if is_last else self.position + 1
        info = {**self.info(), "paid": reward, "is_success": is_last}
        return hot(self.position), reward, is_last and not self.cut, is_last and self.cut, info


def chains(num_envs, mode, **arguments):
    makers = [partial(Chain, **arguments)] * num_envs
    if mode == "baselines":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv(makers)
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode(mode))


def four_chains(num_envs):
    return chains(4, "NextStep")


def pool(num_envs):
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs)


class Batch(VectorEnv):
    """Pays for action 1, in episodes of random length. It fails once, if it is told how."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_fps": 10}
    single_observation_space, single_action_space = spaces.Dict({"x": SEEN, "n": TWO}), TWO

    def __init__(self, num_envs, how=None, render_mode=None):
        self.num_envs, self.how, self.steps = num_envs, how, 0

    def observe(self):
        return {"x": self.np_random.random((self.num_envs, 4)), "n": np.zeros(self.num_envs, int)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_over = np.zeros(self.num_envs, bool)
        return self.observe(), {}

    def step(self, actions):
        self.steps += 1
        if self.how and self.steps == 40 and not Path("failed").exists():
            Path("failed").touch()
            time.sleep(60 * (self.how == "hang"))
            raise RuntimeError("the batch broke")
        rewards = np.where(self.is_over, np.nan, actions)
        self.is_over = ~self.is_over & (self.np_random.random(self.num_envs) < 0.2)
        return self.observe(), rewards, self.is_over, np.zeros(self.num_envs, bool), {}

    def render(self):
        return tuple(np.zeros((self.num_envs, 8, 8, 3), np.uint8))

    def state_dict(self):
        return {"is_over": self.is_over}

    def load_state_dict(self, state):
        self.is_over = state["is_over"]


class Like:
    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return TWO


class Solo(Like, ParallelEnv):
    """Gymnasium's CartPole, as a game of one."""

    possible_agents = ["pole"]

    def __init__(self):
        self.inner = short_cartpole()

    def observation_space(self, agent):
        return self.inner.observation_space

    def reset(self, seed=None, options=None):
        self.agents = ["pole"]
        return tuple({"pole": own} for own in self.inner.reset(seed=seed))

    def step(self, actions):
        result = self.inner.step(actions["pole"])
        self.agents = [] if result[2] or result[3] else ["pole"]
        return tuple({"pole": own} for own in result)


def short_cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=20)


class Relay(Like, ParallelEnv):
    """Each runner is a `Chain`, which starts so many steps in. The early one dies, and the late one is cut off."""

    possible_agents = ["early", "late"]

    def __init__(self, stranger=False):
        self.stranger = stranger

    def reset(self, seed=None, options=None):
        self.chains, self.clock, self.agents = {"early": Chain()}, 0, ["early"]
        return {"early": self.chains["early"].reset()[0]}, {"early": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        results = {agent: self.chains[agent].step(action) for agent, action in actions.items()}
        self.clock += 1
        if self.clock == 2:
            name = "stranger" if self.stranger else "late"
            self.chains[name] = Chain(cut=True)
            results[name] = self.chains[name].reset()[0], 0.0, False, False, {}
        self.agents = [agent for agent, own in results.items() if not (own[2] or own[3])]
        return tuple({agent: own[part] for agent, own in results.items()} for part in range(5))


class Signal(Like, ParallelEnv):
    """Both are paid 1 or 3 for their one move, and only `state()` says which. The second has other spaces."""

    possible_agents = ["scout", "base"]

    def action_space(self, agent):
        return TWO if agent == "scout" else spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        self.np_random = np.random.default_rng(seed) if seed is not None else self.np_random
        self.agents, self.pay = self.possible_agents[:], self.np_random.choice([1.0, 3.0])
        return dict.fromkeys(self.agents, hot(0)), {}

    def state(self):
        return np.array([1000 + self.pay])

    def step(self, actions):
        agents, self.agents = self.agents, []
        return tuple(dict.fromkeys(agents, own) for own in (hot(0), self.pay, True, False, {}))


class Match(Like, ParallelEnv):
    """Both are paid for each move that is the position's parity."""

    possible_agents = ["left", "right"]

    def __init__(self, real=False):
        self.real = real

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if self.real else TWO

    def reset(self, seed=None, options=None):
        self.agents, self.position = self.possible_agents[:], 0
        return dict.fromkeys(self.agents, hot(0)), {}

    def step(self, actions):
        rewards = {agent: float((np.ravel(own)[0] > 0) == self.position % 2) for agent, own in actions.items()}
        self.position += 1
        agents, self.agents = self.agents, self.agents if self.position < 3 else []
        shared = [dict.fromkeys(agents, own) for own in (hot(self.position), not self.agents, False, {})]
        return shared[0], rewards, *shared[1:]


class Turns(Like, AECEnv):
    """Each is a `Chain`, and is paid only when the other has moved. Blind ones see only their first position."""

    possible_agents = ["first", "second"]

    def __init__(self, cut=False, blind=False):
        self.cut, self.blind = cut, blind

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = self.possible_agents[:], "first", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        position = [0, 1, 2, 1][(self.moves + (agent == "first")) // 2]
        return hot(3 if self.blind and position else position)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        other = self.agent_selection = "second" if agent == "first" else "first"
        self._cumulative_rewards[agent] = 0.0
        self.rewards = {other: 2.0 ** ((self.moves - 1) // 2) if self.moves else 0.0, agent: 4.0 * (self.moves == 5)}
        self.moves += 1
        if self.moves == 6:
            (self.truncations if self.cut else self.terminations).update(first=True, second=True)
        self._accumulate_rewards()


class Nim(AECEnv):
    """Whoever takes the last of 10 to 13 stones wins, taking one to three at a time. Masks are in `info`."""

    possible_agents = ["player_0", "player_1"]
    metadata = {"render_fps": 5}

    def __init__(self, render_mode=None):
        super().__init__()

    def observation_space(self, agent):
        return spaces.Box(0, 1, (14,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.np_random = np.random.default_rng(seed) if seed is not None else self.np_random
        self.agents, self.agent_selection = self.possible_agents[:], "player_0"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.leave(int(self.np_random.integers(10, 14)))

    def leave(self, stones):
        self.stones = stones
        self.infos = {agent: {"action_mask": np.arange(3) < stones} for agent in self.agents}

    def observe(self, agent):
        return np.eye(14, dtype=np.float32)[self.stones]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        assert action < self.stones
        self.agent_selection = self.possible_agents[agent == "player_0"]
        self.leave(self.stones - action - 1)
        if not self.stones:
            self.rewards, self.terminations = {agent: 1, self.agent_selection: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()

    def render(self):
        return np.full((8, 8, 3), self.stones, np.uint8)


class SavedNim(Nim):
    def state_dict(self):
        return {name: own for name, own in vars(self).items() if name != "np_random"}

    def load_state_dict(self, state):
        vars(self).update(state)


class Corridor(gymnasium.Env):
    """Pays only for reaching the door at its end, by a key that differs at each place. A wrong key goes back."""

    observation_space, action_space = spaces.Box(0, 1, (32,)), spaces.Discrete(4)
    KEYS = np.random.default_rng(0).integers(4, size=32)

    def __init__(self, length=12, log=None, slips=0.0):
        self.length, self.log, self.slips = length, log, slips

    def set_length(self, length):
        self.length = length

    def observe(self):
        return np.eye(32, dtype=np.float32)[self.place]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        if self.log:
            with open(self.log, "a") as log:
                print(os.getpid(), self.length, file=log)
        return self.observe(), {}

    def step(self, action):
        if self.np_random.random() >= self.slips:
            self.place = self.place + 1 if action == self.KEYS[self.place] else 0
        is_there = self.place >= self.length
        return self.observe(), float(is_there), is_there, False, {"is_success": is_there, "cost": {"time": 1}}


class SavedCorridor(Corridor):
    """Its state leaves out the length, which only the calls bring back."""

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class BrittleCorridor(SavedCorridor):
    """At its 50th move it is killed once in a whole run, or raises every time."""

    def __init__(self, how):
        super().__init__()
        self.how, self.moves = how, 0

    def step(self, action):
        self.moves += 1
        if self.moves == 50 and self.how == "always":
            raise RuntimeError("the floor gave way")
        if self.moves == 50 and self.how == "once" and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

    def state_dict(self):
        return {**super().state_dict(), "moves": self.moves}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.moves = state["moves"]


for kind in (Corridor, SavedCorridor, BrittleCorridor):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=30)


def normalised(num_envs):
    from stable_baselines3.common.vec_env import VecNormalize

    return VecNormalize(chains(num_envs, "baselines"))
