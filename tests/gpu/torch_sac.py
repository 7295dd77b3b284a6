"""Prints the samples a second of SAC's update in PyTorch: eager, with CUDA graphs, and compiled too.

    torch_sac.py sac ENVS LENGTH [DEVICE]

A sample is a step of Pendulum, with its gradient step on 256 rows. The replay buffer is on the device.
"""

import copy
import math
import sys

import torch
from torch import nn
from torch_graphs import captured, compiled, report

steps, device = int(sys.argv[2]) * int(sys.argv[3]), torch.device(sys.argv[4] if sys.argv[4:] else "cuda")
replay = torch.rand(100_000, 9, device=device)


def mlp(inputs, outputs):
    layers = [nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)]
    return nn.Sequential(*layers).to(device)


actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
targets, log_temperature = copy.deepcopy(critics), torch.zeros((), device=device, requires_grad=True)
trained = [list(critics.parameters()), [*actor.parameters(), log_temperature]]
optimisers = [torch.optim.Adam(own, 3e-4, fused=True, capturable=device.type == "cuda") for own in trained]


def sample(seen):
    mean, log_std = actor(seen).chunk(2, 1)
    noise, log_std = torch.randn_like(mean), log_std.clamp(-20, 2)
    raw = mean + noise * log_std.exp()
    slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))
    return raw.tanh(), -0.5 * noise.square() - log_std - 0.5 * math.log(math.tau) - slope


def values(twins, seen, action):
    return [twin(torch.cat([seen, action], 1)) for twin in twins]


def value_loss(rows):
    seen, action, reward, discount, following = rows.split([3, 1, 1, 1, 3], 1)
    with torch.no_grad():
        chosen, log_prob = sample(following)
        target = reward + discount * (torch.min(*values(targets, following, chosen)) - log_temperature.exp() * log_prob)
    return 0.5 * sum((value - target).square().mean() for value in values(critics, seen, action))


def policy_loss(rows):
    chosen, log_prob = sample(rows[:, :3])
    loss = log_temperature.detach().exp() * log_prob - torch.min(*values(critics, rows[:, :3], chosen))
    return (loss + log_temperature * (1 - log_prob.detach())).mean()


def descend():
    rows = replay[torch.randint(len(replay), (256,), device=device)]
    for loss, parameters, optimiser in zip((value_loss, policy_loss), trained, optimisers):
        optimiser.zero_grad()
        loss(rows).backward(inputs=parameters)
        optimiser.step()
    with torch.no_grad():
        torch._foreach_lerp_(list(targets.parameters()), trained[0], 0.005)


def measure(name, descend):
    def update():
        for _ in range(steps):
            descend()
        log_temperature.item()

    report(name, update, steps, device)


measure("eager", descend)
measure("with graphs", captured(descend, device))
value_loss, policy_loss = (compiled(part, device) for part in (value_loss, policy_loss))
measure("compiled with graphs", captured(descend, device))
