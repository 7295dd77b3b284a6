"""Prints the samples a second of PPO's update in PyTorch: eager, with CUDA graphs, and compiled too.

    torch_learner.py WORKLOAD ENVS LENGTH [DEVICE]

The networks, epochs and minibatches are those that speed.py gives troupe. The rollout is on the card already, as
troupe's is. Images are channels last. The LSTM is cuDNN's, which unlike troupe's never resets within a rollout.
"""

import sys

import torch
from torch import nn
from torch_graphs import captured, compiled, report

EPOCHS = MINIBATCHES = 4
workload, envs, length = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
device = torch.device(sys.argv[4] if sys.argv[4:] else "cuda")
# With memory, a minibatch is made of whole rollouts.
sequences, steps = (envs, length) if workload == "lstm" else (envs * length, 1)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


if "cnn" in workload:
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(3136, 512)]
    parts = [
        nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU()))),
        nn.Linear(512, 2),
        nn.Linear(512, 1),
    ]
    del parts[0][7]
    rollout = torch.randint(256, (sequences, steps, 84, 84, 4), dtype=torch.uint8, device=device)
else:
    torso, width = (nn.Sequential(nn.Linear(4, 64), nn.Tanh()), 64) if workload == "lstm" else (nn.Identity(), 4)
    parts, rollout = [torso, mlp(width, 2), mlp(width, 1)], torch.randn(sequences, steps, 4)
lstm = nn.LSTM(64, 64, batch_first=True).to(device)
torso, policy, value = network = nn.ModuleList(parts).to(device, memory_format=torch.channels_last)
parameters = [*network.parameters(), *(lstm.parameters() if workload == "lstm" else [])]
optimiser = torch.optim.Adam(parameters, 1e-4, eps=1e-5, fused=True, capturable=device.type == "cuda")
observations = rollout.to(device)
actions = torch.randint(2, (sequences, steps), device=device)
old, advantages, targets = torch.rand(3, sequences, steps, device=device)
picked = torch.arange(sequences // MINIBATCHES, device=device)


def embed(rows):
    x = observations[rows].flatten(0, 1)
    return torso(x.permute(0, 3, 1, 2) / 255 if "cnn" in workload else x).unflatten(0, (-1, steps))


def loss(hidden, rows):
    logs, advantage = policy(hidden).log_softmax(-1), advantages[rows]
    advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
    ratio = (logs.gather(-1, actions[rows][..., None])[..., 0] - old[rows]).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    error = (value(hidden)[..., 0] - targets[rows]).square().mean()
    return 0.5 * error - gain + 0.01 * (logs.exp() * logs).sum(-1).mean()


def features(rows):
    x = embed(rows)
    return lstm(x)[0] if workload == "lstm" else x


def descend():
    optimiser.zero_grad()
    loss(features(picked), picked).backward()
    nn.utils.clip_grad_norm_(parameters, 0.5)
    optimiser.step()


everything = torch.arange(sequences, device=device)


@torch.no_grad()
def estimate():
    value(features(everything))


def measure(name, estimate, descend):
    def update():
        estimate()
        for _ in range(EPOCHS):
            for rows in torch.randperm(sequences, device=device).chunk(MINIBATCHES):
                picked.copy_(rows)
                descend()
        parameters[0].sum().item()

    report(name, update, envs * length, device)


measure("eager", estimate, descend)
measure("with graphs", captured(estimate, device), captured(descend, device))
embed, loss = (compiled(part, device) for part in (embed, loss))
measure("compiled with graphs", captured(estimate, device), captured(descend, device))
