"""How far ahead a nest fetches, as it reads a large array once.

A processor's own prefetcher stops at every page, follows few rows at once, and rests while the nests that follow a load
compute. So each vector that is read asks for the one that will be read in its place a little later.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering.backends.native.addresses import offset_of, step_along
from lowering.backends.native.fusion import Dims, Nest, StoredValue
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, buffer_of
from lowering.ops.access import access
from lowering.simplify.linear import linear
from lowering.targets import Cpu

_LEAD = 1 << 13
"""Bytes that are read between a prefetch and its use, at least."""
_MOST_REUSE = 4


def is_streamed(tensor: StoredValue, cpu: Cpu) -> bool:
    return tensor.is_buffer and tensor.lane is not None and buffer_of(tensor.node).bytes > 2 * cpu.second_cache


def _follows(load: Node, leader: Node) -> bool:
    """Whether a load reads nearly what another does, as a stencil's loads do."""
    if buffer_of(load) is not buffer_of(leader) or offset_of(load).terms != offset_of(leader).terms:
        return False
    pairs = zip(access(load)[1], access(leader)[1])
    return all(abs(linear(a).offset - linear(b).offset) < max(map(upper, a.shape), default=1) for a, b in pairs)


def streamed_reads(nest: Nest, cpu: Cpu) -> list[tuple[StoredValue, Dims]]:
    """Without those that follow one which is further on."""
    leaders: list[tuple[StoredValue, Dims]] = []
    streamed = [read for read in nest.reads if is_streamed(read[0], cpu) and read[0].block is nest.block]
    for tensor, dims in sorted(streamed, key=lambda read: -offset_of(read[0].node).offset):
        is_read_once = math.prod(nest.shape) <= _MOST_REUSE * math.prod(tensor.shape)
        if is_read_once and not any(_follows(tensor.node, leader.node) for leader, _ in leaders):
            leaders.append((tensor, dims))
    return leaders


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
