"""64-bit integers as pairs of 32-bit words, so that `index` arithmetic is exact on a target that has only those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.ir.op import Array
from lowering.ir.types import I32

SIGN = -(1 << 31)


class Pair(NamedTuple):
    high: Array
    low: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape


def iota(shape: Sequence[int], axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, tuple(n if k == axis else 1 for k, n in enumerate(shape)), axis)


def repeat(begin: Any, end: Any, body: Callable[[Array, Any], Any], initial: Any) -> Any:
    begin, end = (np.int32(x) if isinstance(x, int) else x for x in (begin, end))
    return lax.fori_loop(begin, end, body, initial)


def word(value: int) -> Array:
    return jnp.full((), I32.convert(value), np.int32)


def number(value: int) -> Pair:
    return Pair(word(value >> 32), word(value))


def signed(x: Array) -> Pair:
    return Pair(x >> 31, x)


def unsigned(x: Array) -> Pair:
    return Pair(jnp.zeros_like(x), x)


def bit(mask: Array) -> Array:
    return jnp.where(mask, word(1), word(0))


def shifted_down(x: Array, count: Array | int) -> Array:
    return lax.shift_right_logical(*jnp.broadcast_arrays(x, word(count) if isinstance(count, int) else count))


def varied(x: Array) -> Array:
    """Hides that a carried value starts constant along an axis. Mosaic TPU would lay it out as if it stayed so."""
    if not x.ndim:
        return x
    zeros = sum(iota(x.shape, axis) for axis in range(x.ndim)[-2:]) >> 31
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32) ^ zeros, x.dtype)


def _below(a: Array, b: Array) -> Array:
    """Of unsigned words."""
    return a ^ SIGN < b ^ SIGN


def where(mask: Array, a: Pair, b: Pair) -> Pair:
    return Pair(jnp.where(mask, a.high, b.high), jnp.where(mask, a.low, b.low))


def add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(a.high + b.high + bit(_below(low, a.low)), low)


def subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.high - b.high - bit(_below(a.low, b.low)), a.low - b.low)


def negate(a: Pair) -> Pair:
    return subtract(number(0), a)


def multiply(a: Pair, b: Pair) -> Pair:
    (a0, a1), (b0, b1) = ((x & 0xFFFF, shifted_down(x, 16)) for x in (a.low, b.low))
    first = a1 * b0 + shifted_down(a0 * b0, 16)
    second = a0 * b1 + (first & 0xFFFF)
    carried = a1 * b1 + shifted_down(first, 16) + shifted_down(second, 16)
    return Pair(carried + a.high * b.low + a.low * b.high, a.low * b.low)


def less(a: Pair, b: Pair) -> Array:
    return (a.high < b.high) | ((a.high == b.high) & _below(a.low, b.low))


def equal(a: Pair, b: Pair) -> Array:
    return (a.high == b.high) & (a.low == b.low)


def magnitude(a: Pair) -> Pair:
    return where(a.high < 0, negate(a), a)


def _in_range(count: Pair) -> Array:
    return (count.high == 0) & (count.low >= 0) & (count.low < 64)


def shift_left(a: Pair, count: Pair) -> Pair:
    n = count.low & 31
    near = Pair(a.high << n | shifted_down(shifted_down(a.low, 1), 31 - n), a.low << n)
    return where(_in_range(count), where(count.low < 32, near, Pair(near.low, word(0))), number(0))


def shift_right(a: Pair, count: Pair) -> Pair:
    n, sign = count.low & 31, a.high >> 31
    near = Pair(a.high >> n, shifted_down(a.low, n) | a.high << 1 << 31 - n)
    return where(_in_range(count), where(count.low < 32, near, Pair(sign, near.high)), Pair(sign, sign))


def divide(a: Pair, b: Pair) -> tuple[Pair, Pair]:
    """Python's `divmod`, by long division. A divisor of 0 gives zeros."""
    divisor, shape = magnitude(b), jnp.broadcast_shapes(a.shape, b.shape)

    def doubled(x: Pair, entering: Array) -> Pair:
        return Pair(x.high << 1 | shifted_down(x.low, 31), x.low << 1 | entering)

    def step(_: Array, state: tuple[Pair, Pair]) -> tuple[Pair, Pair]:
        digits, rest = state[0], doubled(state[1], shifted_down(state[0].high, 31))
        fits = ~less(Pair(rest.high ^ SIGN, rest.low), Pair(divisor.high ^ SIGN, divisor.low))
        return doubled(digits, bit(fits)), where(fits, subtract(rest, divisor), rest)

    start = tuple(Pair(*(varied(jnp.broadcast_to(part, shape)) for part in x)) for x in (magnitude(a), number(0)))
    quotient, rest = repeat(0, 64, step, start)
    differ = (a.high ^ b.high) < 0
    quotient, rest = where(differ, negate(quotient), quotient), where(a.high < 0, negate(rest), rest)
    is_past, is_zero = differ & ~equal(rest, number(0)), equal(b, number(0))
    quotient, rest = where(is_past, add(quotient, number(-1)), quotient), where(is_past, add(rest, b), rest)
    return where(is_zero, number(0), quotient), where(is_zero, number(0), rest)


def to_float(a: Pair) -> Array:
    """Rounded once while the value is below 2^40."""
    size = magnitude(a)
    upper = size.high.astype(np.float32) * 2.0**32 + shifted_down(size.low, 16).astype(np.float32) * 2.0**16
    found = jnp.abs(upper) + (size.low & 0xFFFF).astype(np.float32)
    return jnp.where(a.high < 0, -found, found)


def from_float(x: Array) -> Pair:
    """Saturates, and gives 0 for NaN."""
    left, digits = jnp.where(jnp.abs(x) < 2.0**63, jnp.abs(x), 0), []
    for unit in (2.0**32, 2.0**16, 1.0):
        digit = jnp.floor(left * (1 / unit))
        left = left - digit * unit
        digits.append(digit.astype(np.int32))
    size = Pair(digits[0], digits[1] << 16 | digits[2])
    found = where(x < 0, negate(size), size)
    return where(x >= 2.0**63, number((1 << 63) - 1), where(x <= -(2.0**63), number(-(1 << 63)), found))


def total(x: Pair, combine: ops.Function, axis: int) -> Pair:
    """A reduction that keeps its axis."""
    if combine is not ops.ADD:
        reduce, idle = (jnp.max, SIGN) if combine is ops.MAXIMUM else (jnp.min, ~SIGN)
        high = reduce(x.high, axis, keepdims=True)
        return Pair(high, reduce(jnp.where(x.high == high, x.low ^ SIGN, idle), axis, keepdims=True) ^ SIGN)
    found = Pair(jnp.sum(x.high, axis, keepdims=True), word(0))
    for place in range(0, 32, 8):
        digits = jnp.sum(shifted_down(x.low, place) & 0xFF, axis, keepdims=True)
        found = add(found, shift_left(unsigned(digits), number(place)))
    return found


OPS: dict[ops.Op, Callable[..., Pair | Array]] = {
    ops.ADD: add,
    ops.SUB: subtract,
    ops.NEG: negate,
    ops.MUL: multiply,
    ops.FLOORDIV: lambda a, b: divide(a, b)[0],
    ops.MOD: lambda a, b: divide(a, b)[1],
    ops.ABS: magnitude,
    ops.MAXIMUM: lambda a, b: where(less(a, b), b, a),
    ops.MINIMUM: lambda a, b: where(less(a, b), a, b),
    ops.LT: less,
    ops.LE: lambda a, b: ~less(b, a),
    ops.EQ: equal,
    ops.AND: lambda a, b: Pair(a.high & b.high, a.low & b.low),
    ops.OR: lambda a, b: Pair(a.high | b.high, a.low | b.low),
    ops.XOR: lambda a, b: Pair(a.high ^ b.high, a.low ^ b.low),
    ops.NOT: lambda a: Pair(~a.high, ~a.low),
    ops.SHL: shift_left,
    ops.SHR: shift_right,
}
