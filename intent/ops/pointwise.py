"""Activations and arithmetic. Operands broadcast, and promote as in JAX."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import intent.language as I
from intent.ops.factory import Operator, require, rounded, widened

_RELATIONS = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">=": operator.ge, ">": operator.gt,
}  # fmt: skip


def _named(body: Callable[..., Any], name: str) -> Operator:
    body.__name__ = body.__qualname__ = name
    return Operator(body)


def _activation(name: str, formula: Callable[[I.Tensor], I.Tensor]) -> Operator:
    def body(x: I.Tensor) -> I.Tensor:
        return rounded(formula(widened(x)), x)

    return _named(body, name)


def _binary(name: str, formula: Callable[[I.Tensor, I.Tensor], I.Tensor]) -> Operator:
    def body(a: I.Tensor, b: I.Tensor) -> I.Tensor:
        return formula(a, b)

    return _named(body, name)


exp = _activation("exp", I.exp)
tanh = _activation("tanh", I.tanh)
sigmoid = _activation("sigmoid", I.sigmoid)
silu = _activation("silu", lambda x: x * I.sigmoid(x))

add = _binary("add", operator.add)
subtract = _binary("subtract", operator.sub)
multiply = _binary("multiply", operator.mul)
divide = _binary("divide", operator.truediv)
maximum = _binary("maximum", I.maximum)
minimum = _binary("minimum", I.minimum)


@Operator
def relu(x: I.Tensor) -> I.Tensor:
    """NaN stays NaN, and the slope at 0 is 0."""
    return I.select(x <= 0, 0, x)


@Operator
def gelu(x: I.Tensor, approximate: bool = True) -> I.Tensor:
    """With tanh, or exactly, with erf."""
    y = widened(x)
    odd = I.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)) if approximate else I.erf(y * math.sqrt(0.5))
    return rounded(0.5 * y * (1 + odd), x)


@Operator
def compare(a: I.Tensor, b: I.Tensor, relation: str) -> I.Tensor:
    """`relation` is written as in Python: "<", "<=", "==", "!=", ">=" or ">"."""
    require(relation in _RELATIONS, f"'relation' must be one of {' '.join(_RELATIONS)}, but got {relation!r}")
    return _RELATIONS[relation](a, b)


@Operator
def where(condition: I.Tensor, a: I.Tensor, b: I.Tensor) -> I.Tensor:
    return I.select(condition, a, b)


@Operator
def fma(a: I.Tensor, b: I.Tensor, c: I.Tensor) -> I.Tensor:
    """`a * b + c`."""
    return I.fma(a, b, c)


@Operator
def clamp(x: I.Tensor, low: I.Tensor | None = None, high: I.Tensor | None = None) -> I.Tensor:
    return I.clamp(x, low, high)


@Operator
def cast(x: I.Tensor, dtype: Any) -> I.Tensor:
    """Floats saturate on the way to integers, and NaN gives 0."""
    return I.cast(x, dtype)


@Operator
def full(shape: Sequence[int], fill: I.Tensor, dtype: Any = None) -> I.Tensor:
    return I.full(shape, fill, dtype)


@Operator
def stop_gradient(x: I.Tensor) -> I.Tensor:
    return I.stop_gradient(x)
