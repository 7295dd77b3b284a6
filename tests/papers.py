"""SAC, CSAC, TD3, DQN and Muon in plain PyTorch, as their papers give them, and a reader of checkpoints."""

import copy
import math

import numpy as np
import torch
from safetensors.numpy import load
from torch import nn
from torch.distributions import Normal, TanhTransform
from torch.nn.utils import parameters_to_vector, vector_to_parameters

ATOMS = torch.linspace(-5, 5, 64)


class SplitMix:
    """troupe's stream for one gradient step: the minibatch's rows, and then its noise."""

    def __init__(self, seed, step):
        self.state = seed
        for word in (9, step):
            self.state = self.next() ^ word
        self.state = self.next()

    def next(self):
        self.state = z = (self.state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def normals(self):
        while True:
            x, y = ((self.next() >> 40) / 2**23 - 1 for _ in range(2))
            if 0 < (square := x * x + y * y) < 1:
                return [own * math.sqrt(-2 * math.log(square) / square) for own in (x, y)]


def mlp(*widths):
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def parts(run):
    return load(run.checkpoints[-1].read_bytes().split(b"\n", 1)[1])


class Stored:
    """A run's newest checkpoint, with one number in an action."""

    def __init__(self, run, inputs, hidden, outputs, atoms=1):
        self.parts = parts(run)
        self.inputs, self.tensors = inputs, load(self.parts["policy"].tobytes())
        self.policy = mlp(inputs, *hidden, outputs)
        for name, layer in zip([*range(len(hidden)), "head"], self.policy[::2]):
            layer.load_state_dict(
                {own: torch.tensor(self.tensors[f"policy.{name}.{own}"]) for own in ("weight", "bias")}
            )
        self.critics = nn.ModuleList([mlp(inputs + 1, *hidden, atoms) for _ in range(2)])
        if "critics.weights" in self.parts:
            vector_to_parameters(self.floats("critics.weights"), self.critics.parameters())

    def floats(self, name):
        return torch.tensor(np.frombuffer(self.parts[name].tobytes(), np.float32))

    def normalised(self, observations):
        mean, variance = (self.tensors[f"normalizer.observations.{name}"] for name in ("mean", "variance"))
        return torch.tensor((observations - mean) / np.sqrt(variance + 1e-8), dtype=torch.float32).clamp(-10, 10)

    def reward_scale(self):
        return float(self.tensors["normalizer.returns.variance"][0] + 1e-8) ** -0.5

    def minibatch(self, step, rows, gamma, n_step):
        fields = [("seen", "f4", self.inputs), ("next", "f4", self.inputs), ("action", "f4", 1)]
        fields += [("rewards", "f4", n_step), ("steps", "u2", 1), ("ended", "u1", 1)]
        records = np.frombuffer(self.parts["replay.records"][8:].tobytes(), [(a, b, (c,)) for a, b, c in fields])
        stream = SplitMix(0, step)
        drawn = records[[stream.next() * len(records) >> 64 for _ in range(rows)]]
        discounts = gamma ** np.arange(n_step) * (np.arange(n_step) < drawn["steps"])
        reward, discount = (drawn["rewards"] * discounts).sum(1), (gamma ** drawn["steps"] * (1 - drawn["ended"]))[:, 0]
        action, reward, discount = (torch.tensor(own.astype("f4")) for own in (drawn["action"], reward, discount))
        reward *= self.reward_scale()
        noise = torch.tensor([stream.normals() for _ in range(rows)])
        return self.normalised(drawn["seen"]), action, reward, discount, self.normalised(drawn["next"]), noise


def q(critics, seen, action):
    return torch.cat([critic(torch.cat([seen, action], 1)) for critic in critics], 1)


def expected(critics, seen, action):
    """Of categorical critics."""
    return q(critics, seen, action).unflatten(1, (2, -1)).softmax(2) @ ATOMS


class Muon:
    """Newton–Schulz steps keep a matrix's singular vectors, so here they are taken on its singular values alone."""

    def __init__(self, parameters, lr, eps):
        self.lr, self.momenta = lr, {own: 0 for own in parameters if own.dim() == 2 and min(own.shape) > 1}
        self.adam = torch.optim.Adam([own for own in parameters if own not in self.momenta], lr, eps=eps)

    @torch.no_grad()
    def step(self):
        self.adam.step()
        for weight in self.momenta:
            self.momenta[weight] = 0.95 * self.momenta[weight] + weight.grad.double()
            left, values, right = torch.linalg.svd(weight.grad + 0.95 * self.momenta[weight], full_matrices=False)
            values /= values.norm()
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            weight -= self.lr * 0.2 * max(weight.shape) ** 0.5 * (left * values) @ right


class Learner:
    def __init__(self, start, lr, tau, optimiser):
        self.policy, self.critics, self.tau = start.policy, start.critics, tau
        self.target_policy, self.target_critics = copy.deepcopy((self.policy, self.critics))
        self.log_alpha = nn.ParameterList([torch.tensor(0.01).log()])
        trained = (self.policy, self.critics, self.log_alpha)
        self.optimisers = {own: optimiser(list(own.parameters()), lr, eps=1e-5) for own in trained}

    def descend(self, trained, loss):
        trained.zero_grad()
        loss.mean().backward()
        self.optimisers[trained].step()

    @torch.no_grad()
    def follow(self, target, leader):
        moved = flat(target).lerp(flat(leader), self.tau)
        vector_to_parameters(moved, target.parameters())

    def sample(self, seen, noise):
        mean, log_std = self.policy(seen).chunk(2, 1)
        raw = mean + log_std.exp() * noise
        log_prob = Normal(mean, log_std.exp()).log_prob(raw) - TanhTransform().log_abs_det_jacobian(raw, None)
        return raw.tanh(), log_prob.sum(1)

    def soft_value(self, values, critics, seen, noise):
        """With the action's log-probability."""
        chosen, log_prob = self.sample(seen, noise)
        return values(critics, seen, chosen).amin(1) - self.log_alpha[0].exp().item() * log_prob, log_prob.detach()

    def improve(self, values, seen, noise, target_entropy):
        value, log_prob = self.soft_value(values, self.critics, seen, noise)
        self.descend(self.policy, -value)
        self.descend(self.log_alpha, -self.log_alpha[0] * (log_prob + target_entropy))
        self.follow(self.target_critics, self.critics)

    def sac(self, _, seen, action, reward, discount, following, noise):
        target = reward + discount * self.soft_value(q, self.target_critics, following, noise[:, :1])[0].detach()
        self.descend(self.critics, 0.5 * (q(self.critics, seen, action) - target[:, None]).square().sum(1))
        self.improve(q, seen, noise[:, 1:], -1)

    def csac(self, step, seen, action, reward, discount, following, noise):
        target = reward + discount * self.soft_value(expected, self.target_critics, following, noise[:, :1])[0].detach()
        wanted = Normal(target[:, None].clamp(-5, 5), 0.75 * (ATOMS[1] - ATOMS[0])).log_prob(ATOMS).softmax(1)
        each_logits = q(self.critics, seen, action).chunk(2, 1)
        self.descend(self.critics, sum(nn.functional.cross_entropy(logits, wanted) for logits in each_logits))
        if step % 2:
            self.improve(expected, seen, noise[:, 1:], Normal(0, 0.15).entropy())

    def td3(self, step, seen, action, reward, discount, following, noise):
        with torch.no_grad():
            chosen = (self.target_policy(following).tanh() + (0.2 * noise[:, :1]).clamp(-0.5, 0.5)).clamp(-1, 1)
            target = reward + discount * q(self.target_critics, following, chosen).amin(1)
        self.descend(self.critics, (q(self.critics, seen, action) - target[:, None]).square().sum(1))
        if step % 2:
            self.descend(self.policy, -q(self.critics, seen, self.policy(seen).tanh())[:, 0])
            self.follow(self.target_policy, self.policy)
            self.follow(self.target_critics, self.critics)

    def dqn(self, _, seen, action, reward, discount, following, noise):
        with torch.no_grad():
            best = self.policy(following).argmax(1, keepdim=True)
            target = reward + discount * self.target_policy(following).gather(1, best)[:, 0]
        self.descend(self.policy, nn.functional.huber_loss(self.policy(seen).gather(1, action.long())[:, 0], target))
        self.follow(self.target_policy, self.policy)


def flat(module):
    return parameters_to_vector(module.parameters()).detach()
