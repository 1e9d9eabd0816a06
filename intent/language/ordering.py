"""Sorting, and the greatest few.

Elements are compared as integer keys, with their places to break ties. That order is total, so every method below
gives the same answer, and it is stable. The values are then read at the places that were found, which is all that a
gradient passes through.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, axis_of, tensor
from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, postorder
from lowering.ir.types import BOOL, F64, I32, I64, INDEX, Dim, accumulator
from lowering.ops.dynamic import is_fixed
from lowering.ops.functions import neutral
from lowering.rewriting.slicing import fused_take
from lowering.thresholds import MOST_COUNTED

_NOWHERE = I32.limits[1]


class _Entries(NamedTuple):
    """Keys along the last axis, and the place that each came from."""

    keys: Node
    places: Node

    def precede(self, other: _Entries) -> Node:
        return (self.keys < other.keys) | (build.equal(self.keys, other.keys) & (self.places < other.places))

    def mapped(self, function: Callable[[Node], Node]) -> _Entries:
        return _Entries(function(self.keys), function(self.places))

    def where(self, condition: Node, otherwise: _Entries) -> _Entries:
        return _Entries(*(build.select(condition, a, b) for a, b in zip(self, otherwise)))

    def absent(self) -> _Entries:
        """What comes after every entry."""
        return _Entries(build.const(self.keys.dtype.limits[1], self.keys.dtype), build.const(_NOWHERE, I32))


def _keys(x: Node, descending: bool) -> Node:
    """Integers in the order of `x`. The two zeros are equal, and so are all NaNs, which are the greatest."""
    if x.dtype.is_float:
        whole = I64 if x.dtype is F64 else I32
        greatest, wide = whole.limits[1], accumulator(x.dtype)
        infinity = int(np.array(math.inf, wide.numpy).view(whole.numpy))
        bits = build.bitcast(build.cast(x, wide), whole)
        size = bits & greatest
        x = build.select(size > infinity, greatest, build.select(bits < 0, -size, size))
    elif x.dtype.is_narrow:
        x = build.cast(x, I32)
    return ~x if descending else x


def _numbers(length: Dim, rank: int, start: Dim = 0) -> Node:
    return build.cast(build.along(build.span(start, length), rank - 1, rank), I32)


def _down(x: Node) -> Node:
    """[..., n] as [..., n, 1], to be paired with another `_across`."""
    return build.unreduce(x, [x.rank])


def _across(x: Node) -> Node:
    return build.unreduce(x, [x.rank - 1])


def _count(pairs: Node, axis: int) -> Node:
    return build.reduce(build.cast(pairs, I32), ops.ADD, [pairs.rank + axis])


def _at_ranks(x: Node, ranks: Node, count: Dim) -> Node:
    """For each rank below `count`, the element of `x` that has it, or the type's greatest."""
    hit = build.equal(_across(ranks), _down(_numbers(count, x.rank)))
    return build.reduce(build.select(hit, _across(x), x.dtype.limits[1]), ops.MINIMUM, [x.rank])


def _counted(keys: Node, count: Dim) -> Node:
    """An element's rank is the number of those that precede it. The work is quadratic, but nothing is gathered."""
    entries = _Entries(keys, _numbers(keys.shape[-1], keys.rank))
    ranks = _count(entries.mapped(_across).precede(entries.mapped(_down)), -1)
    return _at_ranks(entries.places, ranks, count)


def _along_last(x: Node, places: Node, valid: Node | None = None) -> Node:
    return build.take(build.leading(x, x.rank - 1), [places], valid, inside=True)


def _bitonic(keys: Node, length: Dim) -> Node:
    """A network whose exchanges all put the lesser entry first, so those past the end can be left out."""
    own = build.coordinate(keys.shape, keys.rank - 1)

    def merge(level: Node, *carried: Node) -> Sequence[Node]:
        def exchange(step: Node, *carried: Node) -> Sequence[Node]:
            # The first step of a merge mirrors each run, and the others halve the distance.
            distance = build.index(1) << (level - step)
            partner = own ^ build.select(build.equal(step, 0), 2 * distance - 1, distance)
            partner = build.select((partner >= 0) & (partner < length), partner, own)
            mine = _Entries(*carried)
            theirs = mine.mapped(lambda x: _along_last(x, partner))
            return theirs.where(build.equal(theirs.precede(mine), own < partner), mine)

        return build.loop(0, level + 1, carried, exchange)

    levels = (upper(length) - 1).bit_length()
    return build.loop(0, levels, [keys, build.broadcast(build.cast(own, I32), keys.shape)], merge)[1]


def _sorted_places(keys: Node, count: Dim) -> Node:
    """The places of the first `count` keys in order."""
    length = keys.shape[-1]
    if not is_fixed(length) or upper(length) <= MOST_COUNTED:
        return _counted(keys, count)
    return build.branch(
        build.emit(ops.Gathers()),
        lambda: [build.take_along(_bitonic(keys, length), keys.rank - 1, build.span(0, count))],
        lambda: [_counted(keys, count)],
    )[0]


def selected(keys: Node, count: int) -> Sequence[Node]:
    """Those keys and their places, as a fold whose summary is the first `count` entries of a chunk."""
    last, ranks = keys.rank - 1, _numbers(count, keys.rank)
    absent = _Entries(keys, ranks).absent()
    empty = absent.mapped(lambda x: build.broadcast(x, (*keys.shape[:-1], count)))

    def first_of(entries: _Entries) -> _Entries:
        key = _down(build.reduce(entries.keys, ops.MINIMUM, [last]))
        places = build.select(build.equal(entries.keys, key), entries.places, _NOWHERE)
        return _Entries(key, _down(build.reduce(places, ops.MINIMUM, [last])))

    def summarize(start: Node, size: Node) -> Sequence[Node]:
        chunk = _Entries(build.take_along(keys, last, build.span(start, size)), _numbers(size, keys.rank, start))

        def pick(rank: Node, *carried: Node) -> Sequence[Node]:
            previous, found = _Entries(*carried[:2]), _Entries(*carried[2:])
            following = first_of(chunk.where(previous.precede(chunk), absent))
            return [*following, *following.where(build.equal(ranks, build.cast(rank, I32)), found)]

        first = first_of(chunk)
        return build.loop(1, count, [*first, *first.where(build.equal(ranks, 0), empty)], pick)[2:]

    def combine(*fields: Node) -> Sequence[Node]:
        earlier, later = _Entries(*fields[:2]), _Entries(*fields[2:])
        overtakes = later.mapped(_across).precede(earlier.mapped(_down))
        moved = ranks + _count(overtakes, -1), ranks + _count(~overtakes, -2)
        return [
            build.minimum(_at_ranks(a, moved[0], count), _at_ranks(b, moved[1], count)) for a, b in zip(earlier, later)
        ]

    return build.control(ops.Fold(fields=empty._fields), [build.index(keys.shape[-1]), *empty], [summarize, combine])


def _indices(places: Node, length: Dim) -> Node:
    """With bounds that the compiler can see. The length itself stands for no element."""
    return build.maximum(build.minimum(build.cast(places, INDEX), length), 0)


def _returned(indices: Node, length: Dim) -> Tensor:
    """Along a fixed length every element exists, so a read at these needs no check."""
    last = build.maximum(build.index(length) - 1, 0)
    return Tensor(build.minimum(indices, last) if is_fixed(length) else indices, weak=True)


def _gathered(x: Node, indices: Node) -> Node:
    """Read from memory where `x` comes from there, so that on a mesh the device that holds an element reads it."""
    return fused_take(_along_last(x, indices, indices < x.shape[-1]))


def _summed_at(x: Node, indices: Node) -> Node:
    """`_gathered` for a value that is too costly to hold whole: as a sum, it is computed a chunk at a time."""
    hit = build.equal(_down(build.cast(indices, I32)), _across(_numbers(x.shape[-1], x.rank)))
    terms = build.select(hit, _across(build.cast(x, accumulator(x.dtype))), 0)
    return build.cast(ops.OPAQUE(build.reduce(terms, ops.ADD, [x.rank])), x.dtype)


def _axis_last(x: Any, axis: Any) -> tuple[Node, Callable[[Node], Node]]:
    """`x` with the axis moved to the end, and the function that moves it back."""
    node = tensor(x).node
    axis = axis_of(axis, node.rank)
    if isinstance(length := node.shape[axis], int) and length >= _NOWHERE:
        fail(f"cannot order an axis of {length} elements: it must be shorter than 2^31")
    order = [*(k for k in range(node.rank) if k != axis), axis]
    return build.view(node, order), lambda y: build.view(y, map(order.index, range(node.rank)))


def _order(x: Node, descending: Any) -> Node:
    if not isinstance(descending, bool | np.bool_):
        fail(f"descending must be True or False, not {descending!r}")
    return _indices(_sorted_places(_keys(x, bool(descending)), x.shape[-1]), x.shape[-1])


def argsort(x: Any, axis: int = -1, descending: bool = False) -> Tensor:
    """The indices that sort `x` along an axis. Equal elements keep their order, and NaN is the greatest."""
    node, restored = _axis_last(x, axis)
    return _returned(restored(_order(node, descending)), node.shape[-1])


def sort(x: Any, axis: int = -1, descending: bool = False) -> Tensor:
    """`x` in the order of `argsort`."""
    node, restored = _axis_last(x, axis)
    return Tensor(restored(_gathered(node, _order(node, descending))), tensor(x).weak)


def top_k(x: Any, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """`(values, indices)` of the `k` greatest along an axis: the greatest first, and the lower index of equals."""
    node, restored = _axis_last(x, axis)
    length = node.shape[-1]
    if not isinstance(k, int | np.integer) or isinstance(k, bool):
        fail(f"k must be a Python integer, such as an I.Constexpr, not {k!r}")
    if k < 0 or (is_fixed(length) and k > upper(length)):
        fail(f"k must be from 0 to the length of the axis, but k is {k} and axis {axis} is of {tensor(x).node.type}")
    is_fold = 0 < k <= MOST_COUNTED  # the fold joins two summaries by comparing every pair
    keys = _keys(node, True)
    indices = _indices(selected(keys, int(k))[1] if is_fold else _sorted_places(keys, int(k)), length)
    is_costly = (
        is_fold and node.dtype is not BOOL and any(isinstance(own.op, ops.Contract) for own in postorder([node]))
    )
    values = (_summed_at if is_costly else _gathered)(node, indices)
    if not isinstance(length, int):
        least = ops.OPAQUE(build.const(neutral(ops.MAXIMUM, node.dtype), node.dtype))
        values = build.select(indices < length, values, least)
    return Tensor(restored(values), tensor(x).weak), _returned(restored(indices), length)
