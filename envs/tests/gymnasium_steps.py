"""Prints steps of Gymnasium's classic control tasks, for `src/classic/tests.rs` to replay."""

import json
import sys

import gymnasium
import numpy as np

name = sys.argv[1]
env, steps = gymnasium.make(name), []


def skilled(observation):
    """Good enough to reach CartPole's time limit and the other tasks' goals."""
    if name == "CartPole-v1":
        return int(observation @ [0.1, 0.3, 3, 1] > 0)
    if name == "Pendulum-v1":
        return np.float32([2 * np.sign(observation[2])])
    return 2 * int(observation[-1] > 0)


for episode in range(8):
    (observation, _), done = env.reset(seed=episode), False
    env.action_space.seed(episode)
    while not done:
        state = [*map(float, env.unwrapped.state), 0.0, 0.0][:4]
        action = skilled(observation) if episode % 2 else env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        steps.append(
            [state, np.asarray(action).item(), observation.tolist(), float(reward), bool(terminated), truncated]
        )
        done = terminated or truncated

starts = [np.array(env.unwrapped.state, float) for seed in range(2000) if env.reset(seed=seed)]
space = env.observation_space
bounds = [[float(x) if np.isfinite(x) else None for x in bound] for bound in (space.low, space.high)]
json.dump([steps, [np.min(starts, 0).tolist(), np.max(starts, 0).tolist()], bounds], sys.stdout)
