"""The encoder that the GPU check trains."""

from torch import nn


class Small(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 16), nn.LayerNorm(16), nn.Tanh())
