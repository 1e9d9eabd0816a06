"""Functions of exponentials and of spread, each in the form that keeps its digits."""

from __future__ import annotations

import math
from typing import Any

from intent.language.math import cast, exp, isfinite, log, log1p, maximum, select, stop_gradient
from intent.language.reductions import Axes, axes_of, reduce
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, as_float, common_dtype, convert, operand, stays_weak, tensor
from lowering.ir.types import accumulator


def _widened(x: Any) -> Tensor:
    return cast(x, accumulator(as_float(tensor(x).dtype)))


def logaddexp(a: Any, b: Any) -> Tensor:
    """`log(exp(a) + exp(b))`, which does not overflow."""
    a, b = operand(a), operand(b)
    dtype, weak = as_float(common_dtype(a, b)), stays_weak(a, b)
    a, b = (Tensor(convert(x, accumulator(dtype))) for x in (a, b))
    # One test picks both, so that equals get half of the derivative each.
    greater, lesser = select(a > b, a, b), select(a > b, b, a)
    is_plain = isfinite(greater)
    gap = select(is_plain, lesser - greater, -math.inf)
    return Tensor(convert(select(is_plain, greater + log1p(exp(gap)), maximum(a, b)), dtype), weak)


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`, which does not overflow."""
    return logaddexp(x, 0)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, which does not overflow. Of nothing, or of only -inf, it is -inf."""
    wide = _widened(x)
    top = stop_gradient(reduce.max(wide, axis, keepdims=True))
    top = select(isfinite(top), top, 0.0)
    total = log(reduce.sum(exp(wide - top), axis, keepdims=True)) + top
    dropped = tuple(0 if own in axes_of(axis, wide.ndim) else slice(None) for own in range(wide.ndim))
    return cast(total if keepdims else total[dropped], as_float(tensor(x).dtype))


def softmax(x: Any, axis: Axes = -1) -> Tensor:
    """`exp(x) / sum(exp(x))`, which does not overflow."""
    wide = _widened(x)
    weights = exp(wide - stop_gradient(reduce.max(wide, axis, keepdims=True)))
    return cast(weights / reduce.sum(weights, axis, keepdims=True), as_float(tensor(x).dtype))


def var(x: Any, axis: Axes = None, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The squared distances from the mean, summed, over their count less `ddof`. Like a mean, it is at least f32."""
    if not isinstance(ddof, int | float):
        fail(f"ddof must be a Python number, not {ddof!r}")
    wide = _widened(x)
    centred = wide - reduce.mean(wide, axis, keepdims=True)
    count = math.prod(wide.shape[own] for own in axes_of(axis, wide.ndim))
    return reduce.sum(centred * centred, axis, keepdims=keepdims) / maximum(count - ddof, 0)
