"""PyTorch encoders for the tests."""

import os
import time
from pathlib import Path

import torch
from torch import nn


class Stateful(nn.Module):
    def __init__(self, space, width=8):
        super().__init__()
        self.frozen = nn.Linear(space.shape[0], width).requires_grad_(False)
        self.rest = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.2), nn.LazyLinear(width))
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        assert self.training == torch.is_grad_enabled()
        if self.training:
            self.rows = self.rows + x.shape[0]
        return self.rest(self.frozen(x))


class Viewing(nn.Module):
    """Takes the nested observation of `tasks.Sides`, and checks what it is given."""

    def __init__(self, space):
        super().__init__()
        assert space["arm"][1]["eye"].shape == (1, 6, 6) and space["z"].n == 2
        self.convolution = nn.Conv2d(1, 3, 3)

    def forward(self, x):
        eye = x["arm"][1]["eye"]
        assert eye.shape[1:] == (1, 6, 6) and x["arm"][0].shape[1:] == (1,) and x["z"].shape[1:] == (2,)
        return torch.cat([self.convolution(eye).view(eye.shape[0], -1), x["z"]], 1)


class Faulty(nn.Linear):
    """It goes wrong in the learner, in its sixth minibatch."""

    def __init__(self, space, how):
        super().__init__(space.shape[0], 4)
        self.how, self.steps = how, 0
        assert how != "making", "no such encoder"

    def forward(self, x):
        self.steps += self.training
        result = super().forward(x)
        if self.how == "shape":
            return result[:, None]
        if self.steps < 6 or Path("spent").exists():
            return result
        if self.how in ("crash", "hang"):
            Path("spent").touch()
            os.abort() if self.how == "crash" else time.sleep(1000)
        return result * torch.nan if self.how == "nan" else result[1 // 0]
