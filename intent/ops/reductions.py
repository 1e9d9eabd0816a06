"""Reductions and running reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import intent.language as I
from intent.ops.factory import Operator, require, rounded


def _reduction(name: str) -> Operator:
    def body(x: I.Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> I.Tensor:
        """Over `axis`, or over all axes. Floats keep their type, and accumulate in at least f32."""
        return rounded(getattr(I.reduce, name)(x, axis, keepdims=keepdims), x)

    body.__name__ = body.__qualname__ = name
    return Operator(body)


def _arg_reduction(name: str, find: Callable[..., I.Tensor]) -> Operator:
    def body(x: I.Tensor, axis: int | None = None, keepdims: bool = False) -> I.Tensor:
        """The place of the first extreme, or of the first NaN; without `axis`, in the flattened array."""
        searched = I.reshape(x, (math.prod(x.shape),)) if axis is None else x
        places = find(searched, axis or 0, keepdims)
        require(searched.shape[axis or 0] > 0, "'x' is empty along the axis")
        return I.reshape(places, (1,) * x.ndim) if axis is None and keepdims else places

    body.__name__ = body.__qualname__ = name
    return Operator(body)


def _running(name: str) -> Operator:
    def body(x: I.Tensor, axis: int = -1, inclusive: bool = True, reverse: bool = False) -> I.Tensor:
        """An exclusive one leaves each element out of its own result, and so starts with the identity."""
        return getattr(I, name)(x, axis, inclusive, reverse)

    body.__name__ = body.__qualname__ = name
    return Operator(body)


sum, max, min, mean = map(_reduction, ("sum", "max", "min", "mean"))
argmax, argmin = _arg_reduction("argmax", I.argmax), _arg_reduction("argmin", I.argmin)
cumsum, cumprod, cummax = map(_running, ("cumsum", "cumprod", "cummax"))
