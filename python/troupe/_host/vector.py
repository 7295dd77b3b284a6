"""Gymnasium's vector environments in each of their autoreset modes, and Stable-Baselines3's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import masks, registries, spaces
from .channel import Breach, Unusable, notice
from .instance import Hosted, checked
from .records import Record

if TYPE_CHECKING:
    from .loading import Request

Flags = NDArray[np.bool_]
# What a vector environment puts in `info` for its own purposes.
BOOKKEEPING = {"final_obs", "final_info", "env_id", "players", "elapsed_step", "TimeLimit.truncated"}


def is_of_baselines(kind: type) -> bool:
    return any(own.__name__ == "VecEnv" for own in kind.__mro__)


def is_vector(kind: Any) -> bool:
    return isinstance(kind, type) and any(own.__name__ in ("VectorEnv", "VecEnv") for own in kind.__mro__)


def pick(batch: Any, position: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: pick(inner, position) for key, inner in batch.items()}
    return tuple(pick(inner, position) for inner in batch) if isinstance(batch, tuple) else batch[position]


def own_info(info: Mapping[str, Any], position: int, count: int) -> dict[str, Any]:
    """One environment's part. `_key` says which of them have `key`."""
    found = {}
    for key, value in info.items():
        has = info.get(f"_{key}")
        if key in BOOKKEEPING or str(key)[:1] == "_" and key[1:] in info or has is not None and not has[position]:
            continue
        if isinstance(value, Mapping):
            found[key] = own_info(value, position, count)
        elif isinstance(value, (np.ndarray, list)) and np.ndim(value) > 0 and len(value) == count:
            found[key] = value[position]
    return found


class Vector(Hosted):
    """It resets an episode in the step after its last. That step is neither learnt from nor counted."""

    kept = ("is_acting",)

    def __init__(self, env: Any, run: Request, count: int) -> None:
        super().__init__(env, run)
        self.count = count
        if getattr(env, "num_envs", None) != count:
            found = f"has {env.num_envs}" if hasattr(env, "num_envs") else "is no vector environment"
            raise Unusable(
                f"it was called with num_envs={count}, and what it gave {found}\n"
                "  fix: pass `num_envs` on to the vector environment, or leave out rollout.vector"
            )
        self.observation_space, self.action_space = self.single_spaces()
        spaces.check_size(self.observation_space, run.most_row_bytes)
        self.spaces = {
            "observation": spaces.describe(self.observation_space, "observation"),
            "action": spaces.describe(self.action_space, "action"),
        }
        self.encode = spaces.encoder(self.observation_space, "observation")
        self.encode_all = spaces.batch_encoder(self.observation_space, "observation", count)
        self.flatten_mask = masks.flattener(self.action_space)
        self.mask_width = sum(masks.choices(self.action_space))
        self.read_mask: masks.Reader | None = None
        self.all = np.arange(count, dtype=np.uint32)
        self.is_acting: Flags = np.ones(count, bool)
        # An environment that only resets is given an action that it has had before.
        self.actions = np.zeros((count, spaces.action_width(self.action_space)), np.float32)

    def single_spaces(self) -> tuple[Any, Any]:
        if not (hasattr(self.env, "single_observation_space") and hasattr(self.env, "single_action_space")):
            raise Unusable("it lacks `single_observation_space` or `single_action_space`\n  fix: set both in __init__")
        return self.env.single_observation_space, self.env.single_action_space

    def dtypes(self) -> dict[str, str]:
        observed = spaces.unusual_dtypes(self.observation_space, "observation")
        return observed | spaces.unusual_dtypes(self.action_space, "action")

    def render(self) -> Any:
        frames = self.env.render()
        return frames[0] if isinstance(frames, (tuple, list)) or np.ndim(frames) == 4 else frames

    def inner_method(self, name: str) -> Any:
        """One that calls each of the environments inside, if they have it."""
        inner = getattr(self.env, "unwrapped", self.env)
        if hasattr(inner, "envs"):
            return partial(inner.call, name) if all(own.has_wrapper_attr(name) for own in inner.envs) else None
        return (
            partial(inner.call, name) if hasattr(inner, "call") and any(inner.call("has_wrapper_attr", name)) else None
        )

    def method(self, name: str) -> Any:
        return super().method(name) or self.inner_method(name)

    def reset_all(self, seed: int | None) -> tuple[Any, Any]:
        is_seeded = seed is None or registries.is_envpool(getattr(self.env, "unwrapped", self.env))
        observations, info = checked(self.env.reset() if is_seeded else self.env.reset(seed=seed))
        return observations, info

    def find_mask(self, observations: Any, info: Any) -> masks.Reader | None:
        if not self.mask_width:
            return None
        if (method := self.method("action_masks")) is not None:
            return lambda *_: method()
        for key in filter(info.__contains__, masks.NAMES):
            return partial(masks.from_info, key)
        for keys in masks.observation_keys(self.observation_space):
            if np.size(masks.from_observation(keys, observations, info)) == self.count * self.mask_width:
                return partial(masks.from_observation, keys)
            notice(f"observation{list(keys)} does not fit the action space as a mask, {masks.IGNORED}")
        return None

    def start(self, seed: int) -> bytes:
        observations, info = self.reset_all(seed)
        self.read_mask = self.find_mask(observations, info)
        self.spaces["masked"] = self.read_mask is not None
        return self.show(Record(), observations, info).pack()

    def reset(self, seed: int | None = None) -> bytes:
        return self.show(Record(), *self.reset_all(seed)).pack()

    def masks_of(self, found: Any, chosen: Any) -> NDArray[np.uint8]:
        if isinstance(found, np.ndarray) and found.dtype != object and found.size == self.count * self.mask_width:
            legal = np.frombuffer(b"".join(masks.pieces(found.reshape(self.count, -1)[chosen])), np.uint8)
        else:
            each = list(found) if isinstance(found, tuple) and len(found) == self.count else found
            legal = np.frombuffer(b"".join([self.flatten_mask(pick(each, own)) for own in chosen]), np.uint8)
        return legal.reshape(-1, self.mask_width)

    def show(self, record: Record, observations: Any, info: Any) -> Record:
        """Adds what the acting environments see."""
        columns = self.encode_all(observations)
        record.acting = self.all
        if np.count_nonzero(self.is_acting) < self.count:
            record.acting = self.all[self.is_acting]
            columns = [own[self.is_acting] for own in columns]
        if self.read_mask is None:
            masks.notice_late(info if self.mask_width else None)
        else:
            columns.append(self.masks_of(self.read_mask(observations, info), record.acting))
        record.views = [(columns[0] if len(columns) == 1 else np.concatenate(columns, 1)).tobytes()]
        return record

    def cut_row(self, observation: Any, info: Any) -> bytes:
        """Of one environment. Only a mask in these two can be had for an episode that is over."""
        row = self.encode(observation)
        if self.read_mask is None or not self.run.wants_cut_masks:
            return row
        try:
            return row + self.flatten_mask(self.read_mask(observation, info))
        except Breach:
            notice("a truncated episode's last step has no action mask, so every action counts as legal there")
            return row + bytes(self.mask_width)

    def each(self, values: Any, name: str) -> NDArray[Any]:
        if type(values) is np.ndarray and values.shape == (self.count,) and values.dtype.kind in "bf":
            return values
        array = spaces.numbers(values, name)
        if array.size != self.count:
            raise Breach(f"{name} has shape {array.shape}, and num_envs is {self.count}")
        return array.reshape(self.count)

    def act(self, movers: NDArray[np.uint32], numbers: NDArray[np.float32]) -> Any:
        self.actions[movers if len(movers) < self.count else ...] = numbers.reshape(-1, self.actions.shape[1])
        return self.env.step(spaces.decode_batch(self.action_space, self.actions))

    def answers(self, rewards: Any, terminated: Any, truncated: Any) -> tuple[Record, Flags]:
        """With where an episode has ended."""
        ends = (
            np.asarray(self.each(terminated, "terminated"), bool),
            np.asarray(self.each(truncated, "truncated"), bool),
        )
        columns: list[Any] = [self.all, self.each(rewards, "the reward"), *ends]
        has_ended: Flags = ends[0] | ends[1]
        if np.count_nonzero(self.is_acting) < self.count:
            columns = [own[self.is_acting] for own in columns]
            has_ended &= self.is_acting
        return Record(*columns), has_ended

    def conclude(self, record: Record, has_ended: Flags, last_of: Any, info_of: Any) -> None:
        """The last two give one environment's last observation, and the info of its step."""
        for position in record.answered.tolist() if self.run.summed else ():
            self.sums.add(position, info_of(position))
        if np.count_nonzero(has_ended):
            record.ended = self.all[has_ended].tolist()
            record.infos = [self.sums.close(position, info_of(position)) for position in record.ended]
            cut = record.answered[record.truncated > record.terminated].tolist()
            record.cut = [self.cut_row(last_of(position), info_of(position)) for position in cut]

    def five_values(self, result: Any) -> Any:
        if not isinstance(result, (tuple, list)) or len(result) != 5 or not isinstance(result[4], Mapping):
            raise Breach(
                "step() did not return what a Gymnasium vector environment does\n"
                "  fix: return (observations, rewards, terminations, truncations, infos), with a dict last"
            )
        return result

    def step(self, movers: NDArray[np.uint32], numbers: NDArray[np.float32]) -> Record:
        observations, rewards, terminated, truncated, info = self.five_values(self.act(movers, numbers))
        record, has_ended = self.answers(rewards, terminated, truncated)
        if "final_obs" in info or "final_observation" in info:
            raise Breach(
                "its info has a final observation, as if it reset in the same step, and its metadata does not say so\n"
                '  fix: set metadata["autoreset_mode"] = gymnasium.vector.AutoresetMode.SAME_STEP'
            )
        self.conclude(record, has_ended, partial(pick, observations), partial(own_info, info, count=self.count))
        self.is_acting = ~has_ended
        return self.show(record, observations, info)


class SameStep(Vector):
    def step(self, movers: NDArray[np.uint32], numbers: NDArray[np.float32]) -> Record:
        observations, rewards, terminated, truncated, info = self.five_values(self.act(movers, numbers))
        record, has_ended = self.answers(rewards, terminated, truncated)

        def last_of(position: int) -> Any:
            if "final_obs" not in info:
                raise Breach(
                    'an episode was truncated with no info["final_obs"]\n  fix: put its last observation there'
                )
            return pick(info["final_obs"], position)

        def info_of(position: int) -> dict[str, Any]:
            return own_info(info.get("final_info", info) if has_ended[position] else info, position, self.count)

        self.conclude(record, has_ended, last_of, info_of)
        return self.show(record, observations, info)


class NoAutoreset(Vector):
    def step(self, movers: NDArray[np.uint32], numbers: NDArray[np.float32]) -> Record:
        observations, rewards, terminated, truncated, info = self.five_values(self.act(movers, numbers))
        record, has_ended = self.answers(rewards, terminated, truncated)
        self.conclude(record, has_ended, partial(pick, observations), partial(own_info, info, count=self.count))
        if has_ended.any():
            observations, fresh = checked(self.env.reset(options={"reset_mask": has_ended}))
            # A reset's info has only the environments that were reset.
            for key in masks.NAMES:
                if key in info and key in fresh:
                    info = {key: [pick((fresh if own else info)[key], at) for at, own in enumerate(has_ended)]}
        return self.show(record, observations, info)


class Baselines(Vector):
    """Stable-Baselines3's, which resets in the same step and has a list of infos."""

    def single_spaces(self) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def render(self) -> Any:
        return self.env.get_images()[0]

    def inner_method(self, name: str) -> Any:
        return partial(self.env.env_method, name) if self.env.has_attr(name) else None

    def mask_info(self, infos: Any) -> dict[str, Any]:
        return {key: [own.get(key) for own in infos] for key in masks.NAMES if key in infos[0]}

    def reset_infos(self) -> Any:
        return self.env.unwrapped.reset_infos

    def reset_all(self, seed: int | None) -> tuple[Any, Any]:
        self.env.seed(seed)
        return self.env.reset(), self.mask_info(self.reset_infos())

    def step(self, movers: NDArray[np.uint32], numbers: NDArray[np.float32]) -> Record:
        observations, rewards, dones, infos = self.act(movers, numbers)
        has_ended = self.each(dones, "dones").astype(bool)
        truncated = np.zeros(self.count, bool)
        truncated[has_ended] = [infos[own].get("TimeLimit.truncated", False) for own in self.all[has_ended]]
        record, _ = self.answers(rewards, has_ended & ~truncated, truncated)

        def last_of(position: int) -> Any:
            if "terminal_observation" not in infos[position]:
                raise Breach('an episode was truncated with no info["terminal_observation"]\n  fix: add it')
            return infos[position]["terminal_observation"]

        def info_of(position: int) -> dict[str, Any]:
            return {
                key: own for key, own in infos[position].items() if key not in (*BOOKKEEPING, "terminal_observation")
            }

        self.conclude(record, has_ended, last_of, info_of)
        if self.read_mask is not None:
            infos = [self.reset_infos()[at] if own else infos[at] for at, own in enumerate(has_ended)]
        return self.show(record, observations, self.mask_info(infos))


MODES = {"nextstep": Vector, "samestep": SameStep, "disabled": NoAutoreset}


def host(env: Any, run: Request, count: int) -> Vector:
    if is_of_baselines(type(env)):
        return Baselines(env, run, count)
    mode = getattr(env, "metadata", {}).get("autoreset_mode")
    if mode is None and hasattr(env, "num_envs"):
        notice(
            'it has no metadata["autoreset_mode"], so it is taken to reset an episode in the step after its last\n'
            "  fix: set that to one of gymnasium.vector.AutoresetMode's"
        )
    name = str(getattr(mode, "value", mode or "NextStep")).lower().replace("_", "").replace("-", "")
    if name not in MODES:
        raise Unusable(
            f'its metadata["autoreset_mode"] is {mode!r}\n  fix: use one of gymnasium.vector.AutoresetMode\'s'
        )
    return MODES[name](env, run, count)
