"""The user's own Python files: which they are, their checksums, and importing one run's apart from another's."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

from . import usage
from .channel import Unusable

# Read before any environment can change it.
HOME = Path.cwd()
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
MOST_FILES = 500
# What the config names: modules, and the folders of files with whether their paths are relative.
named_modules: set[str] = set()
named_folders: dict[Path, bool] = {}
# A script's own part of `sys.path`.
script_folders: list[Path] = []
# What a script's functions import.
lazy_imports: set[str] = set()
# One process cannot hold two copies of these, wherever they are installed.
NEVER_OWN = {"__main__", "__mp_main__", "troupe", "gymnasium", "numpy", "torch", "sitecustomize", "usercustomize"}


def is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts or path.is_relative_to(STANDARD_LIBRARY)


def is_local(file: str | Path | None) -> bool:
    """Whether it is under the working directory, and no part of a Python that is installed there."""
    path = Path(file).resolve() if file else None
    return path is not None and path.is_relative_to(HOME) and path.is_file() and not is_installed(path)


def label(module_name: str, path: Path, home: Path) -> str | None:
    """A name for an own file that is the same on each host: its path as the config would give it, or its module."""
    package = module_name.partition(".")[0]
    if package in NEVER_OWN:
        return None
    if is_installed(path):
        return module_name if module_name in named_modules else None
    for folder, is_relative in [(home, True), *named_folders.items()]:
        if path.is_relative_to(folder):
            return os.path.relpath(path, home) if is_relative else str(path)
    is_named = any(package == named.partition(".")[0] for named in named_modules)
    return module_name if is_named or any(map(path.is_relative_to, script_folders)) else None


def own_modules(modules: Mapping[str, object] = sys.modules, home: str | Path = HOME) -> dict[str, ModuleType]:
    found = {}
    for name, module in list(modules.items()):
        if type(module) is not ModuleType:
            continue
        file = vars(module).get("__file__")
        is_candidate = isinstance(file, str) and file.endswith(".py") and os.path.isabs(file)
        # Most modules are installed ones, and making a `Path` of each would take a while.
        is_stock = "-packages" in str(file) or str(file).startswith(str(STANDARD_LIBRARY))
        if is_candidate and (not is_stock or name in named_modules):
            if own := label(name, Path(os.path.normpath(str(file))), Path(home)):
                found[own] = module
    return found


def own_file(name: str, folders: Iterable[Path]) -> dict[str, Path]:
    """That of a module which may not have been imported yet, by its label."""
    stems = [folder.joinpath(*name.split(".")) for folder in folders if re.fullmatch(r"\w[\w.]*", name)]
    files = [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(file)]
    return {own: Path(file) for file in files[:1] if (own := label(name, Path(file), HOME))}


def checksums(part: str, roots: Iterable[str], modules: Mapping[str, ModuleType]) -> dict[str, dict[str, str]]:
    """As `Sources` in `common/src/origin.rs`. `part` is `env`, `encoder` or `algo`, and `roots` name what it uses."""
    roots, folders = list(roots), [HOME, *named_folders, *script_folders]
    new = {name: Path(str(module.__file__)) for name, module in modules.items()}
    paths: dict[str, Path] = {}
    while True:
        paths = dict(list((paths | new).items())[:MOST_FILES])
        files = {name: path.read_bytes() for name, path in paths.items() if name.isprintable() and path.is_file()}
        used = usage.used_statements(files, roots)
        # A function may import a file only when it is first called.
        found = [own_file(name, folders) for name in lazy_imports]
        for own, nodes in used.items():
            for name, dots in usage.imports(nodes):
                found.append(own_file(name, list(paths[own].parents)[dots - 1 : dots] if dots else folders))
        new = {name: path for file in found for name, path in file.items() if path not in paths.values()}
        if not new.keys() - paths.keys() or len(paths) == MOST_FILES:
            return {
                "code": {name: hashlib.sha256(source).hexdigest() for name, source in files.items()},
                "used": {f"{part}:{name}": usage.digest(nodes) for name, nodes in used.items()},
            }


def refuse_changed(stored: dict[str, dict[str, str]], found: dict[str, dict[str, str]], whose: str) -> None:
    """For code that runs in a user's process. It decides as `Sources::changed` does."""
    edited = [key.partition(":")[2] for key, digest in found["used"].items() if stored["used"].get(key) != digest]
    if files := [file for file in edited if stored["code"].get(file, found["code"][file]) != found["code"][file]]:
        raise Unusable(
            f"{whose} code has changed since this policy was trained: {', '.join(files)}\n"
            '  fix: use the code that it was trained with, or accept that with allow="changed-code"'
        )


def from_directory(name: str, directory: str) -> str:
    """A name such as `envs.py:Walk`, with its file found from that directory."""
    source, _, attribute = name.rpartition(":")
    is_elsewhere = source.endswith(".py") and directory != os.getcwd()
    return f"{os.path.join(directory, os.path.expanduser(source))}:{attribute}" if is_elsewhere else name


@contextlib.contextmanager
def apart(folders: Iterable[str]) -> Iterator[dict[str, ModuleType]]:
    """In a user's process, imports what these folders hold anew, and leaves the user's modules as they were.

    So two runs may each have a `model.py`. Afterwards, the dict that it gives holds the modules that were imported.
    """
    folders = [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
    names = {name.removesuffix(".py") for folder in folders for name in os.listdir(folder)} - NEVER_OWN

    def take_out() -> dict[str, ModuleType]:
        taken = {}
        for name in [name for name in sys.modules if name.lstrip("_").partition(".")[0] in names]:
            attributes = getattr(sys.modules[name], "__dict__", {})
            place = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
            if place and not str(place).endswith(".so") and not is_installed(Path(place)):
                taken[name] = sys.modules.pop(name)
        return taken

    hidden, path, imported = take_out(), sys.path[:], dict[str, ModuleType]()
    sys.path[:0] = folders
    try:
        yield imported
    finally:
        imported.update(take_out())
        sys.modules.update(hidden)
        # They stay at the end, for an import inside a function.
        sys.path[:] = path + [folder for folder in folders if folder not in path]
