"""Digests of the code that an environment or an encoder uses, in the user's files.

Comments, docstrings, layout, type hints, prints, the `__main__` block, and definitions that nothing used refers to are
left out, so a new plot is no new experiment. Names are matched across all files with no regard to scope, which errs
towards counting.
"""

from __future__ import annotations

import ast
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Code with one of these can reach a definition without naming it.
REFLECTION = {"globals", "eval", "exec", "import_module", "__subclasses__", "__init_subclass__", "metaclass"}
# A method of such a name, and a statement that starts so, change no result.
PLOT = re.compile(r"_*(plot|visuali[sz]e)(_\w+)?")
OUTPUT = re.compile(
    r"(print|os\.makedirs|(np|numpy|torch)\.set_printoptions|(plt|matplotlib|sns|logging|warnings)\.[\w.]+)\("
)
# They depend on the version of Python, or on where a node stands.
INCIDENTAL_FIELDS = ("ctx", "kind", "type_comment")


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def canonical(node: Any) -> Any:
    if isinstance(node, list):
        return [canonical(item) for item in node if not is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in INCIDENTAL_FIELDS]
    return type(node).__name__, [(name, canonical(value)) for name, value in fields if value not in (None, [])]


def parse(source: bytes) -> list[ast.stmt]:
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            node.body = [own for own in node.body if not PLOT.fullmatch(getattr(own, "name", ""))]
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return list(statements(module))


def statements(module: ast.Module) -> Iterator[ast.stmt]:
    """Those that run on an import, with an import statement for each imported name."""
    for node in module.body:
        if isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif isinstance(node, ast.If) and re.fullmatch(r"__name__ == .__main__.", ast.unparse(node.test)):
            yield from node.orelse
        elif not is_docstring(node) and not (isinstance(node, ast.Expr) and OUTPUT.match(ast.unparse(node))):
            yield node


def registers(nodes: Iterable[ast.AST]) -> bool:
    return any("regist" in name.lower() for node in nodes for name in mentioned(node))


def defined(node: ast.stmt) -> list[str]:
    """The names that are all a statement makes. With none, it counts whether or not anything refers to it."""
    if isinstance(node, DEFINITIONS):
        return [] if registers(node.decorator_list) else [node.name]
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names if alias.name != "*"]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names if len(names) == len(targets) and not (names and registers([node])) else []


def names_in_text(text: str) -> list[str]:
    """Of a text such as `envs.walk:Walk`."""
    return re.split(r"[.:/]", text) if re.fullmatch(r"[\w.:/-]+", text) else []


def mentioned(statement: ast.AST) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            # A module's `eval()` is not Python's.
            names.add(node.attr if node.attr != "eval" else "")
        elif isinstance(node, (ast.alias, ast.keyword)):
            names.add(node.name if isinstance(node, ast.alias) else "metaclass" if node.arg == "metaclass" else "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.update(set(names_in_text(node.value)) - REFLECTION)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "getattr" and len(node.args) > 1:
            owner, name = node.args[:2]
            if not isinstance(name, ast.Constant) and not ast.unparse(owner).startswith("self"):
                names.add("globals")
    return names


def used_statements(files: Mapping[str, bytes], roots: Iterable[str]) -> dict[str, list[ast.stmt]]:
    """`roots` are the texts that name what is used, such as the config's `env`. A file that is no Python has none."""
    parsed = {}
    for label, source in files.items():
        try:
            parsed[label] = parse(source)
        except (SyntaxError, ValueError, RecursionError):
            continue
    unused, waiting = defaultdict(list), []
    for node in (node for nodes in parsed.values() for node in nodes):
        for name in (names := defined(node)):
            unused[name].append(node)
        waiting += [] if names else [node]
    # A module's own `__getattr__` answers for names that it does not define.
    reached = {"__getattr__", *(name for root in roots for name in names_in_text(root))} - REFLECTION
    used = set()
    while waiting or reached:
        for name in list(unused) if reached & REFLECTION else reached:
            waiting += unused.pop(name, ())
        reached = {name for node in waiting if node not in used for name in mentioned(node)}
        used.update(waiting)
        waiting = []
    return {label: [node for node in nodes if node in used] for label, nodes in parsed.items()}


def digest(nodes: list[ast.stmt]) -> str:
    return hashlib.sha256(repr(canonical(nodes)).encode()).hexdigest()[:16]


def imports(nodes: list[ast.stmt]) -> Iterator[tuple[str, int]]:
    """What may be modules that these import, inside functions too, each with its number of leading dots."""
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            yield from ((name.strip("."), node.level) for name in names)
