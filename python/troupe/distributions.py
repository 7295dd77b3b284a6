"""Distributions over actions, for `Algorithm.act` to return and for losses to use.

An action is `[rows, size]`. A choice counts from 0, and ±1 stand for the bounds of a Box.
"""

from __future__ import annotations

from typing import Any

from ._errors import Refused
from ._value import Value, function, given

__all__ = ["ActionValues", "Deterministic", "Distribution", "SquashedGaussian", "Stochastic"]


class Distribution:
    """Subclass it for a way of acting of your own, with noise from `Algorithm.noise`."""

    def mode(self) -> Value:
        """The action of evaluation, `predict` and ONNX."""
        raise Refused(f"{type(self).__name__} has no `mode`\n  fix: give it one")

    def sample(self) -> Value:
        """The action of training. Each call draws anew."""
        raise Refused(f"{type(self).__name__} has no `sample`\n  fix: give it one")

    def log_prob(self, action: Value) -> Value:
        raise Refused(f"{type(self).__name__} has no `log_prob`\n  fix: use a distribution that has one")

    def probabilities(self) -> Value | None:
        """Of each value of each choice, laid out as a mask is."""
        return None

    def value(self) -> Value | None:
        """What `Policy.value` is to give, where that is not the policy network's own value."""
        return None


class Stochastic(Distribution):
    """A categorical for each choice and a Gaussian for each real number. `outputs` has their logits and means."""

    def __init__(self, outputs: Value, log_std: Value | None = None, mask: Value | None = None) -> None:
        self._inputs = [outputs, log_std, mask]
        self._mode, _, _, self._entropy, self._probabilities = self._all()

    def _all(self, action: Value | None = None) -> list[Any]:
        return function("stochastic", [*self._inputs, action])

    def mode(self) -> Value:
        return given(self._mode)

    def sample(self) -> Value:
        """Its real numbers carry the gradient."""
        return given(self._all()[1])

    def log_prob(self, action: Value) -> Value:
        return given(self._all(action)[2], ())

    def entropy(self) -> Value:
        return given(self._entropy, ())

    def probabilities(self) -> Value | None:
        return given(self._probabilities) if self._probabilities else None


class SquashedGaussian(Distribution):
    """Gaussians whose samples go through tanh. `outputs` has the means, and then the log standard deviations."""

    def __init__(self, outputs: Value) -> None:
        self._outputs = outputs
        self._mode = function("squashed_gaussian", [outputs, None])[0]

    def mode(self) -> Value:
        return given(self._mode)

    def sample_with_log_prob(self) -> tuple[Value, Value]:
        """Both carry the gradient."""
        _, action, _, log_prob = function("squashed_gaussian", [self._outputs, None])
        return given(action), given(log_prob, ())

    def sample(self) -> Value:
        return self.sample_with_log_prob()[0]

    def log_prob(self, action: Value) -> Value:
        return given(function("squashed_gaussian", [self._outputs, action])[2], ())


class Deterministic(Distribution):
    """The tanh of `outputs`. A sample adds Gaussian noise with the standard deviation `noise`."""

    def __init__(self, outputs: Value, noise: float) -> None:
        self._outputs, self._noise = outputs, noise
        self._mode = function("deterministic", [outputs], [noise])[0]

    def mode(self) -> Value:
        return given(self._mode)

    def sample(self) -> Value:
        return given(function("deterministic", [self._outputs], [self._noise])[1])


class ActionValues(Distribution):
    """The best legal action by `values`. A sample is a random legal one with the chance `epsilon`."""

    def __init__(self, values: Value, mask: Value | None = None, epsilon: float = 0.0) -> None:
        self._inputs, self._epsilon = [values, mask], epsilon
        self._mode, _, self._value, self._probabilities = function("action_values", self._inputs, [epsilon])

    def mode(self) -> Value:
        return given(self._mode)

    def sample(self) -> Value:
        return given(function("action_values", self._inputs, [self._epsilon])[1])

    def probabilities(self) -> Value:
        return given(self._probabilities)

    def value(self) -> Value:
        """That of the best legal action."""
        return given(self._value, ())
