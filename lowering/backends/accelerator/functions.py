"""Elementwise ops that a kernel compiler lacks, or defines otherwise, from those that it has."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering.ir.op import Array

ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)
"""A minimax fit to (atan(x) - x) / x^3 in powers of x^2, for |x| <= 1. The relative error of atan is 1.7e-8."""


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def expm1(x: Array) -> Array:
    series = x * _polynomial(x, [1 / math.factorial(n + 1) for n in range(9)])
    return jnp.where(jnp.abs(x) < 0.5, series, jnp.exp(x) - 1)


def atan2(y: Array, x: Array) -> Array:
    """Of f32 operands of one shape, with the special cases of C's."""
    rise, run = lax.abs(y), lax.abs(x)
    low, high, one = lax.min(rise, run), lax.max(rise, run), jnp.full_like(x, 1)
    slope = lax.select(low == np.inf, one, low / lax.select(high == 0, one, high))
    square = slope * slope
    angle = slope + slope * square * _polynomial(square, ATAN)
    angle = lax.select(rise > run, math.pi / 2 - angle, angle)
    angle = lax.select(lax.bitcast_convert_type(x, np.int32) < 0, math.pi - angle, angle)
    return lax.select(lax.bitcast_convert_type(y, np.int32) < 0, angle * -1, angle)


def atan(x: Array) -> Array:
    return atan2(x, jnp.full_like(x, 1))


def remainder(a: Array, b: Array) -> Array:
    """Of floats, with the sign of the divisor. Exact, by long division: each step takes off a multiple of `b`."""
    a, b = jnp.broadcast_arrays(a, b)
    whole, fraction = np.dtype(f"int{8 * a.dtype.itemsize}"), jnp.finfo(a.dtype).nmant
    is_defined = (jnp.abs(a) < np.inf) & (jnp.abs(b) > 0)
    divisor = jnp.where(is_defined, jnp.abs(b), 1)
    digits = lax.bitcast_convert_type(divisor, whole) & (1 << fraction) - 1

    def is_left(rest: Array) -> Array:
        return jnp.max(jnp.where(rest >= divisor, np.int32(1), np.int32(0))) > 0

    def step(rest: Array) -> Array:
        near = lax.bitcast_convert_type(lax.bitcast_convert_type(rest, whole) >> fraction << fraction | digits, a.dtype)
        return jnp.where(rest >= divisor, rest - jnp.where(near > rest, near * 0.5, near), rest)

    rest = lax.while_loop(is_left, step, jnp.where(is_defined, jnp.abs(a), 0))
    rest = jnp.where(a < 0, -rest, rest)
    return jnp.where(is_defined, jnp.where((rest < 0) & (b > 0) | (rest > 0) & (b < 0), rest + b, rest), np.nan)


def divide(a: Array, b: Array) -> tuple[Array, Array]:
    """Python's `divmod` of signed integers. A divisor of 0 gives zeros, and none traps."""
    a, b = jnp.broadcast_arrays(a, b)
    safe = jnp.where((b == 0) | (b == -1), 1, b)
    quotient = lax.div(a, safe)
    rest = a - quotient * safe
    is_past = (rest != 0) & ((rest ^ safe) < 0)
    quotient = jnp.where(b == 0, 0, jnp.where(b == -1, -a, jnp.where(is_past, quotient - 1, quotient)))
    return quotient, jnp.where(is_past, rest + safe, rest)
