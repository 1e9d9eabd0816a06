"""Every dtype in the 32-bit registers of a TPU.

A 16-bit float is an f32 that has been rounded, a short integer is an i32 that has wrapped, and a u32 is its bits. A
boolean is a mask, and becomes an i32 to change shape or to pass through control flow, which masks cannot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.backends.accelerator import functions
from lowering.backends.accelerator.arrays import Arrays
from lowering.backends.rule_tables import EmitRule, RuleTable
from lowering.backends.tpu import pairs
from lowering.backends.tpu.pairs import SIGN, Pair
from lowering.ir.op import Array
from lowering.ir.types import BF16, BOOL, F16, F32, INDEX, U32, DType


def _as_in_jax(*own: ops.Op) -> dict[ops.Op, EmitRule]:
    """For ops whose `jax.numpy` code Pallas can lower as it is."""
    return {op: functools.partial(op.evaluate, jnp) for op in own}


_OF_NUMBERS = _as_in_jax(ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.LT, ops.LE, ops.EQ)
TABLE = RuleTable(
    of_floats={
        **_OF_NUMBERS,
        **_as_in_jax(ops.DIV, ops.FMA, ops.POW, ops.SQRT, ops.RSQRT, ops.FLOOR, ops.CEIL, ops.ROUND, ops.SIN, ops.COS),
        **_as_in_jax(ops.EXP, ops.EXP2, ops.LOG, ops.LOG2, ops.LOG1P, ops.TANH, ops.SIGMOID, ops.ERF),
        **_as_in_jax(ops.FMAX, ops.FMIN),
        ops.ATAN: functions.atan,
        ops.ATAN2: lambda y, x: functions.atan2(*jnp.broadcast_arrays(y, x)),
        ops.EXPM1: functions.expm1,
        ops.MOD: functions.remainder,
    },
    of_integers={
        **_OF_NUMBERS,
        **_as_in_jax(ops.AND, ops.OR, ops.XOR, ops.NOT, ops.SHL, ops.SHR),
        ops.FLOORDIV: lambda a, b: functions.divide(a, b)[0],
        ops.MOD: lambda a, b: functions.divide(a, b)[1],
    },
)
"""A rule takes operands of 32 bits. One for integers has a twin for 64 bits, in `pairs.OPS`."""
_SIGNLESS = (ops.ADD, ops.SUB, ops.NEG, ops.MUL, ops.EQ, ops.AND, ops.OR, ops.XOR, ops.NOT, ops.SHL)
_SMALLEST_NORMAL_HALF = 2.0**-14


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int32)


def _float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float32)


def _to_half(x: Array) -> Array:
    """The nearest f16."""
    size = _bits(jnp.abs(x))
    normal = _float(size + 0xFFF + (size >> 13 & 1) & -0x2000)
    small = jnp.round(jnp.abs(x) * 2.0**24) * 2.0**-24
    found = jnp.where(jnp.abs(x) < _SMALLEST_NORMAL_HALF, small, jnp.where(normal > 65504, np.inf, normal))
    return jnp.where(x == x, _float(_bits(found) | _bits(x) & SIGN), x)


def _encode_half(x: Array) -> Array:
    size = jnp.abs(x)
    normal = jnp.where(size < np.inf, (_bits(size) >> 13) - (112 << 10), 0x7C00 | _bits(size) >> 13 & 0x3FF)
    small = jnp.where(size < _SMALLEST_NORMAL_HALF, size * 2.0**24, 0).astype(np.int32)
    return jnp.where(size < _SMALLEST_NORMAL_HALF, small, normal) | _bits(x) >> 16 & 0x8000


def _decode_half(bits: Array) -> Array:
    size = bits & 0x7FFF
    normal = (size << 13) + jnp.where(size < 0x7C00, 112 << 23, 224 << 23)
    return _float(jnp.where(size < 0x400, _bits(size.astype(np.float32) * 2.0**-24), normal) | (bits & 0x8000) << 16)


class TpuRegisters(Arrays):
    """A value is an array, or a `Pair` of them."""

    iota, repeat = staticmethod(pairs.iota), staticmethod(pairs.repeat)

    def __init__(self, interpret: bool) -> None:
        self.interpret = interpret

    def repeat_while(self, test: Callable[[Any], Array], body: Callable[[Any], Any], initial: Any) -> Any:
        return lax.while_loop(test, body, initial)

    def branch(self, condition: Array, taken: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return lax.cond(condition, taken, otherwise)

    def constant(self, value: Any, dtype: DType, wide: bool = False) -> Array:
        value = dtype.convert(value)
        if dtype.is_integer:
            return pairs.number(value) if dtype is INDEX and wide else pairs.word(value)
        return jnp.full((), value, np.float32 if dtype.is_float else bool)

    def is_wide(self, x: Array) -> bool:
        return isinstance(x, Pair)

    def resized(self, index: Array, wide: bool) -> Array:
        return index if self.is_wide(index) == wide else pairs.signed(index) if wide else index.low

    def rounded(self, x: Array, dtype: DType) -> Array:
        """A 32-bit result as a value of a narrower type."""
        if dtype is BF16:
            # XLA, which runs the interpreter, may drop a round trip through bf16.
            return lax.reduce_precision(x, 8, 7) if self.interpret else x.astype(BF16.numpy).astype(np.float32)
        if dtype is F16:
            return _to_half(x)
        if dtype.is_integer and dtype.is_narrow:
            return x << 32 - dtype.bits >> 32 - dtype.bits if dtype.kind == "signed" else x & dtype.limits[1]
        return x

    def cast(self, x: Array, source: DType, target: DType, wide: bool = True) -> Array:
        if source is target:
            return self.resized(x, wide) if target is INDEX else x
        if target is BOOL:
            return ~self.apply(ops.EQ, source, x, self.like(0, x, source))
        x = pairs.bit(x) if source is BOOL else pairs.unsigned(x) if source is U32 else x
        if target.is_float:
            x = pairs.to_float(x) if self.is_wide(x) else x.astype(np.float32)
            return x if source.is_integer and source.bits == 8 else self.rounded(x, target)
        if source.is_float and target is U32:
            return jnp.where(x >= 2.0**32, -1, jnp.where(x > 0, pairs.from_float(x).low, 0))
        if source.is_float and target is not INDEX:
            return self.saturated(x, F32, target)
        x = pairs.from_float(x) if source.is_float else x
        return self.rounded(self.resized(x, wide and target is INDEX), target)

    def bitcast(self, x: Array, source: DType, target: DType) -> Array:
        if source.is_float:
            x = _encode_half(x) if source is F16 else _bits(x) >> 16 if source is BF16 else _bits(x)
        if target.is_float:
            return _decode_half(x) if target is F16 else _float(x << 16 if target is BF16 else x)
        return self.rounded(x, target)

    def apply(self, op: ops.Op, dtype: DType, *args: Array) -> Array:
        if self.is_wide(args[0]):
            return pairs.OPS[op](*args)
        if dtype is U32 and op not in _SIGNLESS:
            found = pairs.OPS[op](*map(pairs.unsigned, args))
            return found.low if isinstance(found, Pair) else found
        if dtype is BOOL and op is ops.EQ:
            return ~(args[0] ^ args[1])
        found = TABLE.rules(dtype)[op](*args)
        return found if found.dtype == bool else self.rounded(found, dtype)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        if not self.is_wide(a) and a.dtype == bool:
            return (condition & a) | (~condition & b)
        return jax.tree.map(functools.partial(jnp.where, condition), a, b)

    def moved(self, x: Array, move: Callable[[Array], Array]) -> Array:
        """The result of a function that only moves elements."""
        if not self.is_wide(x) and x.dtype == bool:
            return move(pairs.bit(x)) != 0
        return jax.tree.map(move, x)

    def view(self, x: Array, dims: Sequence[int | None]) -> Array:
        if list(dims) == list(range(len(x.shape))):
            return x
        return self.moved(x, functools.partial(ops.View(tuple(dims)).evaluate, jnp))

    def broadcast(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == tuple(shape) else self.moved(x, lambda part: jnp.broadcast_to(part, shape))

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == tuple(shape) else self.moved(x, lambda part: part.reshape(shape))

    def pick(self, x: Array, axis: int, position: Array) -> Array:
        if not x.shape or x.shape[axis] == 1:
            return x
        chosen = pairs.iota(x.shape, axis) == position

        def one(part: Array) -> Array:
            if part.dtype.kind not in "biu":
                # Summing the bits keeps the sign of a zero.
                bits = lax.bitcast_convert_type(part, np.dtype(f"int{8 * part.dtype.itemsize}"))
                return lax.bitcast_convert_type(one(bits), part.dtype)
            terms = jnp.where(chosen, part.astype(np.int32), np.int32(0))
            return jnp.sum(terms, axis, np.int32, keepdims=True).astype(part.dtype)

        return self.moved(x, one)

    def packed(self, x: Array, dtype: DType) -> Array:
        return pairs.bit(x) if dtype is BOOL else x

    def unpacked(self, x: Array, dtype: DType) -> Array:
        return x != 0 if dtype is BOOL else x

    def entering(self, x: Any) -> Any:
        return jax.tree.map(pairs.varied, x)

    def total(self, x: Array, combine: ops.Function, axis: int, dtype: DType) -> Array:
        if combine is ops.MUL:
            return self.pick(self.cumulate(x, combine, axis, False, dtype), axis, np.int32(x.shape[axis] - 1))
        if self.is_wide(x):
            return pairs.total(x, combine, axis)
        if combine is ops.ADD:
            return self.rounded(jnp.sum(x, axis, keepdims=True), dtype)
        reduce = functools.partial(jnp.max if combine is ops.MAXIMUM else jnp.min, axis=axis, keepdims=True)
        return reduce(x ^ SIGN) ^ SIGN if dtype is U32 else reduce(x)

    def cumulate(self, x: Array, combine: ops.Function, axis: int, reverse: bool, dtype: DType) -> Array:
        length = x.shape[axis]

        def shifted(distance: int, part: Array, fill: Array) -> Array:
            kept = lax.slice_in_dim(part, *((distance, length) if reverse else (0, length - distance)), axis=axis)
            edge = jnp.broadcast_to(fill, [distance if k == axis else n for k, n in enumerate(part.shape)])
            return lax.concatenate([kept, edge] if reverse else [edge, kept], axis)

        for level in range((length - 1).bit_length()):
            earlier = jax.tree.map(functools.partial(shifted, 1 << level), x, self.neutral(combine, x, dtype))
            x = self.apply(combine, dtype, x, earlier)
        return x

    def dot(self, a: Array, b: Array, axes: tuple[int, int], operands: DType, exact: bool) -> Array:
        dimensions = ((axes[0],), (axes[1],)), ((), ())
        if self.interpret:
            # The matrix unit's sums do not depend on a block's shape. A CPU's do, but in f64 that is rounded away.
            with jax.enable_x64(True):
                a, b = (self.rounded(x, operands).astype(np.float64) for x in (a, b))
                return lax.dot_general(a, b, dimensions).astype(np.float32)
        precision = lax.Precision.HIGHEST if exact and operands is F32 else lax.Precision.DEFAULT
        return lax.dot_general(a.astype(operands.numpy), b.astype(operands.numpy), dimensions, precision, np.float32)
