"""Running a graph that `graph/src/listing.rs` has listed, on NumPy's arrays. `tensors.py` does it on PyTorch's."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = Any
Node = dict[str, Any]
Function = Callable[..., Array]


class Program:
    """The part of a graph that some outputs need, in order."""

    def __init__(self, formulas: Formulas, nodes: list[Node], outputs: Sequence[int]) -> None:
        needed = set(outputs)
        for position in reversed(range(len(nodes))):
            needed.update(nodes[position]["inputs"] if position in needed else ())
        order = sorted(needed, key=lambda position: (nodes[position]["op"] != "given", position))
        slots = {position: slot for slot, position in enumerate(order) if nodes[position]["op"] == "given"}
        self.given = [nodes[position] for position in slots]
        self.steps: list[tuple[Function, list[int]]] = []
        for position in order[len(self.given) :]:
            node = nodes[position]
            inputs = [slots[own] for own in node["inputs"]]
            if node["op"] == "recurrence":
                # Its whole states go in the slot before its result, where a `state` node reads them.
                self.steps.append((formulas.recurrence(node), inputs))
                node, inputs = {"op": "slice", "start": 0, "width": node["width"]}, [self.last_slot()]
            elif node["op"] == "state":
                inputs = [inputs[0] - 1]
            self.steps.append((getattr(formulas, node["op"])(node), inputs))
            slots[position] = self.last_slot()
        self.outputs = [slots[position] for position in outputs]

    def last_slot(self) -> int:
        return len(self.given) + len(self.steps) - 1

    def __call__(self, values: list[Array]) -> list[Array]:
        """Takes a value for each given node. A result that is the same for every row may have only one."""
        for function, inputs in self.steps:
            values.append(function(values[inputs[0]]) if len(inputs) == 1 else function(*[values[i] for i in inputs]))
        return [values[slot] for slot in self.outputs]


class Formulas:
    """Each method that takes a node gives its function. Every value is `[rows, columns]`, in float32."""

    xp: Any = np

    def __init__(self, tensors: dict[tuple[int, int], Array], encoders: dict[int, Function]) -> None:
        """A tensor is known by its flat vector, and its offset there."""
        self.tensors, self.encoders = tensors, encoders
        # Rows in each sequence.
        self.length = 1

    def array(self, values: Any, dtype: str = "float32") -> Array:
        return np.asarray(values, dtype)

    def detach(self, x: Array) -> Array:
        return x

    def relu(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def affine(self, weight: Array, bias: Array) -> Function:
        transposed = weight.T
        return lambda x: x.dot(transposed) + bias

    def convolve(self, images: Array, filters: Array, bias: Array, stride: int) -> Array:
        """All have their channels last."""
        window = np.lib.stride_tricks.sliding_window_view
        patches = window(images, filters.shape[1:3], (1, 2))[:, ::stride, ::stride]
        return np.tensordot(patches, filters, ([4, 5, 3], [1, 2, 3])) + bias

    def layer(self, node: Node) -> tuple[Array, Array]:
        return self.tensors[tuple(node["weight"])], self.tensors[tuple(node["bias"])]

    def constant(self, node: Node) -> Function:
        value = self.array([struct.unpack("f", struct.pack("I", node["bits"]))])
        return lambda: value

    def counting(self, node: Node) -> Function:
        value = self.array(np.arange(node["width"])[None] % node["period"])
        return lambda: value

    def parameter(self, node: Node) -> Function:
        tensor = self.tensors[tuple(node["tensor"])]
        return lambda: tensor[None]

    def elementwise(self, node: Node) -> Function:
        xp = self.xp
        functions: dict[str, Function] = {
            "negate": operator.neg,
            "exp": xp.exp,
            "ln": xp.log,
            "sqrt": xp.sqrt,
            "tanh": xp.tanh,
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "divide": operator.truediv,
            "min": lambda a, b: xp.where(a > b, b, a),
            "max": lambda a, b: xp.where(a < b, b, a),
            "less": lambda a, b: self.array(a < b),
            "equal": lambda a, b: self.array(a == b),
            "select": lambda holds, yes, no: xp.where(holds != 0, yes, no),
            "detach": self.detach,
        }
        return functions[node["kind"]]

    def reduce(self, node: Node) -> Function:
        functions: dict[str, Function] = {
            "sum": lambda groups: groups.sum(2),
            "max": lambda groups: self.xp.amax(groups, 2),
            "argmax": lambda groups: self.array(groups.argmax(2)),
        }
        function, width = functions[node["kind"]], node["width"]
        return lambda x: function(x.reshape(len(x), width, -1))

    def repeat(self, node: Node) -> Function:
        width = node["width"]
        return lambda x: self.xp.broadcast_to(x[:, :, None], (*x.shape, width // x.shape[1])).reshape(len(x), width)

    def slice(self, node: Node) -> Function:
        start, end = node["start"], node["start"] + node["width"]
        return lambda x: x[:, start:end]

    def transpose(self, node: Node) -> Function:
        return lambda x: x.reshape(-1, node["rows"], node["columns"]).swapaxes(1, 2).reshape(x.shape)

    def scan(self, _: Node) -> Function:
        def discounted_sum(terms: Array, factors: Array) -> Array:
            shape = max(len(terms), len(factors)), 1
            terms, factors = (self.xp.broadcast_to(x, shape).reshape(-1, self.length) for x in (terms, factors))
            sums = [terms[:, -1]]
            for step in reversed(range(self.length - 1)):
                sums.append(terms[:, step] + factors[:, step] * sums[-1])
            return self.detach(self.xp.stack(sums[::-1], 1).reshape(shape))

        return discounted_sum

    def join(self, _: Node) -> Function:
        def join(*parts: Array) -> Array:
            rows = max(map(len, parts))
            return self.xp.concatenate([self.xp.broadcast_to(part, (rows, part.shape[1])) for part in parts], 1)

        return join

    def image(self, node: Node) -> Function:
        """From `[planes][pixels][depth]` to `[pixels][channels]`."""
        planes, depth, scale = node["planes"], node["depth"], self.array(node["scale"])
        return lambda x: self.array(x.reshape(len(x), planes, -1, depth).swapaxes(1, 2).reshape(len(x), -1)) * scale

    def dense(self, node: Node) -> Function:
        affine = self.affine(*self.layer(node))
        activation = {"identity": None, "tanh": self.xp.tanh, "relu": self.relu}[node["activation"]]
        return affine if activation is None else lambda x: activation(affine(x))

    def convolution(self, node: Node) -> Function:
        layer, shape, stride = self.layer(node), node["image"], node["stride"]
        return lambda x: self.relu(self.convolve(x.reshape(-1, *shape), *layer, stride)).reshape(len(x), -1)

    def recurrence(self, node: Node) -> Function:
        xp, affine, size = self.xp, self.affine(*self.layer(node)), node["width"]

        def split(x: Array) -> list[Array]:
            return [x[:, start : start + size] for start in range(0, x.shape[1], size)]

        def sigmoid(x: Array) -> Array:
            return 0.5 * xp.tanh(0.5 * x) + 0.5

        def cell(from_input: Array, state: Array) -> Array:
            hidden, *rest = split(state)
            if node["cell"] == "lstm":
                admit, forget, candidate, output = split(from_input + affine(hidden))
                memory = sigmoid(forget) * rest[0] + sigmoid(admit) * xp.tanh(candidate)
                return xp.concatenate([sigmoid(output) * xp.tanh(memory), memory], 1)
            x, h = split(from_input), split(affine(hidden))
            candidate = xp.tanh(x[2] + sigmoid(x[0] + h[0]) * h[2])
            return candidate + sigmoid(x[1] + h[1]) * (hidden - candidate)

        def recur(from_input: Array, keep: Array, first: Array) -> Array:
            def by_step(x: Array) -> Array:
                whole = xp.broadcast_to(x, (len(from_input), x.shape[1]))
                return whole.reshape(-1, self.length, x.shape[1]).swapaxes(0, 1)

            state, states = by_step(first)[0], []
            for x, kept in zip(by_step(from_input), by_step(keep)):
                states.append(cell(x, state))
                state = states[-1] * kept
            return xp.stack(states, 1).reshape(len(from_input), -1)

        return recur

    def state(self, _: Node) -> Function:
        return self.detach

    def encoder(self, node: Node) -> Function:
        return self.encoders[node["set"]]
