"""Operations on the values of a kernel. A target says how it holds each dtype, and supplies what it can do directly."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.backends.evaluator import Array, rounded_alone
from lowering.ir.types import BOOL, I32, INDEX, DType
from lowering.ops.functions import neutral

Lengths = tuple[int, ...]


def iota(shape: Sequence[int], axis: int) -> Array:
    """0, 1, 2, ... along one axis of `shape`, with length 1 along the others."""
    return lax.broadcasted_iota(np.int32, tuple(n if k == axis else 1 for k, n in enumerate(shape)), axis)


def collapsed(shape: Sequence[int], axes: Iterable[int]) -> Lengths:
    chosen = set(axes)
    return tuple(1 if k in chosen else n for k, n in enumerate(shape))


def both(a: Array | None, b: Array | None) -> Array | None:
    """The conjunction of two masks, where None is true."""
    return b if a is None else a if b is None else a & b


def repeat(begin: Any, end: Any, body: Callable[[Array, Any], Any], initial: Any) -> Any:
    """A loop with a 32-bit counter."""
    begin, end = (np.int32(x) if isinstance(x, int) else x for x in (begin, end))
    return lax.fori_loop(begin, end, body, initial)


class Arrays:
    """A value may be a tree of arrays of one shape. An `index` is held in 32 bits unless it is `wide`."""

    def __init__(self, interpret: bool) -> None:
        self.interpret = interpret

    def constant(self, value: Any, dtype: DType, wide: bool = False) -> Array:
        raise NotImplementedError

    def is_wide(self, x: Array) -> bool:
        raise NotImplementedError

    def resized(self, index: Array, wide: bool) -> Array:
        raise NotImplementedError

    def cast(self, x: Array, source: DType, target: DType, wide: bool = True) -> Array:
        raise NotImplementedError

    def bitcast(self, x: Array, source: DType, target: DType) -> Array:
        raise NotImplementedError

    def apply(self, op: ops.Op, dtype: DType, *args: Array) -> Array:
        """An elementwise op on operands of `dtype`, all of one width."""
        raise NotImplementedError

    def total(self, x: Array, combine: ops.Function, axis: int, dtype: DType) -> Array:
        """A sum, a maximum or a minimum of numbers, which keeps the axis."""
        raise NotImplementedError

    def cumulate(self, x: Array, combine: ops.Function, axis: int, reverse: bool, dtype: DType) -> Array:
        raise NotImplementedError

    def dot(self, a: Array, b: Array, axes: tuple[int, int], operands: DType, exact: bool) -> Array:
        """The f32 product of two matrices, after rounding them to `operands`."""
        raise NotImplementedError

    def unfused_product(self, dtype: DType, a: Array, b: Array) -> Array:
        """One that no addition takes into a fused multiply-add."""
        return rounded_alone(self.apply(ops.MUL, dtype, a, b))

    def moved(self, x: Array, move: Callable[[Array], Array]) -> Array:
        """The result of a function that only moves elements."""
        return jax.tree.map(move, x)

    def packed(self, x: Array, dtype: DType) -> Array:
        """The form in which a value passes through control flow."""
        return x

    def unpacked(self, x: Array, dtype: DType) -> Array:
        return x

    def entering(self, x: Any) -> Any:
        """Packed values, as they enter a loop."""
        return x

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return jax.tree.map(functools.partial(jnp.where, condition), a, b)

    def like(self, value: Any, x: Array, dtype: DType) -> Array:
        return self.constant(value, dtype, dtype is INDEX and self.is_wide(x))

    def neutral(self, combine: ops.Function, x: Array, dtype: DType) -> Array:
        return self.like(neutral(combine, I32 if dtype is INDEX and not self.is_wide(x) else dtype), x, dtype)

    def view(self, x: Array, dims: Sequence[int | None]) -> Array:
        if list(dims) == list(range(len(x.shape))):
            return x
        return self.moved(x, functools.partial(ops.View(tuple(dims)).evaluate, jnp))

    def broadcast(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == tuple(shape) else self.moved(x, lambda part: jnp.broadcast_to(part, shape))

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x if x.shape == tuple(shape) else self.moved(x, lambda part: part.reshape(shape))

    def reduce(self, x: Array, combine: ops.Function, axes: Iterable[int], dtype: DType) -> Array:
        """Keeps the axes, with length 1."""
        if dtype is BOOL:
            way = ops.MAXIMUM if combine is ops.OR else ops.MINIMUM
            return self.reduce(jnp.where(x, np.int32(1), np.int32(0)), way, axes, I32) > 0
        for axis in axes:
            if x.shape[axis] > 1 and combine is ops.MUL:
                x = self.pick(self.cumulate(x, combine, axis, False, dtype), axis, np.int32(x.shape[axis] - 1))
            elif x.shape[axis] > 1:
                x = self.total(x, combine, axis, dtype)
        return x

    def reduced(self, x: Array, combine: ops.Function, axes: Sequence[int], dtype: DType) -> Array:
        """Drops the axes."""
        return self.view(self.reduce(x, combine, axes, dtype), [k for k in range(len(x.shape)) if k not in axes])

    def pick(self, x: Array, axis: int, position: Array) -> Array:
        """The elements at one position of an axis, which stays with length 1. Out of range they are zero."""
        if not x.shape or x.shape[axis] == 1:
            return x
        chosen = iota(x.shape, axis) == position

        def one(part: Array) -> Array:
            if part.dtype.kind not in "biu":
                # Summing the bits keeps the sign of a zero.
                bits = lax.bitcast_convert_type(part, np.dtype(f"int{8 * part.dtype.itemsize}"))
                return lax.bitcast_convert_type(one(bits), part.dtype)
            wide = np.int64 if part.dtype.itemsize == 8 else np.int32
            terms = jnp.where(chosen, part.astype(wide), wide(0))
            return jnp.sum(terms, axis, wide, keepdims=True).astype(part.dtype)

        return self.moved(x, one)

    def scalar(self, x: Array) -> Array:
        """A value whose lengths are all 1, without them."""
        return self.view(x, ())

    def gathered(self, count: int, axis: int, piece: Callable[[Array], Array], start: Array, dtype: DType) -> Array:
        """`start`, with `piece(k)` at each position k of an axis."""

        def step(k: Array, carried: Array) -> Array:
            return self.packed(self.where(iota(start.shape, axis) == k, piece(k), self.unpacked(carried, dtype)), dtype)

        return self.unpacked(repeat(0, count, step, self.entering(self.packed(start, dtype))), dtype)
