"""Encoders that are easy to feed wrongly."""

import random

import numpy as np
import torch


class Embedded(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.table = torch.nn.Embedding(30, 8)

    def forward(self, ids):
        return self.table(ids)[:, 0]


class Linear(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(int(np.prod(space.shape)), 4)

    def forward(self, x):
        return self.layer(x.flatten(1))


class Jittery(Linear):
    """It draws from all three global generators, in eval mode too."""

    def forward(self, x):
        return super().forward(x) + torch.randn(len(x), 4) + np.random.normal() + random.random()


class MeanOfPresent(Linear):
    def forward(self, present):
        return super().forward(present) / present.sum(1, keepdim=True)


class Centred(Linear):
    def __init__(self, space, in_place):
        super().__init__(space)
        self.in_place = in_place

    def forward(self, x):
        return super().forward(x.sub_(0.5) if self.in_place else x - 0.5)


class Growing(Linear):
    def __init__(self, space):
        super().__init__(space)
        self.register_buffer("history", torch.zeros(0))

    def forward(self, x):
        if self.training:
            self.history = torch.cat([self.history, x.mean()[None]])
        return super().forward(x)


class Convolved(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 2, 3)

    def forward(self, image):
        return self.layer(image).flatten(1)
