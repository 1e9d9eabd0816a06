"""Reductions, arg-reductions and cumulative operations."""

from __future__ import annotations

import math
from typing import Any

from intent.language.regions import UserFunction, reduce_monoid
from intent.tracing.scopes import fail
from intent.tracing.tensor import DTypeLike, Tensor, as_dtype, as_float, axis_of, tensor
from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node
from lowering.ir.types import BOOL, I32, DType, Type, accumulator
from lowering.ops.dynamic import is_fixed
from lowering.ops.functions import neutral
from lowering.thresholds import CACHED

Axes = int | tuple[int, ...] | None


def axes_of(axis: Axes, rank: int) -> list[int]:
    axes = range(rank) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    found = sorted(axis_of(own, rank) for own in axes)
    return found if len(set(found)) == len(found) else fail(f"an axis repeats in {axis}")


def _widened(x: Any, combine: ops.Function, acc_dtype: DTypeLike) -> tuple[Node, DType]:
    """The operand in the type that accumulates it, and the result's type."""
    node = tensor(x).node
    if combine in (ops.OR, ops.AND):
        return build.cast(node, BOOL), BOOL
    if acc_dtype is not None:
        dtype = as_dtype(acc_dtype)
    else:
        dtype = (
            (I32 if node.dtype is BOOL else accumulator(node.dtype)) if combine in (ops.ADD, ops.MUL) else node.dtype
        )
    return build.cast(node, I32 if dtype is BOOL else accumulator(dtype)), dtype


def _reduction(combine: ops.Function, doc: str) -> Any:
    def reduction(x: Any, axis: Axes = None, acc_dtype: DTypeLike = None, keepdims: bool = False) -> Tensor:
        node, dtype = _widened(x, combine, acc_dtype)
        axes = axes_of(axis, node.rank)
        if combine in (ops.MAXIMUM, ops.MINIMUM) and dtype.is_integer:
            node = build.cast(node, dtype)  # an empty axis must give this type's limit
        result = build.cast(build.reduce(node, combine, axes), dtype)
        return Tensor(build.unreduce(result, axes) if keepdims else result)

    reduction.__doc__ = doc
    return staticmethod(reduction)


class _Reductions:
    """Combines the elements along `axis`, in order. `combine` must be associative, with `identity` as its identity.

    The common reductions have names, such as `I.reduce.sum`. For them an `axis` of None means all axes.
    """

    def __call__(self, x: Any, axis: Axes, identity: Any, combine: UserFunction) -> Any:
        return reduce_monoid(x, axis, identity, combine)

    @staticmethod
    def mean(x: Any, axis: Axes = None, acc_dtype: DTypeLike = None, keepdims: bool = False) -> Tensor:
        """The sum over the count, in at least f32."""
        x = tensor(x)
        total = reduce.sum(x, axis, acc_dtype or accumulator(as_float(x.dtype)), keepdims)
        return total / math.prod(x.shape[own] for own in axes_of(axis, x.ndim))

    sum = _reduction(ops.ADD, "The sum; of 16-bit floats in f32, and of 8-bit integers and booleans in i32.")
    prod = _reduction(ops.MUL, "The product, accumulated like a sum.")
    max = _reduction(ops.MAXIMUM, "The greatest element, or NaN if there is one; the type's least value if empty.")
    min = _reduction(ops.MINIMUM, "The least element, or NaN if there is one; the type's greatest value if empty.")
    any = _reduction(ops.OR, "Whether some element is true.")
    all = _reduction(ops.AND, "Whether every element is true.")


reduce = _Reductions()


def _first_place(x: Tensor, axis: int, best: UserFunction, places: Node, nowhere: Node) -> Node:
    """The least of the `places` along an axis that hold its extreme."""
    top = best(x, axis, keepdims=True)
    hit = (x == top) | (x != x) if x.dtype.is_float else x == top
    return build.reduce(build.select(hit.node, places, nowhere), ops.MINIMUM, [axis])


def _in_one_pass(x: Tensor, axis: int, best: UserFunction) -> Node:
    """The first extreme's place, as a fold, so that a long axis is read once."""
    node, length = ops.STOP_GRADIENT(x.node), build.index(x.node.shape[axis])
    shape, is_greatest = (*node.shape[:axis], *node.shape[axis + 1 :]), best is reduce.max

    def summarize(start: Node, size: Node) -> list[Node]:
        chunk, places = Tensor(build.take_along(node, axis, build.span(start, size))), build.span(start, size)
        return [best(chunk, axis).node, _first_place(chunk, axis, best, build.along(places, axis, node.rank), length)]

    def combine(top: Node, place: Node, later: Node, later_place: Node) -> list[Node]:
        beats = later > top if is_greatest else later < top
        wins = beats | (build.equal(top, top) & ~build.equal(later, later)) | build.equal(place, length)
        return [build.select(wins, later, top), build.select(wins, later_place, place)]

    worst = build.full(Type(node.dtype, shape), node.dtype.limits[not is_greatest])
    fold = ops.Fold(fields=("extreme", "place"), role=ops.Role.SUM)
    return build.control(fold, [length, worst, build.broadcast(length, shape)], [summarize, combine])[1]


def _arg_reduce(x: Any, axis: int, best: UserFunction, keepdims: bool) -> tuple[Tensor, Tensor]:
    x = tensor(x)
    axis = axis_of(axis, x.ndim)
    shape, length = x.node.shape, build.index(x.node.shape[axis])
    if is_fixed(shape[axis]) and 2 * upper(length) > CACHED and x.dtype is not BOOL:
        first = build.maximum(_in_one_pass(x, axis, best), 0)
    else:
        first = _first_place(x, axis, best, build.coordinate(shape, axis), length)
    first = build.minimum(first, build.maximum(length - 1, 0) if is_fixed(shape[axis]) else length)
    # The indices are weak, so that they can be stored as any integer type.
    return best(x, axis, keepdims=keepdims), Tensor(build.unreduce(first, [axis]) if keepdims else first, weak=True)


class _ArgReduce:
    """The first extreme element along an axis, and its place. NaN counts as the most extreme."""

    @staticmethod
    def max(x: Any, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
        """`(values, indices)` of the first greatest element along an axis."""
        return _arg_reduce(x, axis, reduce.max, keepdims)

    @staticmethod
    def min(x: Any, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
        """`(values, indices)` of the first least element along an axis."""
        return _arg_reduce(x, axis, reduce.min, keepdims)


arg_reduce = _ArgReduce()


def argmax(x: Any, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element along an axis, or of the first NaN."""
    return arg_reduce.max(x, axis, keepdims)[1]


def argmin(x: Any, axis: int = -1, keepdims: bool = False) -> Tensor:
    """The index of the first least element along an axis, or of the first NaN."""
    return arg_reduce.min(x, axis, keepdims)[1]


def _cumulative(combine: ops.Function, doc: str) -> UserFunction:
    def cumulative(
        x: Any, axis: int = -1, inclusive: bool = True, reverse: bool = False, acc_dtype: DTypeLike = None
    ) -> Tensor:
        x = tensor(x)
        keeps_type = x.dtype.is_float or combine in (ops.MAXIMUM, ops.MINIMUM)
        node, dtype = _widened(x, combine, acc_dtype or (x.dtype if keeps_type else None))
        axis = axis_of(axis, node.rank)
        if not inclusive:
            length = node.shape[axis]
            places = build.along(build.span(1 if reverse else -1, length), axis, node.rank)
            valid = places < length if reverse else places >= 0
            shifted = build.take(build.leading(node, axis), [places], valid)
            unit = build.cast(build.const(neutral(combine, dtype), dtype), node.dtype)
            node = build.select(valid, shifted, ops.OPAQUE(unit))
        node = build.cumulate(node, combine, axis, bool(reverse))
        return Tensor(build.cast(node, dtype))

    cumulative.__doc__ = doc
    return cumulative


cumsum = _cumulative(ops.ADD, "Running sums. Unless `inclusive`, each element is left out of its own sum.")
cumprod = _cumulative(ops.MUL, "Running products, with the arguments of `cumsum`.")
cummax = _cumulative(ops.MAXIMUM, "Running maxima, with the arguments of `cumsum`.")
cummin = _cumulative(ops.MINIMUM, "Running minima, with the arguments of `cumsum`.")
