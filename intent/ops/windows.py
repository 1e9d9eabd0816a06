"""Pooling and convolution over any number of spatial axes. Arrays are [batch, *spatial, channels].

`padding` is "VALID", "SAME", one number, or a number or a (before, after) pair for each spatial axis.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any, TypeAlias

import intent.language as I
from intent.ops.factory import Operator, require, rounded
from intent.ops.products import product_dtype

Sizes: TypeAlias = int | Sequence[int]


def _sizes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,) * rank
    fits = len(sizes) == rank and all(type(size) is int and size > 0 for size in sizes)
    require(fits, f"'{name}' must be a positive integer, or one for each of {rank} spatial axes, but got {value!r}")
    return sizes


def _margins(padding: Any, lengths: Sequence[int], reaches: Sequence[int], strides: Sequence[int]) -> list[Any]:
    if padding == "SAME":
        totals = [max((n - 1) // stride * stride + reach - n, 0) for n, reach, stride in zip(lengths, reaches, strides)]
        return [(total // 2, total - total // 2) for total in totals]
    each = padding if isinstance(padding, tuple | list) else (0 if padding == "VALID" else padding,) * len(lengths)
    pairs = [tuple(own) if isinstance(own, tuple | list) else (own, own) for own in each]
    fits = all(len(pair) == 2 and all(type(width) is int and width >= 0 for width in pair) for pair in pairs)
    forms = "'VALID', 'SAME', a width, or a width or a pair for each spatial axis"
    require(fits and len(pairs) == len(lengths), f"'padding' must be {forms}, but got {padding!r}")
    return pairs


def _patches(x: I.Tensor, window: Sizes, stride: Sizes, padding: Any, dilation: Sizes, fill: Any) -> I.Tensor:
    """[batch, *positions, *window, channels]. It is only a gather, so the compiler never has to store it."""
    require(x.ndim >= 3, f"'x' must be [batch, *spatial, channels], but has shape {x.shape}")
    rank, lengths = x.ndim - 2, x.shape[1:-1]
    window, stride = _sizes("window", window, rank), _sizes("stride", stride, rank)
    dilation = _sizes("dilation", dilation, rank)
    reaches = [(size - 1) * gap + 1 for size, gap in zip(window, dilation)]

    def along(count: int, axis: int) -> I.Tensor:
        return I.indices(count)[(...,) + (None,) * (2 * rank - 1 - axis)]

    places: list[I.Tensor] = []
    valid: Any = True
    for axis, (before, after) in enumerate(_margins(padding, lengths, reaches, stride)):
        count = max((before + lengths[axis] + after - reaches[axis]) // stride[axis] + 1, 0)
        places.append(along(count, axis) * stride[axis] + along(window[axis], rank + axis) * dilation[axis] - before)
        if before or after:
            valid = valid & ((places[-1] >= 0) & (places[-1] < lengths[axis]))[..., None]
    return I.gather(x, (slice(None), *places), valid, fill)


def _window_axes(x: I.Tensor) -> tuple[int, ...]:
    return tuple(range(x.ndim - 1, 2 * x.ndim - 3))


@Operator
def max_pool(x: I.Tensor, window: Sizes, stride: Sizes | None = None, padding: Any = "VALID") -> I.Tensor:
    """The maximum of each window of `x` [batch, *spatial, channels].

    The stride defaults to the window. Equal maxima share the gradient.
    """
    return _patches(x, window, window if stride is None else stride, padding, 1, x.dtype.limits[0]).max(_window_axes(x))


@Operator
def avg_pool(
    x: I.Tensor, window: Sizes, stride: Sizes | None = None, padding: Any = "VALID", count_padding: bool = True
) -> I.Tensor:
    """The mean of each window of `x` [batch, *spatial, channels].

    The stride defaults to the window. With `count_padding`, the padding counts as zeros.
    """
    geometry = window, window if stride is None else stride, padding, 1, 0
    mean = _patches(x, *geometry).mean(_window_axes(x))
    if not count_padding:
        mean /= _patches(I.ones((1, *x.shape[1:-1], 1), mean.dtype), *geometry).mean(_window_axes(x))
    return rounded(mean, x)


@Operator
def im2col(x: I.Tensor, window: Sizes, stride: Sizes = 1, padding: Any = "VALID", dilation: Sizes = 1) -> I.Tensor:
    """Every window of `x`, as [batch, *positions, patch], where a patch is its [*window, channels] flattened."""
    patches = _patches(x, window, stride, padding, dilation, 0)
    return I.reshape(patches, (*patches.shape[: x.ndim - 1], math.prod(patches.shape[x.ndim - 1 :])))


@Operator
def convolution(
    x: I.Tensor, weights: I.Tensor, stride: Sizes = 1, padding: Any = "VALID", dilation: Sizes = 1
) -> I.Tensor:
    """The cross-correlation of `x` [batch, *spatial, channels] with `weights` [*window, channels, features]."""
    fits = weights.ndim == x.ndim >= 3 and weights.shape[-2] == x.shape[-1]
    require(fits, f"'weights' must be [*window, channels, features] for 'x' of shape {x.shape}, not {weights.shape}")
    patch = string.ascii_uppercase[: x.ndim - 1]
    patches = _patches(x, weights.shape[:-2], stride, padding, dilation, 0)
    return I.einsum(f"...{patch},{patch}f->...f", patches, weights, acc_dtype=product_dtype(x, weights))
