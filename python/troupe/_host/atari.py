"""Atari's standard preprocessing (Mnih et al., 2015), as in Gymnasium's `AtariPreprocessing` but with no OpenCV."""

from __future__ import annotations

import math
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from . import waivers
from .channel import Unusable, notice
from .masks import layers

Frames = NDArray[np.uint8]
# Wrappers that `gymnasium.make` adds, and that change no step.
INERT = (gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)
# The first steps, in which the rows that a crop hides are watched. A score changes in few of them.
WATCHED, MOST_CHANGES = 400, 60


def notice_raw(env: Any) -> None:
    is_game = type(getattr(env, "unwrapped", None)).__name__ == "AtariEnv"
    if is_game and env.observation_space is env.unwrapped.observation_space and len(env.observation_space.shape) > 1:
        notice(
            "the policy sees Atari's raw screens, one at a time\n  fix: --set preset=atari has the usual preprocessing"
        )


def area_weights(new: int, old: int) -> NDArray[np.float32]:
    """The share of each new pixel that each old one covers, along one axis, until the pattern repeats."""
    new, old = new // math.gcd(new, old), old // math.gcd(new, old)
    edges, pixels = np.arange(new + 1)[:, None] * (old / new), np.arange(old)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    weights: NDArray[np.float32] = (overlap.clip(0) * (new / old)).astype(np.float32)
    return weights


class Atari(gymnasium.Wrapper[Frames, Any, Any, Any]):
    """Random no-ops at the start, frame skip with a maximum over the last two, grey, resized and stacked.

    An episode is a whole game and rewards are raw, so that returns are the game's score. `crop` is the
    first row of the screen to keep and the first to leave out again. With a `contrast`, a pixel is
    that many times its difference from the frame's commonest shade, so that the background is 0.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        size: int = 84,
        skip: int = 4,
        stack: int = 4,
        noops: int = 30,
        crop: tuple[int, int] | None = None,
        contrast: float | None = None,
    ):
        super().__init__(env)
        game: Any = env.unwrapped
        if not hasattr(game, "ale"):
            raise Unusable('troupe:Atari wraps only ALE\'s games\n  fix: set preset = "none", or wrappers = []')
        if min(size, skip, stack) < 1 or noops < 0:
            raise Unusable("troupe:Atari has a size, skip or stack below 1, or negative noops\n  fix: raise it")
        self.game, self.ale, self.moves, self.skip, self.noops = game, game.ale, game._action_set, skip, noops
        if skip > 1 and game._frameskip != 1:
            notice(f"troupe:Atari skips {skip} frames, in place of the game's own frameskip of {game._frameskip}")
            game._frameskip = 1
        inner = list(layers(env))[:-1]
        if game._obs_type == "ram" or any(isinstance(layer, gymnasium.ObservationWrapper) for layer in inner):
            waivers.refuse(
                None,
                "troupe:Atari reads the screen itself, so `obs_type` and observation wrappers before it have no effect",
                "for the RAM, leave troupe:Atari out, or set preset = none; put other wrappers after it",
            )
        is_plain = type(game).__name__ == "AtariEnv" and game._frameskip == 1 and not getattr(game, "continuous", False)
        # Going straight to the emulator saves a copy of each screen. Nothing in between may want to see a step.
        self.is_direct = is_plain and all(type(layer) in INERT for layer in inner)
        height, width = self.ale.getScreenDims()
        top, bottom = crop or (0, height)
        if not 0 <= top < bottom <= height:
            raise Unusable(f"crop is {[top, bottom]}\n  fix: give two rising rows of the screen, from 0 to {height}")
        self.kept, self.contrast = slice(top, bottom), contrast
        self.to_watch, self.changes, self.hidden = WATCHED if crop else 0, 0, b""
        self.metadata = {**env.metadata, "render_fps": 60 / skip}
        self.screens = np.zeros((2, height, width), np.uint8)
        self.rows, self.columns = area_weights(size, bottom - top), area_weights(size, width).T.copy()
        self.frames = np.zeros((stack, size, size), np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self.frames.shape, np.uint8)

    def frame(self) -> NDArray[Any]:
        brightest = np.maximum(self.screens[0], self.screens[1], out=self.screens[0])[self.kept].astype(np.float32)
        shorter = self.rows @ brightest.reshape(-1, self.rows.shape[1], brightest.shape[1])
        resized: NDArray[Any] = shorter.reshape(-1, len(self.columns)) @ self.columns
        if self.contrast:
            background = np.bincount((resized + 0.5).astype(np.uint8).ravel()).argmax()
            resized = np.minimum(np.abs(resized - float(background)) * self.contrast, 255)
        return resized.reshape(self.frames.shape[1:]) + 0.5

    def watch_crop(self) -> None:
        before, self.hidden = self.hidden, np.delete(self.screens[0], self.kept, axis=0).tobytes()
        self.changes += self.hidden != before
        self.to_watch -= 1
        if self.changes == MOST_CHANGES:
            waivers.refuse(
                "cropped-game",
                f"something moves outside rows {self.kept.start} to {self.kept.stop}, which troupe:Atari's `crop` "
                "keeps, so the policy would not see all of the game",
                "set `wrappers` with a wider crop, or none",
            )

    def wait(self) -> bool:
        """One no-op, which some games have no action for. Returns whether that ended the episode."""
        noop = type(self.moves[0]).NOOP
        if self.is_direct or noop not in self.moves or getattr(self.game, "continuous", False):
            self.ale.act(noop)
            return bool(self.ale.game_over())
        return any(self.env.step(self.moves.index(noop))[2:4])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Frames, dict[str, Any]]:
        info = self.env.reset(seed=seed, options=options)[1]
        for _ in range(self.np_random.integers(1, self.noops + 1) if self.noops else 0):
            if self.wait():
                info = self.env.reset(options=options)[1]
        self.ale.getScreenGrayscale(self.screens[0])
        self.screens[1] = 0
        self.frames[:] = self.frame()
        return self.frames.copy(), {**info, **self.game._get_info()}

    def step(self, action: Any) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for left in reversed(range(self.skip)):
            if self.is_direct:
                reward = self.ale.act(self.moves[action])
                is_over = self.ale.game_over()
            else:
                _, reward, terminated, truncated, info = self.env.step(action)
                is_over = terminated or truncated
            total += float(reward)
            if is_over:
                break
            if left < 2:
                self.ale.getScreenGrayscale(self.screens[left])
        if self.is_direct:
            terminated, truncated = self.ale.game_over(with_truncation=False), self.ale.game_truncated()
            info = self.game._get_info()
        self.frames[:-1] = self.frames[1:]
        self.frames[-1] = self.frame()
        if self.to_watch:
            self.watch_crop()
        return self.frames.copy(), total, terminated, truncated, info
