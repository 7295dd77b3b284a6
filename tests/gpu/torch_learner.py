"""Prints the samples a second of PPO's update in eager PyTorch, on the network and batch that check.py gives troupe."""

import sys
import time

import torch
from torch import nn

is_cnn, rows, epochs, minibatches = sys.argv[1] == "cnn", *map(int, sys.argv[2:5])
device = torch.device(sys.argv[5] if sys.argv[5:] else "cuda")


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


if is_cnn:
    layers = [
        nn.Conv2d(4, 32, 8, 4),
        nn.Conv2d(32, 64, 4, 2),
        nn.Conv2d(64, 64, 3),
        nn.Sequential(nn.Flatten(), nn.Linear(3136, 512)),
    ]
    parts = [
        nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU()))),
        nn.Linear(512, 2),
        nn.Linear(512, 1),
    ]
    rollout = torch.randint(256, (rows, 4, 84, 84), dtype=torch.uint8)
else:
    parts, rollout = [nn.Identity(), mlp(2), mlp(1)], torch.randn(rows, 4)
torso, policy, value = network = nn.ModuleList(parts).to(device)
optimiser = torch.optim.Adam(network.parameters(), 1e-4, eps=1e-5, fused=True)
actions, (old, advantages, targets) = torch.randint(2, (rows, 1), device=device), torch.randn(3, rows, device=device)


def update():
    observations = rollout.to(device)
    features = lambda picked: torso(observations[picked] / 255 if is_cnn else observations[picked])  # noqa: E731
    with torch.no_grad():
        value(features(slice(None)))
    for _ in range(epochs):
        for picked in torch.randperm(rows, device=device).chunk(minibatches):
            hidden, advantage = features(picked), advantages[picked]
            logs, advantage = policy(hidden).log_softmax(1), (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (logs.gather(1, actions[picked])[:, 0] - old[picked]).exp()
            loss = (
                -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
                + 0.01 * (logs.exp() * logs).sum(1).mean()
            )
            optimiser.zero_grad()
            (loss + 0.5 * (value(hidden)[:, 0] - targets[picked]).square().mean()).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimiser.step()
    return loss.item()


update()
began, updates = time.perf_counter(), 0
while time.perf_counter() - began < 5:
    update()
    updates += 1
print(updates * rows / (time.perf_counter() - began))
