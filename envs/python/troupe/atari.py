"""Atari's standard preprocessing (Mnih et al., 2015), straight on the emulator and with no OpenCV."""

from __future__ import annotations

import math
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from troupe.channel import Unusable

Frames = NDArray[np.uint8]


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
        self.ale, self.moves, self.skip, self.noops = game.ale, game._action_set, skip, noops
        height, width = self.ale.getScreenDims()
        top, bottom = crop or (0, height)
        if not 0 <= top < bottom <= height:
            raise Unusable(f"crop is {[top, bottom]}\n  fix: give two rising rows of the screen, from 0 to {height}")
        self.kept, self.contrast = slice(top, bottom), contrast
        self.metadata = {**env.metadata, "render_fps": 60 / skip}
        self.screens = np.zeros((2, height, width), np.uint8)
        self.rows, self.columns = area_weights(size, bottom - top), area_weights(size, width).T.copy()
        self.frames = np.zeros((stack, size, size), np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self.frames.shape, np.uint8)

    def frame(self) -> NDArray[Any]:
        brightest = np.maximum(self.screens[0, self.kept], self.screens[1, self.kept]).astype(np.float32)
        shorter = self.rows @ brightest.reshape(-1, self.rows.shape[1], brightest.shape[1])
        resized: NDArray[Any] = shorter.reshape(-1, len(self.columns)) @ self.columns
        if self.contrast:
            background = np.bincount((resized + 0.5).astype(np.uint8).ravel()).argmax()
            resized = np.minimum(np.abs(resized - float(background)) * self.contrast, 255)
        return resized.reshape(self.frames.shape[1:]) + 0.5

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Frames, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self.noops + 1)):
            self.ale.act(self.moves[0])
            if self.ale.game_over():
                self.env.reset()
        for screen in self.screens:
            self.ale.getScreenGrayscale(screen)
        self.frames[:] = self.frame()
        return self.frames.copy(), {}

    def step(self, action: Any) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        for left in reversed(range(self.skip)):
            reward += self.ale.act(self.moves[action])
            if left < 2:
                self.ale.getScreenGrayscale(self.screens[left])
        self.frames[:-1] = self.frames[1:]
        self.frames[-1] = self.frame()
        return self.frames.copy(), reward, self.ale.game_over(with_truncation=False), self.ale.game_truncated(), {}
