"""Functions on an algorithm's values, with PyTorch's names and meanings, and the returns and losses that methods share.

Every method of `troupe.Value` is also a function here, as in `ops.exp(x)`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ._errors import Refused
from ._value import Operand, Value, cat, elementwise, function, given, mismatch, stack, tensor

__all__ = ["arange", "atoms", "cat", "chosen", "discounted_sum", "elu", "following", "gae", "gelu", "huber"]
__all__ += ["maximum", "minimum", "normalize", "one_hot", "projection", "quantile_loss", "silu", "stack", "tensor"]
__all__ += ["log_ratio", "vtrace", "where"]


def __getattr__(name: str) -> Any:
    method = getattr(Value, name, None)
    if name.startswith("_") or not callable(method):
        raise AttributeError(f"troupe.ops has no {name!r}; help(troupe.ops) and help(troupe.Value) list what there is")
    return lambda value, *arguments, **keywords: method(tensor(value), *arguments, **keywords)


def where(condition: Operand, yes: Operand, no: Operand) -> Value:
    """`yes` where the condition is not 0. As in PyTorch, a NaN in the other branch's gradient still spreads."""
    return elementwise("where", condition, yes, no)


def minimum(first: Operand, *others: Operand) -> Value:
    """Of any number of values, such as an ensemble's."""
    return minimum(tensor(first).minimum(others[0]), *others[1:]) if others else tensor(first)


def maximum(first: Operand, *others: Operand) -> Value:
    return maximum(tensor(first).maximum(others[0]), *others[1:]) if others else tensor(first)


def elu(value: Value) -> Value:
    return elementwise("elu", value)


def silu(value: Value) -> Value:
    return elementwise("silu", value)


def gelu(value: Value) -> Value:
    return elementwise("gelu", value)


def normalize(value: Value, dim: int = 1, eps: float = 1e-12) -> Value:
    """To a length of 1."""
    return value / value.norm(dim=dim, keepdim=True).clamp(min=eps)


def arange(count: int) -> Value:
    """0, 1, 2 and so on, in every row."""
    return given(function("counting", [], [count])[0])


def one_hot(index: Value, num_classes: int) -> Value:
    """It adds a last axis. A single choice such as `step.action` gives `[rows, num_classes]`."""
    return index._apply("one_hot", (*(index._axes if index._width > 1 else ()), num_classes), num_classes)


def chosen(choice: Value, values: Value) -> Value:
    """`values[row, choice[row]]` for each row: from `[rows, actions, …]` to `[rows, …]`."""
    if choice._width != 1 or values.ndim < 2:
        raise mismatch([choice, values], "pass one choice for each row, and then a value for each of its actions")
    return (one_hot(choice, values.shape[1])._as((values.shape[1], *[1] * (values.ndim - 2))) * values).sum(1)


def huber(error: Value, delta: float = 1.0) -> Value:
    """Half the square of an error up to `delta`, and a straight line from there."""
    return error._apply("huber", error._axes, delta)


def quantile_loss(quantiles: Value, targets: Value, kappa: float = 1.0) -> Value:
    """The quantile Huber loss (Dabney et al., 2018), as a mean over each pair. The targets are detached."""
    if quantiles.ndim != 2 or not kappa > 0:
        raise Refused(f"the quantiles are {quantiles!r} and κ is {kappa}\n  fix: pass [rows, count], and a κ above 0")
    return given(function("quantile_loss", [quantiles, targets.detach()], [kappa])[0], ())


def atoms(low: float, high: float, count: int) -> Value:
    """So many evenly spaced values."""
    return low + arange(count) * ((high - low) / (count - 1))


def projection(values: Value, probabilities: Value, low: float, high: float, count: int | None = None) -> Value:
    """Shares the probability of each value between its two neighbours among the `atoms` (Bellemare et al., 2017)."""
    return given(function("projection", [values, probabilities], [low, high, count or values._width])[0])


def log_ratio(log_prob: Value, old_log_prob: Value) -> Value:
    """Their difference, held where its `exp` cannot overflow."""
    return elementwise("log_ratio", log_prob, old_log_prob)


def discounted_sum(terms: Value, factors: Operand) -> Value:
    """`sum[t] = terms[t] + factors[t] * sum[t + 1]` through a rollout. Multiply the factors by `step.goes_on`."""
    return given(function("discounted_sum", [terms, tensor(factors)])[0], ())


def following(value: Value) -> Value:
    """At the next step of the same episode and rollout. Where there is none, it is 0."""
    return elementwise("following", value)


def _estimate(name: str, step: Any, values: Sequence[Value], parameters: Sequence[float]) -> tuple[Value, Value]:
    reward, value, next_value, *rest = values
    answers = function(name, [reward, value, where(step.terminated, 0, next_value), step.goes_on, *rest], parameters)
    return given(answers[0], ()), given(answers[1], ())


def gae(step: Any, reward: Value, value: Value, next_value: Value, gamma: float, lam: float) -> tuple[Value, Value]:
    """Generalised advantage estimates (Schulman et al., 2016), and the value's targets. Pass both through `keep`."""
    return _estimate("gae", step, [reward, value, next_value], [gamma, lam])


def vtrace(
    step: Any,
    reward: Value,
    value: Value,
    next_value: Value,
    ratio: Value,
    gamma: float,
    lam: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Value, Value]:
    """V-trace's advantages and targets (Espeholt et al., 2018). An advantage is not yet weighed by its own ratio."""
    clips = [1e30 if clip == math.inf else clip for clip in (rho_clip, c_clip)]
    return _estimate("vtrace", step, [reward, value, next_value, ratio], [gamma, lam, *clips])
