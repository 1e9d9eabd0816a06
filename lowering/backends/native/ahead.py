"""How far ahead a nest fetches, as it reads a large array once.

A processor's own prefetcher stops at every page, follows few rows at once, and rests while the nests that follow a load
compute. So each vector that is read asks for the one that will be read in its place a little later. Where an index
array says which rows are read or written, no processor can guess them, so the nest looks further on in that array.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import ops
from lowering.backends.native.addresses import flattened, offset_of, step_along
from lowering.backends.native.fusion import Dims, LoopNest, StoredValue
from lowering.backends.native.prefetch import can_run_early
from lowering.backends.native.reader import Lead
from lowering.cpus import Cpu
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, buffer_of, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.types import Buffer
from lowering.ops.access import access, access_shape
from lowering.simplify.linear import Linear, linear

_LEAD = 1 << 13
"""Bytes that are read between a prefetch and its use, at least."""
_MOST_REUSE = 4


def _is_large(buffer: Buffer, cpu: Cpu) -> bool:
    return buffer.bytes > 2 * cpu.second_cache


def is_streamed(tensor: StoredValue, cpu: Cpu) -> bool:
    """An array that would fit in the cache counts too: as one of a model's many, it is not there."""
    return tensor.is_buffer and tensor.lane is not None and buffer_of(tensor.node).bytes > cpu.second_cache // 8


def _follows(load: Node, leader: Node) -> bool:
    """Whether a load reads nearly what another does, as a stencil's loads do."""
    if buffer_of(load) is not buffer_of(leader) or offset_of(load).terms != offset_of(leader).terms:
        return False
    pairs = zip(access(load)[1], access(leader)[1])
    return all(abs(linear(a).offset - linear(b).offset) < max(map(upper, a.shape), default=1) for a, b in pairs)


def streamed_reads(nest: LoopNest, cpu: Cpu) -> list[tuple[StoredValue, Dims]]:
    """Without those that follow one which is further on."""
    leaders: list[tuple[StoredValue, Dims]] = []
    streamed = [read for read in nest.reads if is_streamed(read[0], cpu) and read[0].block is nest.block]
    for tensor, dims in sorted(streamed, key=lambda read: -offset_of(read[0].node).offset):
        is_read_once = math.prod(nest.shape) <= _MOST_REUSE * math.prod(tensor.shape)
        if is_read_once and not any(_follows(tensor.node, leader.node) for leader, _ in leaders):
            leaders.append((tensor, dims))
    return leaders


def _bytes(access_node: Node) -> int:
    lengths = (length for length in access_shape(access_node) if isinstance(length, int))
    return math.prod(lengths) * buffer_of(access_node).dtype.bytes


def _to_later_turn(load: Node, counters: Sequence[Node], cpu: Cpu) -> int | None:
    """The bytes to the same element some turns of the innermost loop later, if so much can wait in the cache."""
    size = _bytes(load)
    advance = offset_of(load).terms.get(counters[-1]) if counters else None
    if advance is None or size > cpu.second_cache // 8:
        return None
    return advance * load.dtype.bytes * math.ceil(_LEAD / size)


def _later_rows(access_node: Node, counters: Sequence[Node], cpu: Cpu) -> Linear | None:
    """For a gather or a scatter of rows, its offset some turns of the innermost loop later. The indices of that turn
    are read early, with bounds checks like any others."""
    indices, buffer, size = access(access_node)[1], buffer_of(access_node), _bytes(access_node)
    if not counters or not _is_large(buffer, cpu) or size > cpu.second_cache // 4:
        return None
    counter = counters[-1]
    computed_again = list(postorder(indices, within=lambda own: own.rank > 0 or counter in own.free))
    is_looked_up = any(isinstance(node.op, ops.Load) and counter in node.free for node in computed_again)
    if not is_looked_up or not all(map(can_run_early, computed_again)):
        return None
    return flattened(substitute(indices, {counter: counter + math.ceil(_LEAD / size)}), buffer.strides)


def later_turn(load: Node, counters: Sequence[Node], cpu: Cpu) -> Lead | None:
    return _to_later_turn(load, counters, cpu) or _later_rows(load, counters, cpu)


def _within_nest(load: Node, dims: Dims, cut: tuple[int, int] | None) -> int:
    """The bytes to the next block of a sum, whose innermost `cut` is a dimension and its side. Or along the row."""
    if cut is None or cut[0] not in dims:
        return _LEAD
    return (step_along(offset_of(load), dims.index(cut[0])) or 0) * cut[1] * load.dtype.bytes


def leads(nest: LoopNest, counters: Sequence[Node], cut: tuple[int, int] | None, cpu: Cpu) -> dict[Node, Lead | None]:
    """What each of a nest's accesses should fetch."""
    found: dict[Node, Lead | None] = {}
    for tensor, dims in streamed_reads(nest, cpu):
        found[tensor.node] = later_turn(tensor.node, counters, cpu) or _within_nest(tensor.node, dims, cut)
    if isinstance(nest.node.op, ops.Store):
        found[nest.node] = _later_rows(nest.node, counters, cpu)
    return found
