"""The constants that a script has changed in its own modules, as in `envs.PENALTY = 2`, which workers must too."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from ._host.sources import NEVER_OWN, is_installed

CHANGING_METHODS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}


def own_trees(names: Iterable[Any]) -> dict[str, ast.Module]:
    """Of these modules, if they are the user's, and of the user's other modules that they use."""
    trees: dict[str, ast.Module] = {}
    waiting, seen = list(names), set()
    while waiting:
        name = waiting.pop()
        if not isinstance(name, str) or name in seen or name.partition(".")[0] in NEVER_OWN:
            continue
        seen.add(name)
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and file.endswith(".py") and not is_installed(Path(file).resolve()):
            with contextlib.suppress(OSError, SyntaxError):
                trees[name] = tree = ast.parse(Path(file).read_bytes())
                waiting += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
            for value in vars(sys.modules[name]).values():
                is_code = isinstance(value, type) or type(value).__name__ == "function"
                waiting.append(value.__name__ if type(value) is ModuleType else is_code and value.__module__)
    return trees


def constants(body: list[ast.stmt], owners: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each literal that a module or its classes give a name, by its path."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from constants(node.body, (*owners, node.name))
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                yield (*owners, target.id), ast.literal_eval(node.value)  # type: ignore[attr-defined]


def last_name(node: ast.AST) -> str:
    return last_name(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", getattr(node, "attr", ""))


def changed(modules: Iterable[Any], mentioned: set[str]) -> dict[str, Any]:
    """By names such as `envs:Walk.size`. A value that the modules change themselves, such as a counter, is none."""
    trees = own_trees(modules)
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    literals = [(name, *constant) for name, tree in trees.items() for constant in constants(tree.body)]
    read = mentioned | {last_name(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load)}
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    writes = Counter(last_name(node) for node in stores if getattr(getattr(node, "value", 0), "id", "") != "self")
    writes.update(
        last_name(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in CHANGING_METHODS
    )
    writes.subtract(path[-1] for _, path, _ in literals)
    found: dict[str, Any] = {}
    for name, path, literal in literals:
        with contextlib.suppress(AttributeError):
            now = reduce(getattr, path, sys.modules[name])
            is_kept_apart = hasattr(type(now), "__get__") or hasattr(type(now), "__members__")
            if path[-1] in read and writes[path[-1]] <= 0 and not is_kept_apart and repr(now) != repr(literal):
                # Other modules may have imported it by name, before or after the change.
                copies = [own for own in trees if len(path) == 1 and path[0] in vars(sys.modules[own])]
                found |= {f"{own}:{path[0]}": vars(sys.modules[own])[path[0]] for own in copies}
                found[f"{name}:{'.'.join(path)}"] = now
    return dict(sorted(found.items()))
