"""Environments with the habits that real ones have. Each is a small change to `Coin`, whose best return is 6."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Coin(gymnasium.Env):
    """Call the side that is shown, six times. Any other action than 0 and 1 is illegal."""

    observation_space, action_space, worth = Box(0, 1, (1,)), Discrete(2), 1

    def toss(self):
        self.side = int(self.np_random.integers(2))
        return self.look()

    def look(self):
        return np.float32([self.side])

    def notes(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 6
        return self.toss(), self.notes()

    def step(self, action):
        self.left, self.action, reward = self.left - 1, action, self.worth * float(np.all(action == self.side))
        return self.toss(), reward, self.left == 0, False, self.notes()


class Acrobot(Coin):
    """Gymnasium has an ID of this name."""


class Pennies(Coin):
    worth = 2e-5


class Throttle(Coin):
    action_space = Box(-0.1, 0.1, (1,), np.float64)


TABLE = {}


class OnOneTable(Coin):
    side = property(lambda self: TABLE["side"], lambda self, side: TABLE.update(side=side))


class InTheClass(Coin):
    def toss(self):
        InTheClass.side = int(self.np_random.integers(2))
        return self.look()


class OutsidePython(Coin):
    side = property(lambda self: int(os.environ["SIDE"]), lambda self, side: os.environ.update(SIDE=str(side)))


class Wanders(Coin):
    def __init__(self):
        os.chdir("levels")


class Strict(Coin):
    action_space, legal = Discrete(5), np.int8([1, 1, 0, 0, 0])

    def notes(self):
        return {"illegal": getattr(self, "action", 0) > 1}


class MaskInside(Strict):
    observation_space = Dict(board=Coin.observation_space, action_mask=MultiBinary(5))

    def look(self):
        return {"board": super().look(), "action_mask": self.legal}


class MaskProperty(Strict):
    action_masks = property(lambda self: self.legal)


class MaskInSingular(Strict):
    def action_mask(self):
        return self.legal


class MaskComesLate(Strict):
    def notes(self):
        return {"action_mask": self.legal} if self.left < 6 else {}


class MaskOfAnotherSize(MaskInside):
    action_space = Discrete(3)


class MaskParts(Coin):
    def __init__(self, space, mask):
        self.action_space = {
            "dict": Dict(a=Discrete(2), b=MultiDiscrete([2, 2])),
            "tuple": Tuple([Discrete(2), Discrete(3)]),
            "multi": MultiDiscrete([2, 3]),
        }[space]
        self.action_masks = lambda: mask

    def step(self, action):
        return super().step(0)


class Drawn(Coin):
    """The side is whether a bar lies or stands, anywhere in a picture."""

    def __init__(self, dtype="float32", low=0, high=1, ink=1):
        self.observation_space, self.ink = Box(low, high, (10, 10, 2), np.dtype(dtype).type), ink

    def look(self):
        picture, (y, x) = np.zeros((10, 10, 2), self.observation_space.dtype), self.np_random.integers(7, size=2)
        picture[y : y + 1 + 2 * self.side, x : x + 3 - 2 * self.side, 1] = self.ink
        return picture


class SizedByItsLevel(Coin):
    def reset(self, **options):
        self.action_space = Discrete(3)
        return super().reset(**options)


class Scaled(Coin):
    observation_space = Dict(gauge=Box(-np.inf, np.inf, (2,), np.float64))

    def __init__(self, unit=1.0, offset=0.0):
        self.unit, self.offset = unit, offset

    def look(self):
        return {"gauge": np.array([0, self.offset + self.unit * self.side])}


class Chatty(Coin):
    def notes(self):
        rare = {"fell": True} if self.np_random.random() < 0.25 else {}
        return {"cost": {"fuel": 2.5, "deep": {"er": 3}}, "boxed": np.array([[7]]), "odds": np.inf, **rare}


class FromGym(Coin):
    def reset(self):
        return super().reset()[0]


class FromRllib(Coin):
    def __init__(self, env_config):
        pass


class Echo(Coin):
    def __init__(self, **arguments):
        with open("arguments.txt", "w") as file:
            file.write(repr(dict(sorted(arguments.items()))))


class Vast(Coin):
    def __init__(self):
        with open("made.txt", "a") as file:
            file.write(".")
        self.observation_space = Box(0, 1, (4_200_000,))

    def look(self):
        return np.zeros(4_200_000, np.float32)


class Everything(Coin):
    """All that the first rules and the second read differently."""

    observation_space = Dict(action_mask=MultiBinary(2), faint=Box(0, 1, (1,)), map=Box(0, 1, (4, 4, 1)))

    def __init__(self, **arguments):
        self.worth = 1 + sum(isinstance(value, str) for value in arguments.values())

    def reset(self, **options):
        self.action_space = Discrete(2, start=0) if self.worth == 1 else Discrete(3)
        return super().reset(**options)

    def look(self):
        return {"action_mask": [1, 1], "faint": [1e-4 * self.side], "map": np.full((4, 4, 1), self.side, np.float32)}
