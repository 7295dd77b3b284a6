"""Demonstrations as `.npz` files and Minari data sets have them, a piece at a time."""

from __future__ import annotations

import glob
import json
import math
import sys
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from .. import masks, spaces
from ..channel import Unusable, install, notice, suggestion

Arrays = dict[str, NDArray[Any]]
PIECE_BYTES = 4 << 20
MASKS, REWARDS, ENDS, SPACES = "action_masks", "rewards", "episode_ends", "spaces"
# What D4RL, imitation, robomimic and others call the same arrays.
ALIASES = {
    "observations": ("obs", "observation", "states", "state"),
    "actions": ("action", "acts"),
    MASKS: ("action_mask",),
}
# Flags that are true on an episode's last row, or on its first.
END_FLAGS = ("dones", "done", "terminals", "terminated", "terminations", "timeouts", "truncated", "truncations")
# Those of them that a time limit leaves false, by the name that a piece has for all.
TERMINATED, TERMINATION_FLAGS = "terminated", ("terminated", "terminations", "terminals")
START_FLAGS = ("episode_starts", "is_first")


class Piece(NamedTuple):
    """Some steps of one episode. Both are counted from 0."""

    episode: int
    first_step: int
    arrays: Arrays
    is_last: bool


class Column:
    """An array in an `.npz`, which is read from its start to its end, and never whole."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.file = archive.open(f"{name}.npy")
        is_first = np.lib.format.read_magic(self.file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        self.shape, is_transposed, self.dtype = header(self.file)
        if self.dtype.hasobject:
            raise Unusable(
                f"`{name}` holds Python objects\n  fix: save one array of numbers, with all episodes' steps one after "
                "another, and `episode_ends`; a Dict's parts go under `observations.KEY`"
            )
        self.length = self.shape[0] if self.shape else 0
        self.row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        # Its rows are then scattered all over the file.
        self.rest = self.whole(order="F") if is_transposed else None

    def whole(self, order: Any = "C") -> NDArray[Any]:
        return np.frombuffer(self.file.read(), self.dtype).reshape(self.shape, order=order)

    def read(self, rows: int) -> NDArray[Any]:
        if self.rest is not None:
            first, self.rest = self.rest[:rows], self.rest[rows:]
            return first
        return np.frombuffer(self.file.read(rows * self.row_bytes), self.dtype).reshape(rows, *self.shape[1:])


class Npz:
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path

    def open(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(self.path)
        except zipfile.BadZipFile:
            raise Unusable("it is no .npz, or is cut off\n  fix: save it again with numpy.savez") from None

    def spaces(self, is_for_env: bool) -> dict[str, Any] | None:
        with self.open() as archive:
            if f"{SPACES}.npy" not in archive.namelist():
                return None
            found: dict[str, Any] = json.loads(Column(archive, SPACES).whole().item())
            return found

    def episode_ends(self, archive: zipfile.ZipFile, steps: int) -> list[int]:
        if f"{ENDS}.npy" not in archive.namelist():
            return self.flagged_ends(archive, steps)
        found = spaces.numbers(Column(archive, ENDS).whole(), f"`{ENDS}`").ravel()
        # They may count the observations, of which each episode has one more.
        if len(found) and found[-1] == steps + len(found):
            found = found - np.arange(1, len(found) + 1)
        ends = found.astype(np.int64)
        if not len(ends) or (ends != found).any() or ends[-1] != steps or (np.diff(ends, prepend=0) <= 0).any():
            raise Unusable(
                f"`{ENDS}` is {np.array2string(found, threshold=8)}, and `actions` has {steps} rows\n"
                f"  fix: give the index after each episode's last row, so that they rise and end with {steps}"
            )
        listed: list[int] = ends.tolist()
        return listed

    def flagged_ends(self, archive: zipfile.ZipFile, steps: int) -> list[int]:
        ends = {steps}
        for name in (name for name in (*END_FLAGS, *START_FLAGS) if f"{name}.npy" in archive.namelist()):
            flags = spaces.numbers(Column(archive, name).whole(), f"`{name}`")
            if flags.size != steps or ((flags != 0) & (flags != 1)).any():
                raise Unusable(
                    f"`{name}` has shape {flags.shape}, or holds more than 0 and 1, and `actions` has {steps} rows\n"
                    "  fix: give it a true or false for each step"
                )
            ends.update((np.flatnonzero(flags) + (name in END_FLAGS)).tolist())
        return sorted(ends - {0}) or [steps]

    def pieces(self, needed: list[str]) -> Iterator[Piece]:
        """The last that is needed is an action."""
        with self.open() as archive:
            stored = by_usual_name([name.removesuffix(".npy") for name in archive.namelist()])
            held = list(stored)
            stored |= {name: stored[own] for name, own in stand_ins(needed, held).items()}
            for name in needed:
                if name not in stored:
                    raise Unusable(f"it has no array `{name}`\n  fix: {suggestion(name, held)}It has {', '.join(held)}")
            read = {name: own for name, own in stored.items() if name in (*needed, REWARDS) or is_mask(name)}
            read |= dict(zip([TERMINATED], (stored[name] for name in TERMINATION_FLAGS if name in stored)))
            known = {*read.values(), ENDS, SPACES, *END_FLAGS, *START_FLAGS}
            if unused := [stored[name] for name in held if stored[name] not in known]:
                notice(f"{self.name} has arrays that are not read: {', '.join(unused)}")
            columns = {name: Column(archive, own) for name, own in read.items()}
            steps = columns[needed[-1]].length
            ends = self.episode_ends(archive, steps)
            for name, column in columns.items():
                if column.length != steps and not (may_be_longer(name) and column.length == steps + len(ends)):
                    short = min(column.length, steps - 1)
                    episode = int(np.searchsorted(ends, short, "right"))
                    raise Unusable(
                        f"`{name}` has {column.length} rows and `{needed[-1]}` has {steps}, so they part at episode "
                        f"{episode}, step {short - [0, *ends][episode]}\n  fix: give each array a row for each step"
                    )
            most = max(1, PIECE_BYTES // max(1, sum(column.row_bytes for column in columns.values())))
            for episode, length in enumerate(np.diff(ends, prepend=0).tolist()):
                for first in range(0, length, most):
                    arrays = {name: column.read(min(most, length - first)) for name, column in columns.items()}
                    yield Piece(episode, first, arrays, first + most >= length)
                for column in columns.values():
                    column.read(int(column.length > steps))


def by_usual_name(names: list[str]) -> dict[str, str]:
    """Each array's name here, and its name in the file."""
    roots = {name.partition(".")[0] for name in names}
    renamed: dict[str, str] = {}
    for usual, aliases in ALIASES.items():
        found = [alias for alias in aliases if alias in roots and usual not in roots]
        if len(found) > 1:
            raise Unusable(f"it has both `{found[0]}` and `{found[1]}`\n  fix: save the right one as `{usual}`")
        renamed |= dict.fromkeys(found, usual)
    parts = [name.partition(".") for name in names]
    return {renamed.get(root, root) + dot + rest: name for name, (root, dot, rest) in zip(names, parts)}


def stand_ins(needed: list[str], held: list[str]) -> dict[str, str]:
    """MiniGrid's preset has a wrapper that keeps only the observation's `image`."""
    return {"observations": "observations.image"} if "observations" in needed and "observations.image" in held else {}


def is_mask(name: str) -> bool:
    return name.partition(".")[0] == MASKS


def may_be_longer(name: str) -> bool:
    return name.startswith("observations") or is_mask(name)


def is_numeric(space: Any) -> bool:
    return isinstance(space, (*spaces.CHOICES, gymnasium.spaces.Box, gymnasium.spaces.MultiBinary))


def numeric_parts(space: Any) -> Any:
    """A Dict without its text, which a run's wrappers must drop too."""
    if not isinstance(space, gymnasium.spaces.Dict):
        return space
    kept = {key: part for key, part in space.spaces.items() if spaces.is_nested(part) or is_numeric(part)}
    return gymnasium.spaces.Dict({key: numeric_parts(part) for key, part in kept.items()})


def by_leaf(root: str, value: Any) -> Arrays:
    if not isinstance(value, (Mapping, tuple)):
        return {root: np.asarray(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {name: own for key, part in parts for name, own in by_leaf(f"{root}.{key}", part).items()}


class Minari:
    def __init__(self, name: str) -> None:
        self.name, folder = name, Path(name).expanduser()
        try:
            import minari
        except ImportError as error:
            raise Unusable(
                f"it is no .npz, and {sys.executable} cannot import Minari ({error})\n  fix: {install('minari[hdf5]')}"
            ) from None
        try:
            if folder.is_dir():
                self.dataset = minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
            else:
                self.dataset = minari.load_dataset(name)
        except (FileNotFoundError, ValueError) as error:
            raise Unusable(
                f"it is neither a file nor a data set that Minari can open here ({str(error).partition('. ')[0]})\n"
                f"  fix: check the path or, for an ID, run `minari download {name}`"
            ) from None

    def spaces(self, is_for_env: bool) -> dict[str, Any] | None:
        """With an environment, it is that which says what the policy sees."""
        observation, action = self.dataset.observation_space, self.dataset.action_space
        if not is_for_env and numeric_parts(observation) != observation:
            raise Unusable(
                "its observations have a part that is not numbers, such as text\n"
                "  fix: name its environment with --env, with wrappers that drop that part"
            )
        observation = numeric_parts(observation)
        infos = self.dataset[0].infos if len(self.dataset) else None
        has_masks = any(key in (infos or ()) for key in masks.NAMES) or any(masks.observation_keys(observation))
        return {
            "observation": spaces.describe(observation, "observation"),
            "action": spaces.describe(action, "action"),
            "masked": has_masks and bool(masks.choices(action)),
        }

    def pieces(self, needed: list[str]) -> Iterator[Piece]:
        for number, episode in enumerate(self.dataset.iterate_episodes()):
            arrays = by_leaf("observations", episode.observations) | by_leaf("actions", episode.actions)
            arrays |= {name: arrays[own] for name, own in stand_ins(needed, list(arrays)).items()}
            for key in masks.NAMES:
                if key in (episode.infos or ()):
                    arrays |= by_leaf(MASKS, episode.infos[key])
            arrays = {name: array for name, array in arrays.items() if name in needed or is_mask(name)}
            arrays |= {REWARDS: np.asarray(episode.rewards), TERMINATED: np.asarray(episode.terminations)}
            steps = len(arrays[needed[-1]])
            for name, array in arrays.items():
                if len(array) != steps and not (may_be_longer(name) and len(array) == steps + 1):
                    raise Unusable(
                        f"`{name}` has {len(array)} rows and `{needed[-1]}` has {steps}, so they part at episode "
                        f"{number}, step {min(len(array), steps)}\n  fix: record that episode again"
                    )
            most = max(1, PIECE_BYTES * steps // max(1, sum(array.nbytes for array in arrays.values())))
            for first in range(0, steps, most):
                own = {name: array[first : min(first + most, steps)] for name, array in arrays.items()}
                yield Piece(number, first, own, first + most >= steps)


def find(name: str) -> list[Npz | Minari]:
    path = Path(name).expanduser()
    if path.is_file():
        return [Npz(path)]
    files = sorted(path.glob("*.npz")) if path.is_dir() else sorted(map(Path, glob.glob(str(path))))
    # macOS leaves a `._NAME` beside each file that it copies.
    files = [file for file in files if not file.name.startswith(".")]
    if not files and path.suffix.lower() == ".npz":
        raise Unusable("there is no such file\n  fix: check the path, which counts from the working directory")
    return [Npz(file) for file in files] or [Minari(name)]
