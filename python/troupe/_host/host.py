"""Makes, steps and closes environments as the actor asks. `envs/src/python` has the other end."""

from __future__ import annotations

import contextlib
import ctypes
import json
import struct
import sys
import traceback
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from . import agents, atari, loading, masks, saving, sharing, sources, spaces, vector
from .channel import Breach, Channel, Cursor, Unusable, fault, notice
from .instance import Hosted, Instance
from .spaces import scalar

IMPORT, MAKE, RESET, STEP, CLOSE, RENDER, CALL, SAVE, RESTORE = range(9)
PHASES = ["importing it", "creating it", "reset()", "step()", "close()", "render()", "a call"]
PHASES += ["state_dict()", "load_state_dict()"]
NORMALISERS = {"VecNormalize", "NormalizeObservation", "NormalizeReward"}
# A reward, with neither flag set.
GOING_ON = struct.Struct("<dxx").pack
NUMBERS = (float, int, np.floating)


def requested(request: bytes) -> tuple[tuple[int, ...], int]:
    """The indices that a request is for, and where the rest of it starts."""
    (count,) = struct.unpack_from("<I", request, 1)
    return struct.unpack_from(f"<{count}I", request, 5), 5 + 4 * count


def notice_normalisers(env: Any) -> None:
    for name in {type(layer).__name__ for layer in masks.layers(env)} & NORMALISERS:
        notice(
            f"{name} keeps running statistics that are not saved with the policy, and rewards that it scales are "
            "reported as scaled\n  fix: leave it out; troupe normalises observations and rewards itself"
        )


def stop_mujocos_timers() -> None:
    """Each new MjData starts its profiler, which takes a sixth of a step. A clock that the user has set stays."""
    mujoco: Any = sys.modules.get("mujoco")
    if hasattr(mujoco, "get_mjcb_time") and mujoco.get_mjcb_time() is None:
        # `set_mjcb_time(None)` would only put the default clock back.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._callbacks.__file__), "mjcb_time").value = None


class Round:
    """The instances that a request to step is for. They are nearly always those of the last."""

    def __init__(self, request: bytes, instances: dict[int, Any], watch: sharing.Watch) -> None:
        indices, end = requested(request)
        chosen: list[tuple[int, Instance]] = [(index, instances[index]) for index in indices]
        self.header = request[:end]
        self.shape = len(indices), spaces.action_width(chosen[0][1].action_space)
        self.decode = spaces.decoder(chosen[0][1].action_space)
        # An array of this shape and dtype is a row as it stands.
        seen = chosen[0][1].observation_space
        self.row_shape, self.row_dtype = seen.shape, None if spaces.is_nested(seen) else spaces.row_dtype(seen)
        self.is_watched = any(watch.is_on(one.env) for _, one in chosen)
        self.members: list[tuple[int, Instance, Any, Any]] = []
        for index, one in chosen:
            step = one.summing_step if one.run.summed else one.env.step
            step = partial(watch.call, one.env, step) if self.is_watched else step
            # One that has a mask has no short way to its view.
            self.members.append((index, one, step, None if one.read_mask else one.encode))


class Host:
    """Each request is answered with notes, and a record for each instance that has no fault in them."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.cursor = Cursor()
        self.instances: dict[int, Hosted] = {}
        self.round: Round | None = None
        self.watch = sharing.Watch()
        self.details: dict[str, Any] = {}
        self.saves = False

    def load(self, request: dict[str, Any]) -> None:
        try:
            self.run = loading.Request(**request)
            self.make = loading.Factory(self.run)
            self.channel.reply({"is_vector": self.make.is_vector}, [])
        except (Exception, SystemExit) as error:
            self.channel.reply({"failure": fault(error, PHASES[IMPORT])}, [])

    def open(self, requests: list[dict[str, Any]]) -> None:
        notes: dict[str, Any] = {"faults": [], "spaces": []}
        records, self.round = [], None
        for request in requests:
            index = request["index"]
            # The others would be no different, and each may take long to make.
            if notes["faults"] and notes["faults"][-1][1]["kind"] == "unusable":
                notes["faults"].append((index, notes["faults"][-1][1]))
                continue
            try:
                records.append(self.start(index, request))
                notes["spaces"].append(self.instances[index].spaces)
            except (Exception, SystemExit) as error:
                notes["faults"].append((index, fault(error, PHASES[self.cursor.words[1]])))
        self.channel.reply({**notes, "details": self.details or None, "saves": self.saves}, records)

    def hosted(self, env: Any, count: int) -> Hosted:
        if self.make.is_vector:
            return vector.host(env, self.run, count)
        if vector.is_vector(type(env)):
            raise Unusable(
                f"it gives a vector environment ({type(env).__name__})\n"
                "  fix: set rollout.vector = true, and have it take `num_envs`, which troupe then passes"
            )
        return agents.host(env, self.run) if agents.is_multi_agent(env) else Instance(env, self.run)

    def start(self, index: int, request: dict[str, Any]) -> bytes:
        self.cursor.enter(index, MAKE)
        env = self.make(request["arguments"], request["wrappers"], request["count"], request["seed"])
        instance = self.instances[index] = self.hosted(env, request["count"])
        sources.named_modules.add(type(getattr(env, "unwrapped", env)).__module__)
        self.watch.add(env)
        stop_mujocos_timers()
        self.cursor.enter(index, RESET)
        view: bytes = self.watch.call(env, instance.start, request["seed"])
        if not self.details:
            self.saves = saving.can_save(env)
            self.details = {"code": sources.checksums(), "dtypes": instance.dtypes()}
            atari.notice_raw(env)
            notice_normalisers(env)
        return view

    def step(self, request: bytes) -> None:
        """A step may take only microseconds, so the usual one goes through as little Python as it can."""
        if self.round is None or self.round.is_watched or not request.startswith(self.round.header):
            self.round = Round(request, self.instances, self.watch)
        round_, words = self.round, self.cursor.words
        notes: dict[str, Any] = {}
        records: list[bytes] = []
        actions = round_.decode(np.ndarray(round_.shape, "f", bytearray(request[len(round_.header) :])))
        self.cursor.enter(round_.members[0][0], STEP)
        add, array, shape, dtype = records.append, np.ndarray, round_.row_shape, round_.row_dtype
        for (index, instance, step, encode), action in zip(round_.members, actions):
            words[0] = index
            try:
                result = step(action)
                if encode and type(result) is tuple and len(result) == 5:
                    seen, reward, terminated, truncated, info = result
                    if terminated is truncated is False and (type(reward) is float or isinstance(reward, NUMBERS)):
                        is_plain = type(seen) is array and seen.dtype is dtype and seen.shape == shape
                        row = seen.tobytes() if is_plain else encode(seen)
                        add(GOING_ON(reward))
                        add(row)
                        if type(info) is dict and info and ("action_mask" in info or "action_masks" in info):
                            instance.notice_mask(info)
                        continue
                records += self.conclude(index, instance, result, notes)
            except (Exception, SystemExit) as error:
                notes.setdefault("faults", []).append((index, fault(error, PHASES[words[1]])))
            words[1] = STEP
        self.cursor.note_core()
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
        if not isinstance(reward, NUMBERS):
            reward = scalar(reward, "the reward")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = bool(scalar(terminated, "terminated")), bool(scalar(truncated, "truncated"))
        head = struct.pack("<d??", reward, terminated, truncated)
        if not (terminated or truncated):
            if instance.read_mask is None:
                instance.notice_mask(info)
            return head, instance.view(observation, info)
        last, numbers = instance.encode(observation), instance.sums.close(0, info)
        if self.run.wants_cut_masks and not terminated:
            last += instance.last_mask(observation, info)
        self.cursor.enter(index, RESET)
        view = self.watch.call(instance.env, instance.reset)
        notes.setdefault("infos", []).append(numbers)
        return (head, view) if terminated else (head, last, view)

    def move(self, request: bytes) -> None:
        """Steps vector or PettingZoo environments, in which only some slots may move."""
        indices, at = requested(request)
        words = np.frombuffer(bytearray(request[at:]), np.uint32)
        notes: dict[str, list[Any]] = {"faults": [], "infos": []}
        records, at = [], 0
        for index in indices:
            count, numbers = words[at : at + 2].tolist()
            movers, at = words[at + 2 : at + 2 + count], at + 2 + count + numbers
            instance: Any = self.instances[index]
            self.cursor.enter(index, STEP)
            try:
                record = self.watch.call(instance.env, instance.step, movers, words[at - numbers : at].view(np.float32))
                records.append(record.pack())
                notes["infos"] += record.infos
            except (Exception, SystemExit) as error:
                notes["faults"].append((index, fault(error, PHASES[STEP])))
        self.cursor.note_core()
        self.channel.reply({key: own for key, own in notes.items() if own}, records)

    def save(self, request: bytes) -> None:
        faults, records = [], list[bytes]()
        for index in requested(request)[0]:
            self.cursor.enter(index, SAVE)
            try:
                pickled = self.instances[index].save()
                records += struct.pack("<I", len(pickled)), pickled
            except (Exception, SystemExit) as error:
                faults.append((index, fault(error, PHASES[SAVE])))
        self.channel.reply({"faults": faults} if faults else {}, records)

    def restore(self, request: bytes) -> None:
        indices, at = requested(request)
        faults = []
        for index in indices:
            calls, length = struct.unpack_from("<II", request, at)
            pickled, at = request[at + 8 : at + 8 + length], at + 8 + length
            self.cursor.enter(index, RESTORE)
            try:
                self.instances[index].restore(pickled)
                self.instances[index].restored = (pickled, calls) if calls else None
            except (Exception, SystemExit) as error:
                faults.append((index, fault(error, PHASES[RESTORE])))
        self.channel.reply({"faults": faults}, [])

    def call(self, instances: list[tuple[int, int | None]], first: int, calls: list[dict[str, Any]]) -> None:
        """An instance that comes with a seed has not stepped yet, and is reset again after the calls.

        One that was restored gets the calls that it has had before, for what its state leaves out, and then that state.
        """
        faults, records = [], []
        for index, seed in instances:
            instance, position, during = self.instances[index], first, ""
            try:
                for position, call in enumerate(calls, first):
                    self.cursor.enter(index, CALL)
                    during = f"{call['method']}(), which run.call or the curriculum asked for,"
                    instance.call(call["method"], json.loads(call["arguments"]))
                    if instance.restored and instance.restored[1] == position + 1:
                        instance.restore(instance.restored[0])
                        instance.restored = None
                if seed is not None:
                    self.cursor.enter(index, RESET)
                    during = PHASES[RESET]
                    records.append(instance.reset(seed))
            except (Exception, SystemExit) as error:
                faults.append((index, fault(error, during) | ({} if during == PHASES[RESET] else {"call": position})))
        self.channel.reply({"faults": faults}, records)

    def render(self, index: int) -> None:
        env = self.instances[index].env
        self.cursor.enter(index, RENDER)
        try:
            try:
                frame = np.asarray(self.instances[index].render())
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
            self.watch.remove(instance and instance.env)
            if instance is not None and hasattr(instance.env, "close"):
                self.cursor.enter(index, CLOSE)
                try:
                    instance.env.close()
                except Exception:
                    traceback.print_exc()


def serve(channel: Channel) -> None:
    host = Host(channel)
    try:
        while request := channel.receive():
            kind = request[:1]
            if kind == b"S":
                host.step(request)
            elif kind == b"M":
                host.move(request)
            elif kind == b"V":
                host.save(request)
            elif kind == b"T":
                host.restore(request)
            elif kind == b"L":
                host.load(json.loads(request[1:]))
            elif kind == b"R":
                host.render(int(request[1:]))
            elif kind == b"F":
                host.call(**json.loads(request[1:]))
            elif kind == b"O":
                host.open(json.loads(request[1:]))
            else:
                host.close(json.loads(request[1:]))
                channel.reply({}, [])
    except ConnectionError:
        pass  # The actor left in the middle of an exchange, as it does when the run ends.
    finally:
        host.close(list(host.instances))
