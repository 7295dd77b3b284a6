"""Atari's standard preprocessing, as the presets apply it."""

from ._host.atari import Atari

__all__ = ["Atari"]
