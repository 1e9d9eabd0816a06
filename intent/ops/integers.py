"""int8 quantisation, and signed 16.16 fixed point."""

from __future__ import annotations

from typing import Any

import intent.language as I
from intent.ops.factory import Operator, require, rounded, widened

_LEAST, _GREATEST = -128, 127


def _require_dtype(dtype: Any, **operands: I.Tensor) -> None:
    for name, x in operands.items():
        require(x.dtype is dtype or (x.weak and x.dtype.is_integer), f"'{name}' must be {dtype}, but got {x.dtype}")


def _per_channel(name: str, value: Any, x: I.Tensor, axis: int) -> I.Tensor:
    """A scalar as it is, or a vector laid along `axis`."""
    value = widened(value if isinstance(value, I.Tensor) else I.cast(value, I.f32))
    if not value.shape:
        return value
    require(-x.ndim <= axis < x.ndim, f"axis {axis} does not exist in a tensor of rank {x.ndim}")
    expected = (x.shape[axis],)
    require(value.shape == expected, f"'{name}' must be a scalar or of shape {expected}, but got {value.shape}")
    return value[(...,) + (None,) * (x.ndim - 1 - axis % x.ndim)]


def _levels(x: I.Tensor, scale: I.Tensor, zero_point: Any, axis: int) -> I.Tensor:
    # A channel of zeros has the scale 0. And XLA would replace division by a broadcast value with a product, which
    # rounds ties differently.
    x = widened(x)
    steps = I.round(x / I.select(x == 0, 1.0, _per_channel("scale", scale, x, axis)))
    return steps + _per_channel("zero_point", zero_point, x, axis)


def _values(levels: I.Tensor, scale: I.Tensor, zero_point: Any, axis: int) -> I.Tensor:
    centred = widened(levels) - _per_channel("zero_point", zero_point, levels, axis)
    return centred * _per_channel("scale", scale, levels, axis)


@Operator
def quantize(x: I.Tensor, scale: I.Tensor, zero_point: I.Tensor | int = 0, axis: int = -1) -> I.Tensor:
    """`round(x / scale) + zero_point` as i8, saturating, with ties to even. Vectors apply per channel, along `axis`."""
    return I.cast(_levels(x, scale, zero_point, axis), I.i8)


@Operator
def dequantize(
    q: I.Tensor, scale: I.Tensor, zero_point: I.Tensor | int = 0, axis: int = -1, dtype: Any = I.f32
) -> I.Tensor:
    """`(q - zero_point) * scale`. `q` may be the i32 result of `int8_matmul`."""
    require(q.dtype.is_integer, f"'q' must hold integers, not {q.dtype}")
    return I.cast(_values(q, scale, zero_point, axis), dtype)


@Operator
def fake_quantize(x: I.Tensor, scale: I.Tensor, zero_point: I.Tensor | int = 0, axis: int = -1) -> I.Tensor:
    """Quantize, then dequantize. The gradient passes straight through to `x` where it did not saturate."""
    levels = _levels(x, scale, zero_point, axis)
    kept = I.clamp(levels, _LEAST, _GREATEST)
    through = I.select(kept == levels, widened(x - I.stop_gradient(x)), 0.0)
    return rounded(I.stop_gradient(_values(kept, scale, zero_point, axis)) + through, x)


@Operator
def int8_matmul(a: I.Tensor, b: I.Tensor) -> I.Tensor:
    """`a @ b` of 8-bit integers, exactly, in i32."""
    _require_dtype(I.i8, a=a, b=b)
    return I.matmul(a, b, acc_dtype=I.i32)


@Operator
def fixed_multiply(a: I.Tensor, b: I.Tensor) -> I.Tensor:
    """The product of 16.16 fixed-point numbers in i32: bits 16 to 47 of the signed 64-bit product."""
    _require_dtype(I.i32, a=a, b=b)
    return I.cast(I.cast(a, I.i64) * b >> 16, I.i32)


@Operator
def fixed_divide(a: I.Tensor, b: I.Tensor) -> I.Tensor:
    """The quotient of 16.16 fixed-point numbers in i32, truncated toward zero; 0 where `b` is 0. It may wrap."""
    _require_dtype(I.i32, a=a, b=b)
    return I.cast(I.div_trunc(I.cast(a, I.i64) << 16, b), I.i32)
