"""Environments and encoders that are easy to misread. Each has one right answer, which its docstring gives."""

import random
from collections import namedtuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

ZERO = np.zeros(1, np.float32)


class Plain(gym.Env):
    """An episode is `length` steps, and action 1 pays `pay`."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=1, pay=1.0, **_):
        self.length, self.pay = length, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return ZERO, {}

    def step(self, action):
        self.time += 1
        return ZERO, self.pay * action, self.time >= self.length, False, {}


class Fixed(Plain):
    """Its return is `pay` times `length`, whatever is done. A curriculum can set either."""

    def step(self, action):
        return super().step(1)

    def set_pay(self, pay):
        self.pay = pay


class EveryFifth(Plain):
    """Every fifth episode succeeds, and the others say nothing."""

    episodes = 0

    def step(self, action):
        self.episodes += 1
        return ZERO, 0.0, True, False, {"is_success": True, "goal": True} if self.episodes % 5 == 0 else {}


class Brittle(Plain):
    def step(self, action):
        if self.time == 0 and self.np_random.random() < 0.15:
            raise RuntimeError("the solver diverged")
        return super().step(action)


class Noisy(Plain):
    """It draws from both global generators: from `random` only after a while."""

    steps = 0

    def step(self, action):
        self.steps += 1
        reward = np.random.normal() + action + (random.gauss(0, 1) if self.steps > 50 else 0)
        return np.float32(np.random.uniform(-1, 1, 1)), reward, np.random.rand() < 0.2, False, {}

    def state_dict(self):
        # No module has this class by its name.
        return namedtuple("Counts", "steps")(self.steps)

    def load_state_dict(self, state):
        self.steps = state.steps


class InDefault(Plain):
    """Each episode pays 6, if its list of steps is its own."""

    def __init__(self, steps=[]):  # noqa: B006
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        self.steps.clear()
        return super().reset(seed=seed)

    def step(self, action):
        self.steps.append(action)
        return ZERO, 1.0, len(self.steps) >= 6, False, {}


class InClass(Plain):
    board = {}

    def reset(self, *, seed=None, options=None):
        InClass.board["time"] = 0
        return super().reset(seed=seed)

    def step(self, action):
        InClass.board["time"] += 1
        return ZERO, 1.0, InClass.board["time"] >= 6, False, {}


class Coupon(Plain):
    """Action 1 pays 5, and is legal only at the first of two steps. Time then runs out, so the second is worth 0."""

    def __init__(self, place="method"):
        self.place = place
        if place == "method":
            self.action_masks = self.legal
        if place == "observation":
            self.observation_space = spaces.Dict(time=Plain.observation_space, action_mask=spaces.MultiBinary(2))

    def legal(self):
        return np.array([True, self.time == 0])

    def view(self):
        seen, info = np.float32([min(self.time, 1)]), {}
        if self.place == "attribute":
            self.action_mask = self.legal()
        if self.place == "blocked":
            info["action_mask"] = ~self.legal()
        if (
            self.place == "info"
            or self.place == "not at the end"
            and self.time < 2
            or self.place == "late"
            and self.time
        ):
            info["action_mask"] = self.legal()
        if self.place == "wide":
            info["action_masks"] = np.ones(3)
        return {"time": seen, "action_mask": np.int8(self.legal())} if self.place == "observation" else seen, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.view()

    def step(self, action):
        self.time += 1
        seen, info = self.view()
        return seen, 5.0 * action, False, self.time == 2, info


def coupons(num_envs, place="method", mode="NextStep"):
    makers = [lambda: Coupon(place)] * num_envs
    if mode == "baselines":
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv(makers)
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


class TwoChoices(Plain):
    """Only the first value of each choice is legal, and any other pays 1."""

    action_space = spaces.Dict(arm=spaces.Discrete(2), leg=spaces.Discrete(3))
    info = {"action_mask": {"arm": np.int8([1, 0]), "leg": np.int8([1, 0, 0])}}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        return ZERO, float(action["arm"] + action["leg"]), True, False, self.info


def two_choices(num_envs):
    return gym.vector.SyncVectorEnv([TwoChoices] * num_envs)


class RaisingMask(Plain):
    @property
    def action_mask(self):
        raise RuntimeError("not ready")


class Undeclared(gym.vector.VectorEnv):
    """It resets in the same step, and does not say so. Episodes pay 3 in 3 steps."""

    single_observation_space, single_action_space = Plain.observation_space, Plain.action_space

    def __init__(self, num_envs, gives_final=True):
        self.num_envs, self.gives_final = num_envs, gives_final

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        import torch

        self.time += 1
        seen, ends = np.zeros((self.num_envs, 1), np.float32), np.full(self.num_envs, self.time % 3 == 0)
        info = {"height": torch.full([self.num_envs], 2.0), "contacts": [[1] * own for own in range(self.num_envs)]}
        return (
            seen,
            np.ones(self.num_envs),
            ends,
            ~ends & ends,
            info | ({"final_obs": seen} if ends[0] and self.gives_final else {}),
        )


class Shrinking(Plain):
    def reset(self, *, seed=None, options=None):
        self.action_space = spaces.Discrete(3 if seed is not None else 2)
        return super().reset(seed=seed)


class Clock(Plain):
    """Action 1 pays in the second half of a minute, and 0 in the first."""

    def __init__(self, dtype="float64"):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.second = self.np_random.uniform(0, 60)
        return np.array([1.7e9 + self.second]), {}

    def step(self, action):
        return np.array([1.7e9 + self.second + 1]), float(action == (self.second > 30)), True, False, {}


class Catalogue(Plain):
    """Each of 30 IDs has an answer, which pays 1."""

    observation_space = spaces.Box(0, 29, (1,), np.int64)
    answers = np.random.default_rng(1).integers(2, size=30)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.entry = self.np_random.integers(30, size=1)
        return self.entry, {}

    def step(self, action):
        return self.entry, float(action == self.answers[self.entry[0]]), True, False, {}


class Team(Plain):
    def step(self, action):
        return ZERO, [1.0, 0.0], True, False, {}


class Unsaved(Plain):
    possible_agents = ["me"]

    def state_dict(self):
        return np.zeros(200_000)

    def load_state_dict(self, state):
        pass


class Pair(ParallelEnv):
    """It ends after four steps, as RLlib's do, and each agent has then had 4."""

    metadata = {}
    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return Plain.observation_space

    def action_space(self, agent):
        return Plain.action_space

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.possible_agents[:]
        return self.each(ZERO), self.each({})

    def step(self, actions):
        self.time += 1
        return self.each(ZERO), self.each(1.0), {"__all__": self.time == 4}, {"__all__": False}, {}


class Legacy(Pair):
    """The first agent dies at once, and is paid its action two steps later."""

    def step(self, actions):
        self.time += 1
        self.will = actions.get("first", getattr(self, "will", 0))
        seen, rewards = self.each(ZERO), self.each(0.0) | ({"first": float(self.will)} if self.time == 3 else {})
        ends = {name: name == "first" or self.time == 3 for name in self.agents}
        self.agents = [name for name in self.agents if not ends[name]]
        return seen, rewards, ends, dict.fromkeys(ends, False), {}


class Podium(Pair):
    """Its three seats always get 3, 10 and -13."""

    possible_agents = ["a", "b", "c"]

    def step(self, actions):
        result = self.each(ZERO), {"a": 3.0, "b": 10.0, "c": -13.0}, self.each(True), self.each(False), {}
        self.agents = []
        return result


class Entities(Pair):
    """An observation flags the entities that are there, and some always are. The first agent dies early."""

    def observation_space(self, agent):
        return spaces.MultiBinary(3)

    def each(self, value):
        return super().each(np.int8([1, 0, 1]) if value is ZERO else value)

    step = Legacy.step


class Crowd(AECEnv):
    metadata = {}

    def __init__(self, agents):
        self.possible_agents = [f"agent_{number}" for number in range(agents)]

    observation_space, action_space = Pair.observation_space, Pair.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.turn = Listed(self.possible_agents), 0
        self.agent_selection, self.infos, self.rewards = self.agents[0], {}, {}

    def last(self):
        return ZERO, 0.0, False, False, {}

    def step(self, action):
        self.turn += 1
        self.agent_selection = self.agents[self.turn % len(self.agents)]
        assert self.agents.readings < 5, "all agents are looked at in every turn"


class Listed(list):
    readings = 0

    def __iter__(self):
        self.readings += 1
        return super().__iter__()


class Swarm(Pair):
    """Sixty-four agents, each with a large observation."""

    possible_agents = list(range(64))
    seen = spaces.Box(0, 1, (20_000,), np.float32)

    def observation_space(self, agent):
        return self.seen

    def each(self, value):
        return super().each(self.seen.low if value is ZERO else value)


class Doubled(gym.Wrapper):
    """It changes observations in a `step` of its own."""

    def step(self, action):
        seen, *rest = self.env.step(action)
        return 2 * seen, *rest


class Shaped(gym.Wrapper):
    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, reward + 1, *rest


class Scaled(gym.wrappers.NormalizeReward):
    pass
