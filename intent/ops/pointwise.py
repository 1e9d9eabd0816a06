"""Activations and arithmetic. Operands broadcast, and promote as in JAX."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import intent.language as I
from intent.ops.factory import Operator, named, require, rounded, widened

_RELATIONS = {
    "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">=": operator.ge, ">": operator.gt,
}  # fmt: skip


def _activation(name: str, formula: Callable[[I.Tensor], I.Tensor], doc: str) -> Operator:
    def body(x: I.Tensor) -> I.Tensor:
        return rounded(formula(widened(x)), x)

    return named(body, name, doc)


def _binary(name: str, formula: Callable[[I.Tensor, I.Tensor], I.Tensor], doc: str) -> Operator:
    def body(a: I.Tensor, b: I.Tensor) -> I.Tensor:
        return formula(a, b)

    return named(body, name, doc)


exp = _activation("exp", I.exp, "`e ** x`.")
tanh = _activation("tanh", I.tanh, "The hyperbolic tangent.")
sigmoid = _activation("sigmoid", I.sigmoid, "`1 / (1 + exp(-x))`.")
silu = _activation("silu", lambda x: x * I.sigmoid(x), "`x * sigmoid(x)`.")

add = _binary("add", operator.add, "`a + b`.")
subtract = _binary("subtract", operator.sub, "`a - b`.")
multiply = _binary("multiply", operator.mul, "`a * b`.")
divide = _binary("divide", operator.truediv, "`a / b`. Integers give a float.")
maximum = _binary("maximum", I.maximum, "The greater operand, or NaN if either is.")
minimum = _binary("minimum", I.minimum, "The lesser operand, or NaN if either is.")


@Operator
def relu(x: I.Tensor) -> I.Tensor:
    """`max(x, 0)`. NaN stays NaN, and the slope at 0 is 0."""
    return I.select(x <= 0, 0, x)


@Operator
def gelu(x: I.Tensor, approximate: bool = True) -> I.Tensor:
    """The Gaussian error linear unit: by the formula with tanh if `approximate`, and otherwise with erf."""
    y = widened(x)
    odd = I.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)) if approximate else I.erf(y * math.sqrt(0.5))
    return rounded(0.5 * y * (1 + odd), x)


@Operator
def compare(a: I.Tensor, b: I.Tensor, relation: str) -> I.Tensor:
    """The booleans `a < b`, or those of another `relation`: "<", "<=", "==", "!=", ">=" or ">" as a string."""
    require(relation in _RELATIONS, f"'relation' must be one of {' '.join(_RELATIONS)}, but got {relation!r}")
    return _RELATIONS[relation](a, b)


@Operator
def where(condition: I.Tensor, a: I.Tensor, b: I.Tensor) -> I.Tensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    return I.select(condition, a, b)


@Operator
def fma(a: I.Tensor, b: I.Tensor, c: I.Tensor) -> I.Tensor:
    """`a * b + c`."""
    return I.fma(a, b, c)


@Operator
def clamp(x: I.Tensor, low: I.Tensor | None = None, high: I.Tensor | None = None) -> I.Tensor:
    """`minimum(maximum(x, low), high)`. A bound of None is left out."""
    return I.clamp(x, low, high)


@Operator
def cast(x: I.Tensor, dtype: Any) -> I.Tensor:
    """`x` as another type. Floats saturate on the way to integers, and NaN gives 0."""
    return I.cast(x, dtype)


@Operator
def full(shape: Sequence[int], fill: I.Tensor, dtype: Any = None) -> I.Tensor:
    """An array whose elements are all `fill`. By default it has the type of `fill`."""
    return I.full(shape, fill, dtype)


@Operator
def stop_gradient(x: I.Tensor) -> I.Tensor:
    """`x` itself, with a derivative of zero."""
    return I.stop_gradient(x)
