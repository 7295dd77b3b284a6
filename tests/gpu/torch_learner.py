"""Prints the samples a second of PPO's update in PyTorch: eager, and then compiled and captured as a CUDA graph.

    torch_learner.py WORKLOAD ENVS LENGTH [DEVICE]

The networks, epochs and minibatches are those that check.py gives troupe. The rollout is uploaded for each update.
"""

import sys

import torch
from torch import nn
from torch_graphs import captured, per_second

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
    rollout = torch.randint(256, (sequences, steps, 4, 84, 84), dtype=torch.uint8)
else:
    torso, width = (nn.Sequential(nn.Linear(4, 64), nn.Tanh()), 64) if workload == "lstm" else (nn.Identity(), 4)
    parts, rollout = [torso, mlp(width, 2), mlp(width, 1)], torch.randn(sequences, steps, 4)
cell = nn.LSTMCell(64, 64).to(device)
torso, policy, value = network = nn.ModuleList(parts).to(device)
parameters = [*network.parameters(), *(cell.parameters() if workload == "lstm" else [])]
optimiser = torch.optim.Adam(parameters, 1e-4, eps=1e-5, fused=True, capturable=device.type == "cuda")
rollout, observations = rollout.pin_memory() if device.type == "cuda" else rollout, rollout.to(device)
actions = torch.randint(2, (sequences, steps), device=device)
keep, old, advantages, targets = torch.rand(4, sequences, steps, device=device)
picked = torch.arange(sequences // MINIBATCHES, device=device)


def embed(rows):
    x = observations[rows].flatten(0, 1)
    return torso(x / 255 if "cnn" in workload else x).unflatten(0, (-1, steps))


def remember(x, hidden, state, goes_on):
    hidden, state = cell(x, (hidden, state))
    return hidden, hidden * goes_on, state * goes_on


def loss(hidden, rows):
    logs, advantage = policy(hidden).log_softmax(-1), advantages[rows]
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = (logs.gather(-1, actions[rows][..., None])[..., 0] - old[rows]).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    error = (value(hidden)[..., 0] - targets[rows]).square().mean()
    return 0.5 * error - gain + 0.01 * (logs.exp() * logs).sum(-1).mean()


def features(rows):
    x = embed(rows)
    if workload != "lstm":
        return x
    outputs, carried = [], x.new_zeros(2, len(x), 64).unbind()
    for own, goes_on in zip(x.unbind(1), keep[rows, :, None].unbind(1)):
        output, *carried = remember(own, *carried, goes_on)
        outputs.append(output)
    return torch.stack(outputs, 1)


def descend():
    optimiser.zero_grad()
    loss(features(picked), picked).backward()
    nn.utils.clip_grad_norm_(parameters, 0.5)
    optimiser.step()


everything = torch.arange(sequences, device=device)


@torch.no_grad()
def estimate():
    value(features(everything))


def samples_per_second(estimate, descend):
    def update():
        observations.copy_(rollout, non_blocking=True)
        estimate()
        for _ in range(EPOCHS):
            for rows in torch.randperm(sequences, device=device).chunk(MINIBATCHES):
                picked.copy_(rows)
                descend()
        parameters[0].sum().item()

    return per_second(update) * envs * length


print(samples_per_second(estimate, descend), flush=True)
# A whole unrolled rollout would take minutes to compile, so the cell is compiled by itself.
embed, remember, loss = (torch.compile(part, dynamic=False) for part in (embed, remember, loss))
print(samples_per_second(captured(estimate, device), captured(descend, device)))
