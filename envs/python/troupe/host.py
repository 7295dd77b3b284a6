"""Makes, steps and closes environments as the actor asks. `src/python/exchange.rs` has the other end."""

from __future__ import annotations

import faulthandler
import json
import math
import mmap
import os
import signal
import socket
import struct
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from troupe import loading, spaces
from troupe.channel import Breach, Channel, Unusable, fault

CURSOR_FD = 4
CURSOR_BYTES = 24
IMPORT, MAKE, RESET, STEP, CLOSE, RENDER = range(6)
PHASES = ["its import", "making it", "reset()", "step()", "close()", "render()"]
MOST_INFO = 64
# A reward, with neither flag set.
GOING_ON = struct.Struct("<dxx").pack


class Cursor:
    """Shared memory that says which call is running, so that the actor can name one that hangs or crashes."""

    def __init__(self) -> None:
        os.set_inheritable(CURSOR_FD, False)
        self.words = memoryview(mmap.mmap(CURSOR_FD, CURSOR_BYTES)).cast("q")
        os.lseek(CURSOR_FD, CURSOR_BYTES, os.SEEK_SET)
        faulthandler.enable(CURSOR_FD, all_threads=False)
        faulthandler.register(signal.SIGUSR2, CURSOR_FD, all_threads=False)

    def enter(self, index: int, phase: int) -> None:
        self.words[0] = index
        self.words[1] = phase
        self.words[2] += 1


def scalar(value: Any, name: str) -> float:
    array = spaces.numbers(value, name)
    if array.size != 1:
        raise Breach(f"{name} has shape {array.shape}, where one number is expected")
    return float(array.item())


def info_numbers(info: Any) -> list[tuple[str, float]]:
    items = info.items() if isinstance(info, dict) else []
    found = [(str(key), float(x)) for key, x in items if isinstance(x, (int, float, np.integer, np.floating, np.bool_))]
    kept = [(key, x) for key, x in found if math.isfinite(x) and len(key.encode()) <= 100][:MOST_INFO]
    if len(kept) < len(found):
        warnings.warn(f"troupe records only {MOST_INFO} finite numbers of `info`, with keys of 100 bytes", stacklevel=1)
    return kept


class Instance:
    """One environment, which resets as soon as an episode ends."""

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise Unusable(f"it has no `{name}`\n  fix: subclass gymnasium.Env, and set both spaces in __init__")
        self.env = env
        self.action_space = env.action_space
        self.spaces: dict[str, Any] = {
            "observation": spaces.describe(env.observation_space, "observation"),
            "action": spaces.describe(env.action_space, "action"),
        }
        self.encode = spaces.encoder(env.observation_space, "observation")
        self.mask_width = spaces.mask_width(env.action_space)
        self.mask_method: Callable[[], Any] | None = None
        layer = env
        while layer is not None and self.mask_method is None:
            self.mask_method = getattr(layer, "action_masks", None)
            layer = vars(layer).get("env") if hasattr(layer, "unwrapped") else None

    def reset(self, **seed: int) -> bytes:
        result = self.env.reset(**seed)
        if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], dict)):
            raise Breach("reset() did not return (observation, info)\n  fix: return both, as Gymnasium expects")
        if seed:
            has_mask = self.mask_method is not None or "action_mask" in result[1]
            self.spaces["masked"] = has_mask and self.mask_width > 0
        return self.view(*result)

    def view(self, observation: Any, info: Any) -> bytes:
        """The observation's row, and then its mask."""
        row = self.encode(observation)
        if not self.spaces["masked"]:
            return row
        if self.mask_method is None and not (isinstance(info, dict) and "action_mask" in info):
            raise Breach('info has no "action_mask", though the first reset gave one')
        mask = spaces.flatten_mask(info["action_mask"] if self.mask_method is None else self.mask_method())
        if len(mask) != self.mask_width:
            raise Breach(f"the action mask has {len(mask)} entries, and {self.action_space} needs {self.mask_width}")
        return row + mask


class Round:
    """The instances that a request to step is for. They are nearly always those of the last."""

    def __init__(self, request: bytes, instances: dict[int, Instance]) -> None:
        (count,) = struct.unpack_from("<I", request, 1)
        chosen = [(index, instances[index]) for index in struct.unpack_from(f"<{count}I", request, 5)]
        self.header = request[: 5 + 4 * count]
        self.shape = count, spaces.action_width(chosen[0][1].action_space)
        self.decode = spaces.decoder(chosen[0][1].action_space)
        # One that has a mask has no short way to its view.
        self.members: list[tuple[int, Instance, Any, Any]] = [
            (index, one, one.env, None if one.spaces["masked"] else one.encode) for index, one in chosen
        ]


class Host:
    """Each request is answered with notes, and a record for each instance that has no fault in them."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.cursor = Cursor()
        self.instances: dict[int, Instance] = {}
        self.round: Round | None = None

    def load(self, request: dict[str, Any]) -> None:
        try:
            self.make = loading.factory(request["env"], request["wrappers"])
            self.channel.reply({}, [])
        except (Exception, SystemExit) as error:
            self.channel.reply({"failure": fault(error, PHASES[IMPORT])}, [])

    def open(self, requests: list[dict[str, Any]]) -> None:
        notes: dict[str, Any] = {"faults": [], "spaces": []}
        records, self.round = [], None
        for request in requests:
            index = request["index"]
            try:
                self.cursor.enter(index, MAKE)
                instance = self.instances[index] = Instance(self.make(request["arguments"], request["wrappers"]))
                self.cursor.enter(index, RESET)
                records.append(instance.reset(seed=request["seed"]))
                notes["spaces"].append(instance.spaces)
            except (Exception, SystemExit) as error:
                notes["faults"].append((index, fault(error, PHASES[self.cursor.words[1]])))
        self.channel.reply(notes, records)

    def step(self, request: bytes) -> None:
        """A step may take only microseconds, so the usual one goes through as little Python as it can."""
        if self.round is None or not request.startswith(self.round.header):
            self.round = Round(request, self.instances)
        round_, words = self.round, self.cursor.words
        notes: dict[str, Any] = {}
        records: list[bytes] = []
        actions = round_.decode(np.ndarray(round_.shape, "f", bytearray(request[len(round_.header) :])))
        self.cursor.enter(round_.members[0][0], STEP)
        for (index, instance, env, encode), action in zip(round_.members, actions):
            words[0] = index
            try:
                result = env.step(action)
                is_usual = encode and type(result) is tuple and len(result) == 5 and result[2] is result[3] is False
                if is_usual and isinstance(result[1], (float, int)):
                    records += GOING_ON(result[1]), encode(result[0])
                    continue
                records += self.conclude(index, instance, result, notes)
            except (Exception, SystemExit) as error:
                notes.setdefault("faults", []).append((index, fault(error, PHASES[words[1]])))
            words[1] = STEP
        self.channel.reply(notes, records)

    def conclude(self, index: int, instance: Instance, result: Any, notes: dict[str, Any]) -> tuple[bytes, ...]:
        """The reward and both flags, the last observation if the episode was cut, and the next view."""
        if not isinstance(result, (tuple, list)) or len(result) != 5:
            found = f"{len(result)} values" if isinstance(result, (tuple, list)) else f"a {type(result).__name__}"
            raise Breach(
                f"step() returned {found}, and Gymnasium's returns five\n"
                "  fix: return (observation, reward, terminated, truncated, info); Gym's `done` is now two flags"
            )
        observation, reward, terminated, truncated, info = result
        if not isinstance(reward, (float, int, np.floating)):
            reward = scalar(reward, "the reward")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = bool(scalar(terminated, "terminated")), bool(scalar(truncated, "truncated"))
        head = struct.pack("<d??", reward, terminated, truncated)
        if not (terminated or truncated):
            return head, instance.view(observation, info)
        last, numbers = instance.encode(observation), info_numbers(info)
        self.cursor.enter(index, RESET)
        view = instance.reset()
        notes.setdefault("infos", []).append(numbers)
        return (head, view) if terminated else (head, last, view)

    def render(self, index: int) -> None:
        env = self.instances[index].env
        self.cursor.enter(index, RENDER)
        try:
            try:
                frame = np.asarray(env.render())
            except (NotImplementedError, gymnasium.error.DependencyNotInstalled) as error:
                raise Unusable(
                    f"render() raised {error!r}\n  fix: supply what it lacks, or leave out --video"
                ) from None
            if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
                raise Unusable("render() gives no picture\n  fix: return an array of uint8, [height][width][3]")
            rate = float(getattr(env, "metadata", {}).get("render_fps") or 30)
            self.channel.reply({"picture": [frame.shape[1], frame.shape[0], rate]}, [frame[..., :3].tobytes()])
        except Exception as error:
            self.channel.reply({"failure": fault(error, PHASES[RENDER])}, [])

    def close(self, indices: list[int]) -> None:
        self.round = None
        for index in indices:
            instance = self.instances.pop(index, None)
            if instance is not None and hasattr(instance.env, "close"):
                self.cursor.enter(index, CLOSE)
                try:
                    instance.env.close()
                except Exception:
                    traceback.print_exc()


def serve(requests: socket.socket, replies: socket.socket) -> None:
    channel = Channel(requests, replies)
    host = Host(channel)
    try:
        while request := channel.receive():
            kind = request[:1]
            if kind == b"S":
                host.step(request)
            elif kind == b"L":
                host.load(json.loads(request[1:]))
            elif kind == b"R":
                host.render(int(request[1:]))
            elif kind == b"O":
                host.open(json.loads(request[1:]))
            else:
                host.close(json.loads(request[1:]))
                channel.reply({}, [])
    except ConnectionError:
        pass  # The actor left in the middle of an exchange, as it does when the run ends.
    finally:
        host.close(list(host.instances))
