"""Matrix products."""

from __future__ import annotations

import functools
from typing import Any

import intent.language as I
from intent.ops.factory import Operator, require
from intent.tracing.tensor import common_dtype
from lowering.ir.types import accumulator


def product_dtype(a: I.Tensor, b: I.Tensor) -> Any:
    """Floats keep their common type, and 8-bit integers give i32."""
    dtype = common_dtype(a, b)
    return dtype if dtype.is_float else accumulator(dtype)


@Operator
def matmul(a: I.Tensor, b: I.Tensor) -> I.Tensor:
    """`a @ b` as in NumPy, accumulated in at least 32 bits."""
    return I.matmul(a, b, acc_dtype=product_dtype(a, b))


def _grouped_result(x: I.Tensor, weights: I.Tensor, sizes: I.Tensor) -> tuple[Any, tuple[int, int]]:
    fits = (x.ndim, weights.ndim) == (2, 3) and weights.shape[:2] == (*sizes.shape, x.shape[1])
    shapes = f"{x.shape}, {weights.shape} and {sizes.shape}"
    require(fits, f"'x', 'weights' and 'sizes' must be [M, K], [G, K, N] and [G], but got {shapes}")
    require(sizes.dtype.is_integer, f"'sizes' must hold integers, not {sizes.dtype}")
    return product_dtype(x, weights), (x.shape[0], weights.shape[2])


@functools.partial(Operator, result=_grouped_result)
def grouped_matmul(x: I.Tensor, weights: I.Tensor, sizes: I.Tensor, out: I.Tensor) -> None:
    """The next `sizes[g]` rows of `x` meet `weights[g]`, as in `jax.lax.ragged_dot`. Rows past the last group are 0."""
    counts = I.maximum(I.cast(sizes, I.index), 0)
    ends = I.cumsum(counts)
    for group in I.parallel(sizes.shape[0]):
        rows = I.domain(ends[group] - counts[group], I.minimum(ends[group], x.shape[0]))
        out[rows] = I.matmul(x[rows], weights[group], acc_dtype=out.dtype)
