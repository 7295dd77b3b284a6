"""A digest of what a script's functions, classes and objects do, which is the same each time that the script starts.

It covers their code and the values that they read. It leaves out comments, docstrings, secrets, the time, the names
of output folders, methods that plot, and those fields of a shared object, such as `args`, that the code never reads.
"""

from __future__ import annotations

import copyreg
import dis
import hashlib
import inspect
import os
import random
import re
import time
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ._host.usage import PLOT

DEEPEST = 100
PLAIN = (type(None), bool, int, float, complex, bytes, type(...))
SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
SHORTEST_SECRET = 8
OUTPUT_NAME = re.compile(r"(run|exp|experiment)_?name|(out|output|log|save|video|run)_?(dir|folder|path)?", re.I)
DAY = 86_400
VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
# A field's name, and whether it is an attribute or a key.
Path = tuple[tuple[str, bool], ...]


def is_scripts(value: Any) -> bool:
    """Whether a function or a class cannot be imported, so that its code has to travel."""
    return value.__module__ == "__main__" or "<" in value.__qualname__


def secrets() -> dict[str, str]:
    """By their values, the environment's variables that are named like secrets."""
    named = [(name, value) for name, value in sorted(os.environ.items()) if SECRET_VARIABLE.search(name)]
    return {value: name for name, value in named if len(value) >= SHORTEST_SECRET}


def instructions(code: CodeType) -> list[dis.Instruction]:
    """Without those that only mark a line, or store a docstring or a line's number."""
    kept: list[dis.Instruction] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in ("__doc__", "__firstlineno__"):
            kept.pop()
        elif instruction.opname not in ("NOP", "EXTENDED_ARG"):
            kept.append(instruction)
    return kept


def reads(code: CodeType) -> Iterator[tuple[str, Path]]:
    """Each variable that the code loads, with the fields that it takes from that at once, as in `args.env.size`."""
    listed = instructions(code)
    for position, instruction in enumerate(listed):
        if isinstance(instruction.argval, CodeType):
            yield from reads(instruction.argval)
        if instruction.opname not in VARIABLE_LOADS:
            continue
        path, rest = [], listed[position + 1 : position + 9]
        while len(rest) > 1:
            is_subscript = rest[1].opname == "BINARY_SUBSCR" or rest[1].argrepr == "[]"
            if rest[0].opname == "LOAD_ATTR":
                path.append((rest.pop(0).argval, True))
            elif rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str) and is_subscript:
                path.append((rest[0].argval, False))
                rest = rest[2:]
            else:
                break
        yield instruction.argval, tuple(path)


def field(name: str, value: Any, path: Path) -> tuple[str, Any]:
    """Follows the path as far as it names data. A method or a property may read any field of its object."""
    for key, is_attribute in path:
        if is_attribute and not isinstance(value, ModuleType):
            found = inspect.getattr_static(value, key, partial)
            if callable(found) or isinstance(found, (property, cached_property, staticmethod, classmethod)):
                break
            name, value = f"{name}.{key}", getattr(value, key, None)
        elif not is_attribute and isinstance(value, Mapping) and value is not os.environ and key in value:
            name, value = f"{name}.{key}", value[key]
        else:
            break
    return name, value


class Fingerprint:
    """With a `seed`, a value that is named as a seed and equals it counts as the same, whichever number it is."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed, self.secrets = seed, secrets()
        # All the strings and names that it has met.
        self.texts: set[str] = set()
        # Those of all that it has met and a worker would import.
        self.modules: set[str] = set()
        self.has_code = False
        # Each object with its digest, by its ID. The object is held so that no other gets that ID.
        self.known: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any, depth: int = 0) -> str:
        if type(value) is str:
            self.texts.update([] if value in self.secrets else [value])
            return repr(self.secrets.get(value, value))
        if type(value) is float and 0 <= time.time() - value < DAY:
            return "the time"
        if type(value) in PLAIN or isinstance(value, np.generic):
            return str(value)
        if id(value) not in self.known:
            self.known[id(value)] = value, "itself"
            parts = self.parts(value, depth) if depth < DEEPEST else []
            text = " ".join([type(value).__name__, *(self.of(part, depth + 1) for part in parts)])
            self.known[id(value)] = value, hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        return self.known[id(value)][1]

    def named(self, pairs: Any) -> list[Any]:
        def counted(name: Any, value: Any) -> Any:
            last = name.rpartition(".")[2] if isinstance(name, str) else ""
            if isinstance(value, (str, os.PathLike)) and OUTPUT_NAME.fullmatch(last):
                return None
            is_runs_seed = isinstance(value, (int, np.integer)) and value == self.seed and "seed" in last.lower()
            return "{seed}" if is_runs_seed else value

        return [part for name, value in pairs for part in (name, counted(name, value))]

    def of_function(self, function: FunctionType) -> list[Any]:
        code, variables = function.__code__, dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            variables[name] = None if "empty" in repr(cell) else cell.cell_contents
        used = dict(field(name, variables[name], path) for name, path in reads(code) if name in variables)
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = [*zip(parameters, reversed(function.__defaults__ or ())), *(function.__kwdefaults__ or {}).items()]
        return [code, *self.named([*defaults, *used.items()])]

    def parts(self, value: Any, depth: int) -> list[Any]:
        if isinstance(value, CodeType):
            self.has_code = True
            listed = instructions(value)
            self.modules.update(own.argval for own in listed if own.opname == "IMPORT_NAME")
            places = {own.offset: position for position, own in enumerate(listed)}
            is_jump = {*dis.hasjrel, *dis.hasjabs}.__contains__
            arguments = [places.get(own.argval) if is_jump(own.opcode) else own.argval for own in listed]
            return [value.co_varnames, *(own.opname for own in listed), *arguments]
        if isinstance(value, FunctionType) and is_scripts(value):
            return self.of_function(value)
        if isinstance(value, type) and is_scripts(value):
            members = vars(value).items()
            is_internal = re.compile(r"__\w+__|_abc_impl|_value2member_map_").fullmatch
            own = [(name, member) for name, member in members if callable(member) or not is_internal(name)]
            own = [(name, member) for name, member in own if not (callable(member) and PLOT.fullmatch(name))]
            return [value.__name__, value.__bases__, *self.named(pair for pair in own if "annotate" not in pair[0])]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, (FunctionType, BuiltinFunctionType, type, np.ufunc)):
            self.modules.add(getattr(value, "__module__", ""))
            return [getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)]
        if isinstance(value, (partial, MethodType, staticmethod, classmethod, property, cached_property)):
            return [getattr(value, name, None) for name in ("func", "args", "keywords", "__func__", "__self__", "fget")]
        if type(value) is dict:
            return self.named(value.items())
        if type(value) in (list, tuple):
            return list(value)
        if isinstance(value, (set, frozenset)):
            return sorted(self.of(item, depth + 1) for item in value)
        if isinstance(value, np.ndarray):
            return [value.shape, value.tolist() if value.dtype == object else hashlib.sha256(value.tobytes()).digest()]
        if type(value).__module__.startswith("torch") and hasattr(value, "detach"):
            return [value.detach().cpu().tolist()]
        if isinstance(value, np.random.Generator):
            # Its seed says what it is. One that was given none has 128 random bits, which are new at each start.
            sequence: Any = value.bit_generator.seed_seq
            entropy = getattr(sequence, "entropy", None)
            is_chosen = not isinstance(entropy, int) or entropy < 2**64
            return [*self.named([("seed", entropy if is_chosen else None)]), getattr(sequence, "spawn_key", None)]
        if value is os.environ or isinstance(value, (random.Random, np.random.RandomState)):
            return []
        return self.of_object(value)

    def of_object(self, value: Any) -> list[Any]:
        """What a pickle of it would hold."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            # Either cloudpickle knows it, or packing refuses it.
            return [type(value), getattr(value, "__dict__", None)]
        if isinstance(reduced, str):
            return [reduced]
        maker, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        if isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
            arguments = dict(zip(names, value))
        return [type(value), maker, arguments, state, list(items or ()), dict(entries or ())]
