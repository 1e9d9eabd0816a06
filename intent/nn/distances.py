"""Squared distances between two sets of points: from differences, or more quickly from a contraction.

A contraction finds `|x|^2 + |y|^2 - 2 x @ y`. Its error grows with those lengths and not with the distance, so it is
given points that have been moved near the origin, and whoever uses it must check that its answer is good enough.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

import intent.language as I
from lowering.thresholds import SHORT_SUM


def by_differences(x: I.Tensor, y: I.Tensor, dtype: Any) -> I.Tensor:
    x, y = I.cast(x, dtype), I.cast(y, dtype)
    if not 0 < x.shape[1] <= SHORT_SUM:
        return I.reduce.sum((x[:, None, :] - y[None, :, :]) ** 2, axis=2)
    squares = [(x[:, d][:, None] - y[:, d][None, :]) ** 2 for d in range(x.shape[1])]
    return sum(squares[1:], squares[0])


def by_contraction(x: I.Tensor, y: I.Tensor) -> I.Tensor:
    return I.reduce.sum(y**2, axis=1)[None, :] - 2 * (x @ y.T) + I.reduce.sum(x**2, axis=1)[:, None]


def suits_a_contraction(x: Any, y: Any) -> bool:
    """Points that do not fit together go the plain way, whose kernel says what is wrong."""
    is_sound = x.dtype == y.dtype and jnp.issubdtype(x.dtype, jnp.floating) and x.shape[1] == y.shape[1]
    return is_sound and y.shape[0] > 0 and x.shape[1] > SHORT_SUM


def centred(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In at least f32, around the coordinates of `y` that are nearest its mean, as an outlier's are not."""
    wide = jnp.promote_types(y.dtype, jnp.float32)
    fixed = jax.lax.stop_gradient(y).astype(wide)
    is_finite = jnp.isfinite(fixed)
    gaps = jnp.where(is_finite, jnp.abs(fixed - fixed.mean(axis=0, keepdims=True, where=is_finite)), jnp.inf)
    middle = jnp.take_along_axis(fixed, gaps.argmin(axis=0, keepdims=True), axis=0)
    return x.astype(wide) - middle, y.astype(wide) - middle
