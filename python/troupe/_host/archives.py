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

import numpy as np
from numpy.typing import NDArray

from . import masks, spaces
from .channel import Unusable, install, notice, suggestion

Arrays = dict[str, NDArray[Any]]
PIECE_BYTES = 4 << 20
MASKS, REWARDS, ENDS, SPACES = "action_masks", "rewards", "episode_ends", "spaces"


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

    def spaces(self) -> dict[str, Any] | None:
        with self.open() as archive:
            if f"{SPACES}.npy" not in archive.namelist():
                return None
            found: dict[str, Any] = json.loads(Column(archive, SPACES).whole().item())
            return found

    def episode_ends(self, archive: zipfile.ZipFile, steps: int) -> list[int]:
        if f"{ENDS}.npy" not in archive.namelist():
            return [steps]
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

    def pieces(self, needed: list[str]) -> Iterator[Piece]:
        """The last that is needed is an action."""
        with self.open() as archive:
            held = [name.removesuffix(".npy") for name in archive.namelist()]
            for name in needed:
                if name not in held:
                    raise Unusable(f"it has no array `{name}`\n  fix: {suggestion(name, held)}It has {', '.join(held)}")
            if unused := [name for name in held if name not in (*needed, MASKS, REWARDS, ENDS, SPACES)]:
                notice(f"{self.name} has arrays that are not read: {', '.join(unused)}")
            columns = {name: Column(archive, name) for name in (*needed, MASKS, REWARDS) if name in held}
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


def may_be_longer(name: str) -> bool:
    return name.startswith("observations") or name == MASKS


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

    def spaces(self) -> dict[str, Any] | None:
        observation, action = self.dataset.observation_space, self.dataset.action_space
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
            for key in masks.NAMES:
                if key in (episode.infos or ()):
                    arrays[MASKS] = np.asarray(episode.infos[key])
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
    if not files and path.suffix.lower() == ".npz":
        raise Unusable("there is no such file\n  fix: check the path, which counts from the working directory")
    return [Npz(file) for file in files] or [Minari(name)]
