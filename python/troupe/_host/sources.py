"""Which of the loaded Python files are the user's own, and their checksums."""

from __future__ import annotations

import hashlib
import os
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

# Read before any environment can change it.
HOME = Path.cwd()
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
MOST_FILES = 500
# What the config names: modules, and the folders of files with whether their paths are relative.
named_modules: set[str] = set()
named_folders: dict[Path, bool] = {}


def is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts or path.is_relative_to(STANDARD_LIBRARY)


def is_local(file: str | Path | None) -> bool:
    """Whether it is under the working directory, and no part of a Python that is installed there."""
    path = Path(file).resolve() if file else None
    return path is not None and path.is_relative_to(HOME) and path.is_file() and not is_installed(path)


def label(module_name: str, path: Path) -> str | None:
    """A name for an own file that is the same on each host: its path as the config would give it, or its module."""
    package = module_name.partition(".")[0]
    if is_installed(path):
        return module_name if module_name in named_modules and package != "gymnasium" else None
    for folder, is_relative in [(HOME, True), *named_folders.items()]:
        if path.is_relative_to(folder):
            return os.path.relpath(path, HOME) if is_relative else str(path)
    return module_name if any(package == named.partition(".")[0] for named in named_modules) else None


def own_modules() -> dict[str, ModuleType]:
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        is_candidate = isinstance(file, str) and file.endswith(".py") and os.path.isabs(file)
        # Most modules are installed ones, and making a `Path` of each would take a while.
        if is_candidate and ("-packages" not in str(file) or name in named_modules):
            if own := label(name, Path(os.path.normpath(str(file)))):
                found[own] = module
    return found


def checksums() -> dict[str, str]:
    files = [(name, Path(str(module.__file__))) for name, module in own_modules().items()][:MOST_FILES]
    printable = [(name, path) for name, path in files if name.isprintable() and path.is_file()]
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in printable}
