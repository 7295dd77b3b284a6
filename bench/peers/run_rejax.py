"""rejax, with gymnax's CartPole. Each update is one compiled program, in its only setup, `jit`."""

from typing import Any

import gymnax
import jax
import numpy as np
import rejax

from peers.peer import NAME, NUMBER, ZOO, is_solved, print_rate, print_solved
from workloads import EPOCHS, MINIBATCHES, WORKLOADS


class FiveValues:
    """rejax expects the one `done` that gymnax used to give."""

    def __init__(self) -> None:
        self.env = gymnax.make("CartPole-v1")[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def __deepcopy__(self, _: Any) -> Any:
        return self

    def step(self, *arguments: Any) -> Any:
        observation, state, reward, terminated, truncated, info = self.env.step(*arguments)
        return observation, state, reward, terminated | truncated, info


def create(**settings: Any) -> Any:
    return rejax.PPO.create(env=FiveValues(), agent_kwargs={"activation": "tanh"}, max_grad_norm=0.5, **settings)


def solve() -> None:
    envs, length = 32, 32
    ppo = create(num_envs=envs, num_steps=length, num_epochs=4, num_minibatches=4, learning_rate=ZOO["lr"])
    # An update hides its trajectories. Collecting from the same state gives the same ones.
    update = jax.jit(lambda state: (ppo.train_iteration(state), ppo.collect_trajectories(state)[1].done))
    state, lengths, returns = ppo.init_state(jax.random.PRNGKey(NUMBER)), np.zeros(envs), list[float]()
    while state.global_step < 2_000_000 and not is_solved(returns[-100:]):
        state, dones = update(state)
        for done in np.asarray(dones):
            lengths += 1
            returns.extend(lengths[done])
            lengths[done] = 0
    print_solved(returns)


def throughput() -> None:
    work = WORKLOADS[NAME]
    ppo = create(num_envs=work.envs, num_steps=work.length, num_epochs=EPOCHS, num_minibatches=MINIBATCHES)
    state, compiled = ppo.init_state(jax.random.PRNGKey(0)), jax.jit(ppo.train_iteration)

    def update() -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state))

    # The first state's types are weak, so the second update is compiled too.
    update()
    print_rate(update, work.batch)


solve() if NAME == "solve" else throughput()
