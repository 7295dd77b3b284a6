"""PettingZoo's environments, parallel and turn by turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from . import masks, spaces
from .channel import Breach, Unusable, notice
from .instance import Hosted
from .records import Numbers, Record

if TYPE_CHECKING:
    from .loading import Request


def is_multi_agent(env: Any) -> bool:
    return any(own.__name__ in ("ParallelEnv", "AECEnv") for own in type(env).__mro__) or hasattr(
        env, "possible_agents"
    )


def space_of(env: Any, kind: str, agent: Any) -> Any:
    found = getattr(env, f"{kind}_space", None)
    try:
        return found(agent) if callable(found) else getattr(env, f"{kind}_spaces")[agent]
    except (AttributeError, KeyError):
        raise Unusable(f"it has no {kind} space for `{agent}`\n  fix: define {kind}_space(agent)") from None


class Agent:
    def __init__(self, env: Any, name: Any, position: int, has_info_masks: bool) -> None:
        self.name, self.position = name, position
        self.observation_space, self.action_space = (space_of(env, kind, name) for kind in ("observation", "action"))
        self.encode = spaces.encoder(self.observation_space, f"the observation of `{name}`")
        self.decode = spaces.decoder(self.action_space)
        self.width = spaces.action_width(self.action_space)
        self.flatten_mask = masks.flattener(self.action_space)
        self.mask_width = sum(masks.choices(self.action_space))
        self.read_mask: masks.Reader | None = self.from_info if has_info_masks and self.mask_width else None
        for keys in masks.observation_keys(self.observation_space):
            space = masks.from_observation(keys, self.observation_space, None)
            if sum(np.prod(leaf.shape) for _, leaf in spaces.leaves(space, "")) == self.mask_width:
                self.read_mask = partial(masks.from_observation, keys)
            else:
                notice(f"observation{list(keys)} of `{name}` does not fit its action space as a mask, {masks.IGNORED}")

    def from_info(self, _: Any, info: Any) -> Any:
        found = next((info[key] for key in masks.NAMES if key in info), None)
        if found is None:
            notice(f"the info of `{self.name}` has had no action mask, where all its actions count as legal")
        return np.ones(self.mask_width, bool) if found is None else found

    def describe(self, state: Any) -> dict[str, Any]:
        return {
            "observation": spaces.describe(self.observation_space, "observation"),
            "action": spaces.describe(self.action_space, "action"),
            "masked": self.read_mask is not None,
            "state": state,
        }

    def mask(self, observation: Any, info: Any) -> bytes:
        if self.read_mask is None:
            masks.notice_late(info if self.mask_width else None)
            return b""
        return self.flatten_mask(self.read_mask(observation, info))


class Game(Hosted):
    """It resets as soon as no agent is left."""

    kept: tuple[str, ...] = ("playing", "last_numbers")

    def __init__(self, env: Any, run: Request) -> None:
        super().__init__(env, run)
        # The positions of the agents that have seen something, and are not yet done.
        self.playing: set[int] = set()
        # Of the last `info` of each agent that is done.
        self.last_numbers: list[Numbers] = []
        self.state: bytes | None = None

    def begin(self, seed: int | None) -> Mapping[Any, Any]:
        """Resets the environment, and gives its agents' infos."""
        raise NotImplementedError

    def first_views(self, record: Record) -> None:
        raise NotImplementedError

    def play(self, actions: dict[Any, Any], record: Record) -> None:
        raise NotImplementedError

    def start(self, seed: int) -> bytes:
        infos = self.begin(seed)
        possible = list(getattr(self.env, "possible_agents", ()))
        if not possible or len({*map(str, possible)}) < len(possible):
            raise Unusable(
                "its `possible_agents` is missing, is empty or has a name twice\n  fix: list each agent once"
            )
        has_masks = any(key in own for own in infos.values() if isinstance(own, Mapping) for key in masks.NAMES)
        self.agents = [Agent(self.env, name, position, has_masks) for position, name in enumerate(possible)]
        self.by_name = {agent.name: agent for agent in self.agents}
        for agent in self.agents:
            spaces.check_size(agent.observation_space, self.run.most_row_bytes)
        state = self.find_state() if self.run.wants_state else None
        self.spaces = [(str(agent.name), agent.describe(state)) for agent in self.agents]
        return self.open(Record()).pack()

    def reset(self, seed: int | None = None) -> bytes:
        self.begin(seed)
        return self.open(Record()).pack()

    def open(self, record: Record) -> Record:
        self.playing, self.last_numbers, self.state = set(), [], None
        self.first_views(record)
        if not record.acting:
            raise Breach("no agent is to move after reset()\n  fix: list the live agents in `agents`, and observe them")
        return record

    def find_state(self) -> dict[str, Any]:
        try:
            first = self.env.state()
        except (NotImplementedError, AttributeError):
            first = None
        if first is None:
            raise Unusable(
                "network.critic is `state`, and it has no state()\n  fix: add one, or set network.critic = own"
            )
        space = getattr(self.env, "state_space", None)
        if space is None:
            space = gymnasium.spaces.Box(-np.inf, np.inf, spaces.numbers(first, "state()").shape)
        self.encode_state = spaces.encoder(space, "state()")
        return spaces.describe(space, "observation")

    def dtypes(self) -> dict[str, str]:
        each = [(own.observation_space, "observation") for own in self.agents]
        each += [(own.action_space, "action") for own in self.agents]
        return {name: dtype for space, root in each for name, dtype in spaces.unusual_dtypes(space, root).items()}

    def known(self, names: Iterable[Any]) -> list[Agent]:
        try:
            return [self.by_name[name] for name in names]
        except KeyError as error:
            raise Breach(
                f"the agent {error} is not in `possible_agents`\n  fix: list every agent that can ever appear there"
            ) from None

    def row(self, agent: Agent, observation: Any) -> bytes:
        if not self.run.wants_state:
            return agent.encode(observation)
        if self.state is None:
            self.state = self.encode_state(self.env.state())
        return agent.encode(observation) + self.state

    def answer(
        self, record: Record, agent: Agent, reward: Any, terminated: bool = False, truncated: bool = False
    ) -> None:
        record.answered.append(agent.position)
        record.rewards.append(reward if isinstance(reward, (float, int)) else spaces.scalar(reward, "the reward"))
        record.terminated.append(terminated)
        record.truncated.append(truncated)

    def show(self, record: Record, agent: Agent, observation: Any, info: Any) -> None:
        self.playing.add(agent.position)
        record.acting.append(agent.position)
        record.views += self.row(agent, observation), agent.mask(observation, info)

    def retire(self, record: Record, agent: Agent, observation: Any, reward: Any, is_cut: bool, info: Any) -> None:
        self.playing.discard(agent.position)
        self.answer(record, agent, reward, not is_cut, is_cut)
        self.last_numbers.append(self.sums.close(agent.position, info))
        if is_cut and observation is None:
            raise Breach(f"`{agent.name}` was truncated with no observation\n  fix: give it its last one")
        if is_cut:
            record.cut += (
                self.row(agent, observation),
                agent.mask(observation, info) if self.run.wants_cut_masks else b"",
            )

    def step(self, movers: NDArray[np.uint32], numbers: NDArray[np.float32]) -> Record:
        actions, start = {}, 0
        for agent in map(self.agents.__getitem__, movers.tolist()):
            (actions[agent.position],) = agent.decode(numbers[None, start : start + agent.width])
            start += agent.width
        record, self.state = Record(), None
        self.play({self.agents[position].name: actions[position] for position in sorted(actions)}, record)
        if record.acting:
            return record
        if self.playing:
            raise Breach("agents are left, and none of them has an observation\n  fix: give each live agent one")
        values: dict[str, list[float]] = {}
        for key, value in (pair for own in self.last_numbers for pair in own):
            values.setdefault(key, []).append(value)
        record.ended, record.infos = [0], [[(key, sum(own) / len(own)) for key, own in values.items()][:64]]
        self.begin(None)
        return self.open(record)


class Parallel(Game):
    kept = (*Game.kept, "gathered")

    def begin(self, seed: int | None) -> Mapping[Any, Any]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(own, Mapping) for own in result)):
            raise Breach("reset() did not return (observations, infos)\n  fix: return two dicts, as PettingZoo expects")
        self.first: tuple[Mapping[Any, Any], Mapping[Any, Any]] = result
        # By position, the rewards of agents that have been given no observation since.
        self.gathered: dict[int, float] = {}
        return self.first[1]

    def first_views(self, record: Record) -> None:
        observations, infos = self.first
        for agent in self.known(self.env.agents):
            if agent.name in observations:
                self.show(record, agent, observations[agent.name], infos.get(agent.name, {}))

    def play(self, actions: dict[Any, Any], record: Record) -> None:
        result = self.env.step(actions)
        if not (isinstance(result, (tuple, list)) and len(result) == 5 and isinstance(result[1], Mapping)):
            raise Breach(
                "step() did not return what a parallel PettingZoo environment does\n"
                "  fix: return five dicts: observations, rewards, terminations, truncations and infos"
            )
        observations, rewards, terminations, truncations, infos = result
        live = {agent.position for agent in self.known(self.env.agents)}
        for position in sorted(self.playing.union(live, [agent.position for agent in self.known(rewards)])):
            agent = self.agents[position]
            name = agent.name
            reward, info = rewards.get(name, 0.0), infos.get(name, {})
            if position in self.gathered:
                reward = reward + self.gathered.pop(position)
            terminated, truncated = bool(terminations.get(name)), bool(truncations.get(name))
            is_done = terminated or truncated or position not in live
            if self.run.summed:
                self.sums.add(position, info)
            if is_done and position in self.playing:
                self.retire(record, agent, observations.get(name), reward, truncated and not terminated, info)
            elif is_done and reward:
                notice(
                    "an agent got a reward while not alive. That counts in its return, and nothing learns from it\n"
                    "  fix: keep an agent in `agents` until its last reward"
                )
                self.answer(record, agent, reward)
            elif not is_done and name in observations:
                self.answer(record, agent, reward)
                self.show(record, agent, observations[name], info)
            elif not is_done:
                self.gathered[position] = reward


class Turns(Game):
    """`last()` gives an agent all its rewards since its last move, so those out of turn go to that move."""

    def begin(self, seed: int | None) -> Mapping[Any, Any]:
        self.env.reset(seed=seed)
        # Some make an agent's mask only when it observes.
        return {None: self.env.last()[4], **self.env.infos} if seed is not None and self.env.agents else {}

    def first_views(self, record: Record) -> None:
        self.take_turns(record, is_first=True)

    def play(self, actions: dict[Any, Any], record: Record) -> None:
        self.env.step(*actions.values())
        self.take_turns(record, is_first=False)

    def take_turns(self, record: Record, is_first: bool) -> None:
        """Sees off the agents that are done, until it is a live one's turn."""
        env = self.env
        for _ in range(len(self.agents) + 1):
            if not env.agents:
                break
            (agent,) = self.known([env.agent_selection])
            observation, reward, terminated, truncated, info = env.last()
            if self.run.summed and agent.position in self.playing:
                self.sums.add(agent.position, info)
            if not (terminated or truncated):
                if not is_first:
                    self.answer(record, agent, reward)
                self.show(record, agent, observation, info)
                break
            if not is_first:
                self.retire(record, agent, observation, reward, not terminated, info)
            env.step(None)
            self.state = None
        else:
            raise Breach(
                "an agent that is done stays in `agents` after step(None)\n"
                "  fix: call self._was_dead_step(action) for it"
            )
        for position in sorted(self.playing - {agent.position for agent in self.known(env.agents)}):
            self.retire(
                record, self.agents[position], None, env.rewards.get(self.agents[position].name, 0.0), False, {}
            )


def host(env: Any, run: Request) -> Game:
    return Turns(env, run) if hasattr(type(env), "last") else Parallel(env, run)
