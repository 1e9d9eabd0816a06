"""Sorting, and the greatest few.

Elements are compared as integer keys, with their places to break ties. That order is total, so every method below
gives the same answer, and it is stable. The values are then read at the places that were found, which is all that a
gradient passes through.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from intent.importing.indexing import with_derivative_of
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor, axis_of, tensor
from lowering import build, ops
from lowering.analysis.work import estimate
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, postorder
from lowering.ir.types import BOOL, I32, Dim, accumulator
from lowering.ops.dynamic import is_fixed
from lowering.ops.functions import neutral
from lowering.rewriting.keys import as_indices, gathered, keys_of
from lowering.rewriting.ranks import NOWHERE, Entries, across, counted, down, merged, numbers, picked
from lowering.thresholds import LONG_AXIS, MOST_COUNTED


def _sorted_places(keys: Node, count: Dim) -> Node:
    """The places of the first `count` keys in order."""
    length, last = keys.shape[-1], keys.rank - 1
    if upper(length) <= MOST_COUNTED and not (isinstance(length, int) and count == length > 1):
        return counted(keys, count)
    places = build.emit(ops.Argsort(), keys)
    if count == length:
        return places
    ranks = build.along(build.span(0, count), last, keys.rank)
    first = build.take(build.leading(places, last), [ranks], ranks < length, inside=True)
    return build.select(ranks < length, first, NOWHERE)


def selected(keys: Node, count: int) -> Sequence[Node]:
    """Those keys and their places, as a fold whose summary is the first `count` entries of a chunk.

    Along a long axis few entries are ever among the first, and a back end can pass over the rest if it is told.
    """
    is_rare = count > 1 and estimate(keys.shape[-1]) > LONG_AXIS
    absent = Entries(keys, numbers(count, keys.rank)).absent()
    empty = absent.mapped(lambda x: build.broadcast(x, (*keys.shape[:-1], count)))

    def least(*entries: Node, merges: bool = False) -> Sequence[Node]:
        return [build.emit(ops.Least(places, merges), *entries) for places in (False, True)]

    def summarize(start: Node, size: Node) -> Sequence[Node]:
        chunk = Entries(build.take_along(keys, keys.rank - 1, build.span(start, size)), numbers(size, keys.rank, start))
        return least(*empty, *chunk) if is_rare else picked(empty, chunk)

    def combine(*fields: Node) -> Sequence[Node]:
        return least(*fields, merges=True) if is_rare else merged(Entries(*fields[:2]), Entries(*fields[2:]))

    return build.control(ops.Fold(fields=empty._fields), [build.index(keys.shape[-1]), *empty], [summarize, combine])


def _returned(indices: Node, length: Dim) -> Tensor:
    """Along a fixed length every element exists, so a read at these needs no check."""
    last = build.maximum(build.index(length) - 1, 0)
    return Tensor(build.minimum(indices, last) if is_fixed(length) else indices, weak=True)


def _of_keys(keys: Node, x: Node, indices: Node) -> Node:
    """`gathered` for a value that is too costly to hold whole, from its descending keys there."""
    keys = ~keys
    if x.dtype.kind == "unsigned" and not x.dtype.is_narrow:
        return build.bitcast(keys ^ keys.dtype.limits[0], x.dtype)
    if not x.dtype.is_float:
        return build.cast(keys, x.dtype)
    bits = build.select(keys < 0, -keys ^ keys.dtype.limits[0], keys)
    # Only a derivative computes this sum, and it does so a chunk at a time.
    hit = build.equal(down(build.cast(indices, I32)), across(numbers(x.shape[-1], x.rank)))
    terms = build.select(hit, across(build.cast(x, accumulator(x.dtype))), 0)
    summed = ops.OPAQUE(build.reduce(terms, ops.ADD, [x.rank]))
    return build.cast(with_derivative_of(summed, build.bitcast(bits, summed.dtype)), x.dtype)


def _axis_last(x: Any, axis: Any) -> tuple[Node, Callable[[Node], Node]]:
    """`x` with the axis moved to the end, and the function that moves it back."""
    node = tensor(x).node
    axis = axis_of(axis, node.rank)
    if isinstance(length := node.shape[axis], int) and length >= NOWHERE:
        fail(f"cannot order an axis of {length} elements: it must be shorter than 2^31")
    order = [*(k for k in range(node.rank) if k != axis), axis]
    return build.view(node, order), lambda y: build.view(y, map(order.index, range(node.rank)))


def _order(x: Node, descending: Any) -> Node:
    if not isinstance(descending, bool | np.bool_):
        fail(f"descending must be True or False, not {descending!r}")
    return as_indices(_sorted_places(keys_of(x, bool(descending)), x.shape[-1]), x.shape[-1])


def argsort(x: Any, axis: int = -1, descending: bool = False) -> Tensor:
    """The indices that sort `x` along an axis. Equal elements keep their order, and NaN is the greatest."""
    node, restored = _axis_last(x, axis)
    return _returned(restored(_order(node, descending)), node.shape[-1])


def sort(x: Any, axis: int = -1, descending: bool = False) -> Tensor:
    """`x` in the order of `argsort`."""
    node, restored = _axis_last(x, axis)
    return Tensor(restored(gathered(node, _order(node, descending))), tensor(x).weak)


def top_k(x: Any, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """`(values, indices)` of the `k` greatest along an axis: the greatest first, and the lower index of equals."""
    node, restored = _axis_last(x, axis)
    length = node.shape[-1]
    if not isinstance(k, int | np.integer) or isinstance(k, bool):
        fail(f"k must be a Python integer, such as an I.Constexpr, not {k!r}")
    if k < 0 or (is_fixed(length) and k > upper(length)):
        fail(f"k must be from 0 to the length of the axis, but k is {k} and axis {axis} is of {tensor(x).node.type}")
    is_fold = 0 < k <= MOST_COUNTED  # the fold joins two summaries by comparing every pair
    keys = keys_of(node, True)
    first, places = selected(keys, int(k)) if is_fold else (keys, _sorted_places(keys, int(k)))
    indices = as_indices(places, length)
    is_costly = is_fold and any(isinstance(own.op, ops.Contract) for own in postorder([node]))
    values = _of_keys(first, node, indices) if is_costly and node.dtype is not BOOL else gathered(node, indices)
    if not isinstance(length, int):
        least = ops.OPAQUE(build.const(neutral(ops.MAXIMUM, node.dtype), node.dtype))
        values = build.select(indices < length, values, least)
    return Tensor(restored(values), tensor(x).weak), _returned(restored(indices), length)
