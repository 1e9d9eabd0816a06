"""Operators that move elements, and the rotary embedding, which pairs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import intent.language as I
from intent.ops.factory import Operator, require, rounded, widened


@Operator
def transpose(x: I.Tensor, permutation: Sequence[int] | None = None) -> I.Tensor:
    """Axis `k` of the result is axis `permutation[k]` of `x`. By default the axes are reversed."""
    return I.transpose(x, permutation)


@Operator
def narrow(x: I.Tensor, axis: int, start: int, length: int) -> I.Tensor:
    """`length` elements from `start` along one axis. A negative `start` counts from the end."""
    require(-x.ndim <= axis < x.ndim, f"axis {axis} does not exist in a tensor of rank {x.ndim}")
    size = x.shape[axis]
    first = start + size if start < 0 else start
    require(0 <= first <= first + length <= size, f"'start' {start} and 'length' {length} leave an axis of {size}")
    return x[(slice(None),) * (axis % x.ndim) + (I.domain(first, first + length),)]


@Operator
def reverse(x: I.Tensor, axis: int | tuple[int, ...] | None = None) -> I.Tensor:
    """`x` in reverse order along the given axes, or along all."""
    return I.flip(x, axis)


@Operator
def concatenate(xs: Sequence[I.Tensor], axis: int = 0) -> I.Tensor:
    """Joins a list of arrays along an axis that they have."""
    return I.concatenate(xs, axis)


@Operator
def pad(x: I.Tensor, widths: Any, fill: I.Tensor | float = 0) -> I.Tensor:
    """`x` with `fill` around it. `widths` holds (before, after) for each axis; one number or one pair serves all."""
    return I.pad(x, widths, fill)


@Operator
def rotary(
    x: I.Tensor,
    positions: I.Tensor | None = None,
    pairing: str = "neox",
    channels: int | None = None,
    base: float = 10000.0,
) -> I.Tensor:
    """Rotates pair p of the first `channels` of the last axis by `position * base ** (-2 p / channels)`.

    "neox" pairs channel c with c + channels / 2, and "gptj" pairs neighbours. `positions` broadcasts to `x.shape[:-1]`,
    and by default counts along the last of those axes.
    """
    require(pairing in ("neox", "gptj"), f"'pairing' must be 'neox' or 'gptj', but got {pairing!r}")
    require(x.ndim >= (2 if positions is None else 1), f"'x' must be [..., tokens, channels], not of shape {x.shape}")
    require(base > 0, f"'base' must be positive, but got {base}")
    width = x.shape[-1]
    channels = width if channels is None else channels
    require(channels % 2 == 0 and 0 < channels <= width, f"'channels' must be even, up to {width}, but is {channels}")
    channel, half = I.indices(width), channels // 2
    pair, is_first = (channel % half, channel < half) if pairing == "neox" else (channel // 2, channel % 2 == 0)
    distance = half if pairing == "neox" else 1
    turned = channel < channels
    partner = I.select(turned, I.select(is_first, channel + distance, channel - distance), channel)

    y, other = widened(x), widened(x[..., partner])
    positions = I.indices(x.shape[-2]) if positions is None else positions
    frequency = I.exp2(I.cast(pair, y.dtype) * (-math.log2(base) / half))
    angle = I.cast(positions, y.dtype)[..., None] * frequency
    result = I.select(turned, y * I.cos(angle) + I.select(is_first, -other, other) * I.sin(angle), y)
    require(result.shape == x.shape, f"'positions' has shape {positions.shape}, which does not fit {x.shape[:-1]}")
    return rounded(result, x)
