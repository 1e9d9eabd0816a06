"""Reductions and running reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import intent.language as I
from intent.ops.factory import Operator, named, require, rounded


def _reduction(name: str, what: str) -> Operator:
    def body(x: I.Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> I.Tensor:
        return rounded(getattr(I.reduce, name)(x, axis, keepdims=keepdims), x)

    return named(body, name, f"The {what} over `axis`, or over all axes. Floats keep their type.")


def _arg_reduction(name: str, find: Callable[..., I.Tensor], what: str) -> Operator:
    def body(x: I.Tensor, axis: int | None = None, keepdims: bool = False) -> I.Tensor:
        searched = I.reshape(x, (math.prod(x.shape),)) if axis is None else x
        places = find(searched, axis or 0, keepdims)
        require(searched.shape[axis or 0] > 0, "'x' is empty along the axis")
        return I.reshape(places, (1,) * x.ndim) if axis is None and keepdims else places

    return named(body, name, f"The index of the first {what} element or NaN; without `axis`, in the flattened array.")


def _running(name: str, what: str) -> Operator:
    def body(x: I.Tensor, axis: int = -1, inclusive: bool = True, reverse: bool = False) -> I.Tensor:
        return getattr(I, name)(x, axis, inclusive, reverse)

    return named(body, name, f"Running {what}. Unless `inclusive`, each element is left out of its own result.")


sum, max, min, mean = map(_reduction, ("sum", "max", "min", "mean"), ("sum", "maximum", "minimum", "mean"))
argmax, argmin = _arg_reduction("argmax", I.argmax, "greatest"), _arg_reduction("argmin", I.argmin, "least")
cumsum, cumprod, cummax = map(_running, ("cumsum", "cumprod", "cummax"), ("sums", "products", "maxima"))
