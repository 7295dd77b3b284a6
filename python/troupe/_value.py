"""A traced value. Each operation is a call to the recipe, which knows only columns, so the axes are kept here."""

from __future__ import annotations

import builtins
import math
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Union

from ._errors import Refused
from ._tracing import call, users_line

Shape = tuple[int, ...]
Operand = Union["Value", float, Sequence[Any]]
ACROSS_ROWS = (
    "would mix rows, which meet only in a mean, so that a minibatch can be split\n"
    "  fix: name a later axis, as in .sum(-1) or ops.stack(values, -1); a loss across rows, such as InfoNCE, cannot be "
    "written"
)
# NumPy's names for the operators, which its numbers and arrays call when they stand on the left.
REFLECTED = {"add": "__radd__", "subtract": "__rsub__", "multiply": "__rmul__", "divide": "__rtruediv__"}
REFLECTED |= {"less": "__gt__", "less_equal": "__ge__", "greater": "__lt__", "greater_equal": "__le__"}


class Rows:
    """The size of the first axis, which is not known while tracing."""

    def __repr__(self) -> str:
        return "rows"

    def _refuse(self, *_: Any) -> NoReturn:
        raise Refused(
            "the number of rows is not known while tracing, so only `reshape` and `expand` take it\n"
            "  fix: leave it out, since troupe takes a loss's mean over rows; or use .mean()"
        )

    __index__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse


ROWS = Rows()


class Extremes(NamedTuple):
    values: Value
    indices: Value


def given(answer: Sequence[int], axes: Shape | None = None) -> Value:
    """From a position and a width. By default it has one axis after the rows."""
    return Value(answer[0], (answer[1],) if axes is None else axes)


def function(name: str, values: Sequence[Value | None], parameters: Sequence[float] = ()) -> list[Any]:
    positions = [None if value is None else value._position for value in values]
    answers: list[Any] = call("function", name=name, values=positions, numbers=[finite(x) for x in parameters])
    return answers


def finite(number: Any) -> float:
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise Refused(f"a plain, finite number is needed here, and {number!r:.100} is none\n  fix: pass one")
    return float(number)


def tensor(data: Any) -> Value:
    """A number, or nested lists or an array of them, as a value that is the same in every row."""
    if isinstance(data, Value):
        return data
    if data is ROWS:
        ROWS._refuse()
    if hasattr(data, "tolist"):
        data = data.tolist()
    if isinstance(data, (list, tuple, range)) and len(data):
        return stack([tensor(item) for item in data], 1)
    if not isinstance(data, numbers.Real):
        raise Refused(
            f"{data!r:.100} is no value and no number\n"
            "  fix: call a network before using its result, and return a value from each method"
        )
    number = math.copysign(math.inf, data) if abs(float(data)) > 3.4028235e38 else data
    return given(call("constant", bits=struct.unpack("I", struct.pack("f", number))[0])[0], ())


def elementwise(name: str, *operands: Any) -> Value:
    values = [tensor(operand) for operand in operands]
    rank = max(len(value._axes) for value in values)
    for position, (operand, value) in enumerate(zip(operands, values)):
        missing = (1,) * (rank - len(value._axes))
        if missing and value._width > 1 and isinstance(operand, Value):
            raise mismatch(
                values, "add the missing axis: .unsqueeze(1) lines the last axes up, and .unsqueeze(-1) the first"
            )
        values[position] = value._as(missing + value._axes)
    axes = tuple(map(max, zip(*(value._axes for value in values))))
    if any(size not in (1, wanted) for value in values for size, wanted in zip(value._axes, axes)):
        raise mismatch(values, "check each network's `outputs`, and each sum and slice")
    return given(function(name, [value._spread(axes) if value._width > 1 else value for value in values])[0], axes)


def mismatch(values: Sequence[Value], fix: str) -> Refused:
    return Refused(f"the widths of {' and '.join(map(repr, values))} do not fit each other\n  fix: {fix}")


def cat(values: Sequence[Operand], dim: int = 0) -> Value:
    """Joins along an axis after the rows, so name one. A value with one number for each row counts as one column."""
    parts = [part if part._axes else part._as((1,)) for part in map(tensor, values)]
    if not parts:
        raise Refused("there is nothing to join\n  fix: pass a list of values")
    axis = parts[0]._axis(dim, "joining along the first axis")
    before, after = parts[0]._axes[:axis], parts[0]._axes[axis + 1 :]
    if any(
        part._axes[:axis] != before or part._axes[axis + 1 :] != after or part.ndim != parts[0].ndim for part in parts
    ):
        raise mismatch(parts, "give them the same sizes on every other axis")
    outer, size = math.prod(before), sum(part._axes[axis] for part in parts)
    joined = given(function("join", [part._transposed(outer, part._width // outer) for part in parts])[0])
    return joined._transposed(joined._width // outer, outer)._as((*before, size, *after))


def stack(values: Sequence[Operand], dim: int = 0) -> Value:
    """Joins along a new axis after the rows, so name one."""
    return cat([tensor(value).unsqueeze(dim) for value in values], dim)


class Value:
    """Numbers for each row of a minibatch. It is a handle with no numbers in it: troupe compiles what is done with it.

    Methods and operators have PyTorch's names and meanings, and the first axis is the rows. A value with one number for
    each row goes with any other, so `step.reward + quantiles` needs no `unsqueeze`. A comparison gives 1 or 0.
    """

    __module__ = "troupe"

    def __init__(self, position: int, axes: Shape) -> None:
        self._position, self._axes, self._line = position, axes, users_line()

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its first entry stands for the rows, and is no number."""
        return (ROWS, *self._axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> Any:
        return self.shape[dim]

    @property
    def _width(self) -> int:
        return math.prod(self._axes)

    def __repr__(self) -> str:
        return f"Value[{', '.join(map(str, ('rows', *self._axes)))}]"

    # What cannot be traced.

    def __bool__(self) -> NoReturn:
        raise Refused(
            "`if`, `and`, `or`, `min` and `max` need a traced value's numbers, and it has none yet\n"
            "  fix: use troupe.ops.where(condition, yes, no), & and |, or .clamp(…)"
        )

    def __getattr__(self, name: str) -> Any:
        advice = {"backward": "pass the loss to self.descend", "to": "leave it out, since troupe picks the device"}
        fix = advice.get(name, "help(troupe.Value) and help(troupe.ops) list what there is")
        raise AttributeError(f"a traced value has no `{name}`\n  fix: {fix}")

    def _refuse_numbers(self, *_: Any, **__: Any) -> NoReturn:
        raise Refused(
            "a traced value has no numbers yet, so NumPy, PyTorch and `math` cannot take it\n"
            "  fix: use its own method or troupe.ops, as in value.exp(); to see numbers, use self.show and run.values()"
        )

    __float__ = __int__ = __index__ = __array__ = __array_function__ = item = numpy = tolist = _refuse_numbers

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls._refuse_numbers(cls)  # type: ignore[arg-type]

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if ufunc.__name__ not in REFLECTED or method != "__call__" or keywords or inputs[1] is not self:
            self._refuse_numbers()
        return getattr(self, REFLECTED[ufunc.__name__])(inputs[0])

    def _refuse_rows(self, *_: Any) -> NoReturn:
        raise Refused(f"a product, a transpose or a loop over the first axis {ACROSS_ROWS}")

    __matmul__ = __rmatmul__ = __iter__ = __len__ = t = _refuse_rows
    T = property(_refuse_rows)

    # Axes.

    def _as(self, axes: Shape) -> Value:
        return Value(self._position, axes)

    def _axis(self, dim: int, what: str, added: int = 0) -> int:
        """Counted from the first after the rows."""
        if not -self.ndim - added <= dim < self.ndim + added:
            raise Refused(f"{self!r} has no axis {dim}\n  fix: see its .shape")
        if dim % (self.ndim + added) == 0:
            raise Refused(f"for {self!r}, {what} {ACROSS_ROWS}")
        return dim % (self.ndim + added) - 1

    def _apply(self, name: str, axes: Shape, *parameters: builtins.float) -> Value:
        return given(function(name, [self], parameters)[0], axes)

    def _transposed(self, rows: int, columns: int) -> Value:
        return self if min(rows, columns) == 1 else self._apply("transpose", self._axes, rows, columns)

    def _spread(self, axes: Shape) -> Value:
        value = self
        for axis, size in enumerate(axes):
            if value._axes[axis] != size:
                wider = (*value._axes[:axis], size, *value._axes[axis + 1 :])
                value = value._apply("repeat", wider, size)._transposed(math.prod(wider[axis + 1 :]), size)
        return value

    def _last(self, axis: int) -> Value:
        """With that axis moved to the end."""
        size, after = self._axes[axis], self._axes[axis + 1 :]
        return self._transposed(size, math.prod(after))._as((*self._axes[:axis], *after, size))

    def _back(self, axis: int) -> Value:
        """Undoes `_last`."""
        size, after = self._axes[-1], self._axes[axis:-1]
        return self._transposed(math.prod(after), size)._as((*self._axes[:axis], size, *after))

    def reshape(self, *shape: Any) -> Value:
        """The first size is the rows: -1, or `value.shape[0]`."""
        rows, *axes = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        axes = [self._width // max(1, -math.prod(axes)) if size == -1 else size for size in axes]
        if rows not in (ROWS, -1) or math.prod(axes) != self._width or min(axes, default=1) < 1:
            raise Refused(
                f"{self!r} cannot take the shape {shape}\n  fix: keep the rows first, as -1, and each row's width"
            )
        return self._as(tuple(axes))

    view = reshape

    def flatten(self, start_dim: int = 0) -> Value:
        axis = self._axis(start_dim, "flattening the first axis")
        return self._as((*self._axes[:axis], math.prod(self._axes[axis:])))

    def unsqueeze(self, dim: int) -> Value:
        axis = self._axis(dim, "a new axis before the rows", added=1)
        return self._as((*self._axes[:axis], 1, *self._axes[axis:]))

    def squeeze(self, dim: int | None = None) -> Value:
        dropped = range(self.ndim) if dim is None else [dim % self.ndim - 1]
        return self._as(tuple(size for axis, size in enumerate(self._axes) if size > 1 or axis not in dropped))

    def expand(self, *shape: Any) -> Value:
        axes = tuple(own if size == -1 else size for own, size in zip(self._axes, shape[1:]))
        if (
            len(shape) != self.ndim
            or shape[0] not in (ROWS, -1)
            or any(own not in (1, size) for own, size in zip(self._axes, axes))
        ):
            raise Refused(
                f"{self!r} cannot be expanded to {shape}\n  fix: give a size for each axis, with -1 for the rows"
            )
        return self._spread(axes)

    def transpose(self, dim0: int, dim1: int) -> Value:
        first, second = sorted(self._axis(dim, "a transpose of the first axis") for dim in (dim0, dim1))
        if first == second:
            return self
        return self._last(second)._back(first)._last(first + 1)._back(second)

    def _picked(self, axis: int, positions: range) -> Value:
        if positions == range(self._axes[axis]):
            return self
        if not positions:
            raise Refused(f"that slice of {self!r} is empty\n  fix: see its .shape")
        outer, inner = math.prod(self._axes[:axis]), math.prod(self._axes[axis + 1 :])
        front, run = self._transposed(outer, self._width // outer), outer * inner
        runs = [positions] if positions.step == 1 else [range(at, at + 1) for at in positions]
        parts = [front._apply("columns", (len(own) * run,), own.start * run, own.stop * run) for own in runs]
        axes = (*self._axes[:axis], len(positions), *self._axes[axis + 1 :])
        return cat(parts, -1)._transposed(len(positions) * inner, outer)._as(axes)

    def __getitem__(self, index: Any) -> Value:
        items = list(index) if isinstance(index, tuple) else [index]
        if any(not isinstance(item, (int, slice, type(None), type(...))) for item in items):
            raise Refused(
                "a value takes whole numbers, slices, None and ... as indices\n  fix: use .gather, or ops.chosen"
            )
        if ... in items:
            at = items.index(...)
            items[at : at + 1] = [slice(None)] * (self.ndim + 1 - len(items) + items.count(None))
        if not items or items[0] != slice(None):
            raise Refused(f"for {self!r}, indexing the first axis {ACROSS_ROWS}")
        value, dim = self, 1
        for item in items[1:]:
            if item is None:
                value = value.unsqueeze(dim)
            else:
                axis = value._axis(dim, "")
                size = value._axes[axis]
                if isinstance(item, int) and not -size <= item < size:
                    raise Refused(f"{self!r} has no index {item} on axis {dim}\n  fix: see its .shape")
                value = value._picked(
                    axis, range(size)[item] if isinstance(item, slice) else range(item % size, item % size + 1)
                )
            value, dim = (value.squeeze(dim), dim) if isinstance(item, int) else (value, dim + 1)
        return value

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Value, ...]:
        axis = self._axis(dim, "cutting the first axis")
        size = self._axes[axis]
        each = -(-size // chunks)
        return tuple(self._picked(axis, range(size)[start : start + each]) for start in range(0, size, each))

    # Arithmetic.

    def __add__(self, other: Operand) -> Value:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        # Python's `sum` starts from 0.
        return self if type(other) is int and other == 0 else elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return elementwise("div", other, self)

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __pow__(self, exponent: Operand) -> Value:
        if isinstance(exponent, (int, float)) and exponent == 0.5:
            return self.sqrt()
        if not isinstance(exponent, (int, float)) or exponent % 1:
            is_zero = self == 0
            return elementwise("where", is_zero, 0, (elementwise("where", is_zero, 1, self).log() * exponent).exp())
        if exponent <= 1:
            return self if exponent == 1 else 1 / self**-exponent if exponent else 0 * self + 1
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __rpow__(self, base: builtins.float) -> Value:
        return (self * math.log(base)).exp()

    pow = __pow__

    def __lt__(self, other: Operand) -> Value:
        return elementwise("lt", self, other)

    def __gt__(self, other: Operand) -> Value:
        return elementwise("lt", other, self)

    def __le__(self, other: Operand) -> Value:
        return (self < other) + (self == other)

    def __ge__(self, other: Operand) -> Value:
        return (self > other) + (self == other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return elementwise("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __invert__(self) -> Value:
        return self == 0

    def __and__(self, other: Operand) -> Value:
        return (self != 0) * (tensor(other) != 0)

    def __or__(self, other: Operand) -> Value:
        return ~(~self * ~tensor(other))

    def square(self) -> Value:
        return self * self

    def exp(self) -> Value:
        """It gives 0 below e⁻⁶⁰."""
        return elementwise("exp", self)

    def sign(self) -> Value:
        return (self > 0) - (self < 0)

    def abs(self) -> Value:
        return elementwise("abs", self)

    __abs__ = abs

    def log(self) -> Value:
        return elementwise("log", self)

    def sqrt(self) -> Value:
        return elementwise("sqrt", self)

    def tanh(self) -> Value:
        return elementwise("tanh", self)

    def sigmoid(self) -> Value:
        return elementwise("sigmoid", self)

    def relu(self) -> Value:
        return elementwise("relu", self)

    def softplus(self) -> Value:
        return elementwise("softplus", self)

    def erf(self) -> Value:
        return elementwise("erf", self)

    def sin(self) -> Value:
        return elementwise("sin", self)

    def cos(self) -> Value:
        return elementwise("cos", self)

    def round(self) -> Value:
        return elementwise("round", self)

    def floor(self) -> Value:
        return elementwise("floor", self)

    def isfinite(self) -> Value:
        return elementwise("isfinite", self)

    def detach(self) -> Value:
        """The same numbers, through which no gradient flows."""
        return elementwise("detach", self)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Value:
        raised = self if min is None else elementwise("maximum", self, min)
        return raised if max is None else elementwise("minimum", raised, max)

    clip = clamp

    def minimum(self, other: Operand) -> Value:
        """Where both are equal, the gradient goes to this one."""
        return elementwise("minimum", self, other)

    def maximum(self, other: Operand) -> Value:
        """Where both are equal, the gradient goes to this one."""
        return elementwise("maximum", self, other)

    # Along an axis.

    def _reduced(self, name: str, dim: int | Sequence[int] | None, keepdim: bool) -> Value:
        if isinstance(dim, Value):
            raise Refused(f"`{name}` takes an axis, and got {dim!r}\n  fix: for two values, use .maximum or .minimum")
        dims = [0] if dim is None else [dim] if isinstance(dim, int) else dim
        value = self
        for axis in sorted((self._axis(own, f"the {name} over all rows") for own in dims), reverse=True):
            before, after = value._axes[:axis], value._axes[axis + 1 :]
            value = value._last(axis)._apply(name, (*before, *[1] * keepdim, *after), value._axes[axis])
        return value

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
        return self._reduced("sum", dim, keepdim)

    def mean(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Value:
        """With no axis or with axis 0, it is over the rows too, and has no gradient unless it is a loss's last step."""
        if dim is None:
            flat = self._as((self._width,))
            return (flat.mean(-1) if self._width > 1 else flat)._apply("mean_over_rows", ())
        if isinstance(dim, int) and dim in (0, -self.ndim):
            if dim < 0 and not self._axes:
                raise Refused(
                    f"the last axis of {self!r} is its rows\n  fix: leave this out, or write .mean() for all rows"
                )
            return self._apply("mean_over_rows", self._axes)
        total = self.sum(dim, keepdim)
        return total / (self._width // total._width)

    def var(self, dim: int | None = None, keepdim: bool = False, correction: int | None = None) -> Value:
        """With no axis or with axis 0, it is over the rows too, with no correction and no gradient."""
        if dim in (None, 0) and correction:
            raise Refused("a variance over rows has no correction\n  fix: leave it out")
        if dim is None and self._width > 1:
            return (self - self.mean()).square().mean()
        if dim is None or dim == 0:
            return self._apply("variance_over_rows", self._axes if dim == 0 else ())
        count: int = self.shape[dim] - (1 if correction is None else correction)
        return (self - self.mean(dim, True)).square().sum(dim, keepdim) / count

    def std(self, dim: int | None = None, keepdim: bool = False, correction: int | None = None) -> Value:
        return self.var(dim, keepdim, correction).sqrt()

    def norm(self, p: builtins.float = 2, dim: int | None = None, keepdim: bool = False) -> Value:
        """Where it is 0, so is its gradient."""
        if dim is None or p not in (1, 2):
            raise Refused("a norm has a `p` of 1 or 2, and an axis after the rows\n  fix: write .norm(dim=-1)")
        if p == 1:
            return self.abs().sum(dim, keepdim)
        squares = self.square().sum(dim, keepdim)
        return elementwise("where", squares, elementwise("where", squares, squares, 1).sqrt(), 0)

    def amax(self, dim: int | Sequence[int], keepdim: bool = False) -> Value:
        return self._reduced("max", dim, keepdim)

    def amin(self, dim: int | Sequence[int], keepdim: bool = False) -> Value:
        return -(-self).amax(dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Value:
        return self._reduced("argmax", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Value:
        return (-self).argmax(dim, keepdim)

    def max(self, dim: int | None = None, keepdim: bool = False) -> Extremes:
        return Extremes(self._reduced("max", dim, keepdim), self.argmax(dim, keepdim))

    def min(self, dim: int | None = None, keepdim: bool = False) -> Extremes:
        values, indices = (-self).max(dim, keepdim)
        return Extremes(-values, indices)

    def log_softmax(self, dim: int = -1) -> Value:
        axis = self._axis(dim, "a softmax over the first axis")
        last = self._last(axis)
        return last._apply("log_softmax", last._axes, last._axes[-1])._back(axis)

    def softmax(self, dim: int = -1) -> Value:
        return self.log_softmax(dim).exp()

    def logsumexp(self, dim: int, keepdim: bool = False) -> Value:
        largest = self.amax(dim, True).detach()
        total = largest + (self - largest).exp().sum(dim, True).log()
        return total if keepdim else total.squeeze(dim)

    def cumsum(self, dim: int) -> Value:
        axis = self._axis(dim, "a running sum down the first axis")
        last = self._last(axis)
        positions = given(function("counting", [], [last._axes[-1]])[0])
        is_earlier = (positions[:, None, :] <= positions[:, :, None])._as((1,) * (last.ndim - 2) + last._axes[-1:] * 2)
        return elementwise("where", is_earlier, last.unsqueeze(-2), 0).sum(-1)._back(axis)

    def sort(self, dim: int = -1, descending: bool = False) -> Extremes:
        """Equal numbers keep their order. The work grows with the square of the axis."""
        axis = self._axis(dim, "sorting the first axis")
        last = self._last(axis)
        size = last._axes[-1]
        ranks = (-last if descending else last)._apply("ranks", last._axes, size)
        positions = given(function("counting", [], [size])[0], (1,) * (last.ndim - 2) + (size,))._spread(last._axes)
        moved = (given(function("scatter", [own, ranks], [size])[0], last._axes) for own in (last, positions))
        return Extremes(*(own._back(axis) for own in moved))

    def gather(self, dim: int, index: Value) -> Value:
        """An index that is out of range gives 0."""
        axis = self._axis(dim, "gathering along the first axis")
        if index.ndim != self.ndim or index._last(axis)._axes[:-1] != self._last(axis)._axes[:-1]:
            raise mismatch([self, index], "give the index the same sizes on every other axis, or use ops.chosen")
        last, size = index._last(axis), self._axes[axis]
        return (last._apply("one_hot", (*last._axes, size), size) * self._last(axis).unsqueeze(-2)).sum(-1)._back(axis)

    def long(self) -> Value:
        """All values are floats, so this only drops the fraction."""
        return self.sign() * self.abs().floor()

    def float(self) -> Value:
        return self

    clone = contiguous = float


class Observation(Value):
    """Pass it to a network. With no images it is also a value: its features, normalised as the policy sees them."""

    __module__ = "troupe"

    def __init__(self, which: str) -> None:
        self._which, self._line = which, None

    def __getattr__(self, name: str) -> Any:
        if name not in ("_position", "_axes"):
            return super().__getattr__(name)
        self._position, width = call("numbers", observation=self._which)[0]
        self._axes = (width,)
        return getattr(self, name)

    def __repr__(self) -> str:
        return super().__repr__() if "_axes" in vars(self) else "Observation"

    @property
    def mask(self) -> Value | None:
        """1 for each legal value of each choice. `None` if the environment has no masks."""
        answer = call("mask", observation=self._which)[0]
        return given(answer) if answer else None
