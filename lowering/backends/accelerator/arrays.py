"""Operations on the values of a kernel. An emitter says how it holds each dtype, and supplies what it can do directly.

Its values have a `shape`, and those of integers and booleans also Python's operators, a `dtype` and `astype`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from lowering import ops
from lowering.ir.op import Array
from lowering.ir.types import BOOL, I32, INDEX, Dim, DType
from lowering.ops.functions import neutral

Lengths = tuple[int, ...]


def collapsed(shape: Sequence[int], axes: Iterable[int]) -> Lengths:
    chosen = set(axes)
    return tuple(1 if k in chosen else n for k, n in enumerate(shape))


def squeezed(shape: Sequence[Dim]) -> Lengths:
    return cast(Lengths, tuple(length for length in shape if length != 1))


def both(a: Array | None, b: Array | None) -> Array | None:
    """The conjunction of two masks, where None is true."""
    return b if a is None else a if b is None else a & b


class Arrays(ABC):
    """An `index` is held in 32 bits unless it is `wide`."""

    @abstractmethod
    def constant(self, value: Any, dtype: DType, wide: bool = False) -> Array: ...

    @abstractmethod
    def iota(self, shape: Sequence[int], axis: int) -> Array:
        """0, 1, 2, ... along one axis of `shape`, with length 1 along the others."""

    @abstractmethod
    def is_wide(self, x: Array) -> bool: ...

    @abstractmethod
    def resized(self, index: Array, wide: bool) -> Array: ...

    @abstractmethod
    def cast(self, x: Array, source: DType, target: DType, wide: bool = True) -> Array: ...

    @abstractmethod
    def bitcast(self, x: Array, source: DType, target: DType) -> Array: ...

    @abstractmethod
    def apply(self, op: ops.Op, dtype: DType, *args: Array) -> Array:
        """An elementwise op on operands of `dtype`, all of one width."""

    @abstractmethod
    def where(self, condition: Array, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def view(self, x: Array, dims: Sequence[int | None]) -> Array: ...

    @abstractmethod
    def broadcast(self, x: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def reshape(self, x: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def pick(self, x: Array, axis: int, position: Array) -> Array:
        """The elements at one position of an axis, which stays with length 1. Out of range they are zero."""

    @abstractmethod
    def total(self, x: Array, combine: ops.Function, axis: int, dtype: DType) -> Array:
        """A sum, a product, a maximum or a minimum of numbers, which keeps the axis."""

    @abstractmethod
    def cumulate(self, x: Array, combine: ops.Function, axis: int, reverse: bool, dtype: DType) -> Array: ...

    @abstractmethod
    def dot(self, a: Array, b: Array, axes: tuple[int, int], operands: DType, exact: bool) -> Array:
        """The f32 product of two matrices, after rounding them to `operands`."""

    @abstractmethod
    def repeat(self, begin: Any, end: Any, body: Callable[[Array, Any], Any], initial: Any) -> Any:
        """A loop with a 32-bit counter, which carries a tree of values."""

    @abstractmethod
    def repeat_while(self, test: Callable[[Any], Array], body: Callable[[Any], Any], initial: Any) -> Any:
        """The test only picks one of the carried values."""

    @abstractmethod
    def branch(self, condition: Array, taken: Callable[[], Any], otherwise: Callable[[], Any]) -> Any: ...

    def packed(self, x: Array, dtype: DType) -> Array:
        """The form in which a value passes through control flow."""
        return x

    def unpacked(self, x: Array, dtype: DType) -> Array:
        return x

    def entering(self, x: Any) -> Any:
        """Packed values, as they enter a loop."""
        return x

    def number(self, value: int) -> Array:
        return self.constant(value, I32)

    def like(self, value: Any, x: Array, dtype: DType) -> Array:
        return self.constant(value, dtype, dtype is INDEX and self.is_wide(x))

    def neutral(self, combine: ops.Function, x: Array, dtype: DType) -> Array:
        return self.like(neutral(combine, I32 if dtype is INDEX and not self.is_wide(x) else dtype), x, dtype)

    def saturated(self, x: Array, source: DType, target: DType) -> Array:
        """A float as an integer between that type's limits, with 0 for NaN."""
        least, greatest = (self.constant(limit, target, wide=True) for limit in target.limits)
        low, high = map(float, target.limits)
        inside = self.where((x > low) & (x < high), x, self.constant(0, source))
        return self.where(x >= high, greatest, self.where(x <= low, least, inside.astype(least.dtype)))

    def reduce(self, x: Array, combine: ops.Function, axes: Iterable[int], dtype: DType) -> Array:
        """Keeps the axes, with length 1."""
        if dtype is BOOL:
            way = ops.MAXIMUM if combine is ops.OR else ops.MINIMUM
            return self.reduce(self.where(x, self.number(1), self.number(0)), way, axes, I32) > 0
        for axis in axes:
            if x.shape[axis] > 1:
                x = self.total(x, combine, axis, dtype)
        return x

    def sum_in_order(self, x: Array, axis: int, dtype: DType) -> Array:
        """Keeps the axis. The order of the additions depends on its length alone, and not on how `x` is laid out."""
        return self.pick(self.cumulate(x, ops.ADD, axis, False, dtype), axis, self.number(x.shape[axis] - 1))

    def summed(self, x: Array, axes: Sequence[int], dtype: DType, in_order: bool) -> Array:
        """Drops the axes."""
        for axis in (axis for axis in axes if in_order and x.shape[axis] > 1):
            x = self.sum_in_order(x, axis, dtype)
        return self.reduced(x, ops.ADD, axes, dtype)

    def reduced(self, x: Array, combine: ops.Function, axes: Sequence[int], dtype: DType) -> Array:
        """Drops the axes."""
        return self.view(self.reduce(x, combine, axes, dtype), [k for k in range(len(x.shape)) if k not in axes])

    def scalar(self, x: Array) -> Array:
        """A value whose lengths are all 1, without them."""
        return self.view(x, ())

    def gathered(self, count: int, axis: int, piece: Callable[[Array], Array], start: Array, dtype: DType) -> Array:
        """`start`, with `piece(k)` at each position k of an axis."""

        def step(k: Array, carried: Array) -> Array:
            is_here = self.iota(start.shape, axis) == k
            return self.packed(self.where(is_here, piece(k), self.unpacked(carried, dtype)), dtype)

        return self.unpacked(self.repeat(0, count, step, self.entering(self.packed(start, dtype))), dtype)
