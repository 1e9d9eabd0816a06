"""How far ahead a nest fetches, as it reads a large array once.

A processor's own prefetcher stops at every page, follows few rows at once, and rests while the nests that follow a load
compute. So each vector that is read asks for the one that will be read in its place a little later.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering.backends.native.addresses import offset_of, step_along
from lowering.backends.native.fusion import Dims, Nest, StoredValue
from lowering.ir.nodes import Node, buffer_of
from lowering.targets import Cpu

_LEAD = 1 << 13
"""Bytes that are read between a prefetch and its use, at least."""
_MOST_REUSE = 4


def is_streamed(tensor: StoredValue, cpu: Cpu) -> bool:
    return tensor.is_buffer and tensor.lane is not None and buffer_of(tensor.node).bytes > 2 * cpu.second_cache


def streamed_reads(nest: Nest, cpu: Cpu) -> list[tuple[StoredValue, Dims]]:
    """Of loads that differ only by a shift, as a stencil's do, the one that is furthest on."""
    found = {}
    for tensor, dims in nest.reads:
        is_read_once = tensor.block is nest.block and math.prod(nest.shape) <= _MOST_REUSE * math.prod(tensor.shape)
        if is_streamed(tensor, cpu) and is_read_once:
            found[tensor] = dims
    leaders = {
        (buffer_of(tensor.node), frozenset(offset_of(tensor.node).terms.items())): tensor
        for tensor in sorted(found, key=lambda tensor: offset_of(tensor.node).offset)
    }
    return [(tensor, found[tensor]) for tensor in leaders.values()]


def to_later_turn(load: Node, counters: Sequence[Node], cpu: Cpu) -> int | None:
    """The bytes to the same element some turns of the innermost loop later, if so much can wait in the cache."""
    size = math.prod(length for length in load.shape if isinstance(length, int)) * load.dtype.bytes
    advance = offset_of(load).terms.get(counters[-1]) if counters else None
    if advance is None or size > cpu.second_cache // 8:
        return None
    return advance * load.dtype.bytes * math.ceil(_LEAD / size)


def within_nest(load: Node, dims: Dims, cut: tuple[int, int] | None) -> int:
    """The bytes to the next block of a sum, whose innermost `cut` is a dimension and its side. Or along the row."""
    if cut is None or cut[0] not in dims:
        return _LEAD
    return (step_along(offset_of(load), dims.index(cut[0])) or 0) * cut[1] * load.dtype.bytes
