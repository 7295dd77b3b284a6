"""Importing the modules and the files that a config names. It needs only the standard library."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import os
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from . import scripts, sources
from .channel import Unusable, install, suggestion


def load_module(name: str, package: str | None = None) -> Any:
    if name.endswith(".py"):
        return load_file(Path(name).expanduser())
    try:
        # The program's own wrappers, whichever package is installed.
        return importlib.import_module(__package__ if name == "troupe" else name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        fix = install(package) if package else "install it, run from its folder, or use --python"
        raise Unusable(f"{sys.executable} has no module `{error.name}`\n  fix: {fix}") from None


def execute(name: str, path: Path) -> ModuleType:
    """Runs a file, or a folder as a package, under this name if it is free."""
    file = path / "__init__.py" if path.is_dir() else path
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})
        if attributes.get("__file__") == str(file) or attributes.get("__path__") == [str(path)]:
            return module
    name = name.replace(".", "_")
    while name in sys.modules:
        name = f"_{name}"
    if not file.exists():
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = [str(path)]
        return module
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_file(typed: Path) -> Any:
    """A file with relative imports is loaded as part of its package, and any other by itself."""
    path = Path(os.path.abspath(typed))
    if not path.is_file():
        raise Unusable(f"there is no file {path}\n  fix: check the path, which counts from the working directory")
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root = path.parents[min(max(depth - 1, 0), len(path.parents) - 1)]
    while depth and root != root.parent and (root.parent / "__init__.py").exists():
        root = root.parent
    sources.named_folders[root] = not typed.is_absolute()
    if (root / "__init__.py").exists() or depth:
        sys.path.append(str(root.parent))
    if not depth:
        sys.path.insert(0, str(root))
        return execute(path.stem, path)
    sys.path.append(str(path.parent))
    inner = [part for part in path.with_suffix("").relative_to(root).parts if part != "__init__"]
    return importlib.import_module(".".join([execute(root.name, root).__name__, *inner]))


def find_class(name: str, key: str, directory: str, objects: dict[str, Any]) -> Any:
    """What the setting `key` names."""
    if scripts.stands_for_code(name):
        return scripts.find(objects, name)
    source, _, attribute = sources.from_directory(name, directory).rpartition(":")
    if not source:
        raise Unusable(f"`{key}` is {name!r}\n  fix: write path/file.py:Class, or module:Class")
    if directory not in sys.path:
        sys.path.insert(0, directory)
    sources.named_modules.add(source)
    module = load_module(source)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        hint = suggestion(attribute, dir(module))
        raise Unusable(f"{source} has no `{attribute}`\n  fix: {hint}Name one of its classes") from None
