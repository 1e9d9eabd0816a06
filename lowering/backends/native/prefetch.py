"""Prefetching.

A processor's own prefetcher stops at every page, follows few rows at once, and rests while the nests that follow a load
compute. So the contractions of a loop fetch its next iteration's blocks into the second cache, a line at a
time: each is a *stream*.

A nest that reads a large array once has a *lead*: each vector that is read asks for the one that will be read in its
place a little later. Where an index array says which rows are read or written, no processor can guess them, so the nest
looks further on in that array. Where several passes read one block, the later ones find it in the cache. The busiest of
those fetches the next block, and the memory that the results will go to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.placement import Block
from lowering.analysis.work import elements
from lowering.backends.native.addresses import contiguous_axis, flattened, offset_of, step_along, strides_of
from lowering.backends.native.fusion import Dims, LoopNest, StoredValue
from lowering.backends.native.llvm import Register
from lowering.backends.native.points import ORIGIN, Point, Position
from lowering.backends.native.reader import Lead, Reader
from lowering.cpus import Cpu
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, buffer_of, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import Buffer
from lowering.machine import LINE, Machine
from lowering.ops.access import access, access_shape
from lowering.schedule.cost.vector_code import LEAD
from lowering.simplify.linear import Linear, coordinate_axis, linear
from lowering.thresholds import MANY_USES

_WAYS, _IN_FLIGHT = 8, 8
"""The ways of a second cache, and the misses that a core can have outstanding. Any has at least so many."""
Cursor = tuple[Register, int]
"""Where it starts, and the bytes that it moves in each step of a block."""


@dataclass(frozen=True)
class Stream:
    """The block that an access will touch in the next iteration of its loop: `rows` runs of `lines` cache lines."""

    access: Node
    buffer: Buffer
    offset: Linear
    rank: int
    axis: int
    """The dimension that counts the rows."""
    rows: int
    lines: int
    stride: int | None
    """Bytes from row to row. None if they follow one another, or come from a table, as pages do."""


def _can_run_early(node: Node) -> bool:
    return not node.effect and isinstance(node.op, ops.Elementwise | ops.Param | ops.Span | ops.View | ops.Load)


def streams(body: Block, cache: int) -> list[Stream]:
    """Those that can be fetched ahead, and will stay in the cache until they are used."""
    counter, bound, found = body.region.params[0], body.region.bound, {}
    for node in (step.node for step in body.walk() if isinstance(step.node.op, ops.Memory)):
        buffer, indices = buffer_of(node).home, access(node)[1]
        shape = joint_shape(index.shape for index in indices)
        moving = list(postorder(indices, within=lambda own: not own.free.isdisjoint(bound)))
        is_counted = bound.intersection(moving) == {counter} and all(map(_can_run_early, moving))
        # A `while` stays where it is used, so its results may not be there yet.
        is_counted = is_counted and all(not isinstance(own.op, ops.While) for own in postorder(indices))
        inner, axes = contiguous_axis(node, len(shape)), varying(shape)
        if not is_counted or inner is None or len(axes) != 2:
            continue
        offset = flattened(substitute(indices, {counter: counter + 1}), strides_of(buffer))
        axis = axes[axes[0] == inner]
        rows, run, stride = shape[axis], shape[inner] * abs(step_along(offset, inner) or 1), step_along(offset, axis)
        assert isinstance(rows, int) and isinstance(run, int)
        apart = None if stride in (None, run) else (stride or 0) * buffer.dtype.bytes
        lines = math.ceil(run * buffer.dtype.bytes / LINE)
        # Rows a power of two apart crowd into few sets. What cannot stay until it is used would only evict the rest.
        if rows * max(lines * LINE, math.gcd(apart or 1, cache // _WAYS)) <= cache:
            found[buffer, offset.node()] = Stream(node, buffer, offset, len(shape), axis, rows, lines, apart)
    return list(found.values())


def cursors(reader: Reader, stream: Stream, block: Register, blocks: int, steps: int) -> list[Cursor]:
    """A stream's share for one of a nest's `blocks`. It goes down a column of rows that lie apart, and along others."""

    def start(row: Register) -> Register:
        point = Point(tuple(Position(row) if k == stream.axis else ORIGIN for k in range(stream.rank)))
        element = f"i{stream.buffer.dtype.bits}"
        return reader.pointer(reader.pointers[stream.buffer], element, *reader.terms(stream.offset, point))

    rows, lines = stream.rows, stream.lines
    runs = math.ceil(rows * lines / steps) if stream.stride is None else lines * math.ceil(rows / steps)
    # Blocks with no share of their own repeat the last one, at a cycle a line. That must cost less than the misses.
    if blocks > runs * LINE / Machine.memory_bandwidth:
        return []
    count, found = min(math.ceil(runs / blocks), _IN_FLIGHT), []
    for k in range(count):
        run = reader.f.intrinsic("umin", reader.total(((block, count),), k), runs - 1)
        line = reader.op("mul", run, steps) if stream.stride is None else run
        row, column = reader.op("udiv", line, lines), reader.op("urem", line, lines)
        first = start(row if stream.stride is None else reader.op("mul", row, steps))
        found.append((reader.pointer(first, "i8", ((column, LINE),), 0), stream.stride or LINE))
    return found


def is_streamed(tensor: StoredValue, cpu: Cpu) -> bool:
    """An array that would fit in the cache counts too: as one of a model's many, it is not there."""
    return tensor.is_buffer and tensor.lane is not None and buffer_of(tensor.node).bytes > cpu.second_cache // 8


def _follows(load: Node, leader: Node) -> bool:
    """Whether a load reads nearly what another does, as a stencil's loads do."""
    if buffer_of(load) is not buffer_of(leader) or offset_of(load).terms != offset_of(leader).terms:
        return False
    pairs = zip(access(load)[1], access(leader)[1])
    return all(abs(linear(a).offset - linear(b).offset) < max(map(upper, a.shape), default=1) for a, b in pairs)


def _lead(node: Node, offset: Linear, distance: int) -> Lead:
    """`distance` is the bytes that the access moves until it gets there."""
    return Lead(node, offset, 1 if distance <= 2 * LEAD else 2)


def later_turn(node: Node, counters: Sequence[Node], cpu: Cpu) -> Lead | None:
    """An access's offset some turns of the innermost loop later, if so much can wait in the cache.

    For a gather or a scatter of rows, the indices of that turn are read early, with bounds checks like any others.
    """
    indices, buffer, offset = access(node)[1], buffer_of(node), offset_of(node)
    size = elements(access_shape(node)) * buffer.dtype.bytes
    if not counters or size > cpu.second_cache // 4:
        return None
    counter, turns = counters[-1], math.ceil(LEAD / size)
    if isinstance(node.op, ops.Load) and counter in offset.terms and size <= cpu.second_cache // 8:
        return _lead(node, offset + Linear(offset.terms[counter] * turns), size * turns)
    computed_again = list(postorder(indices, within=lambda own: counter in own.free or not own.types or own.rank > 0))
    is_looked_up = any(isinstance(own.op, ops.Load) and counter in own.free for own in computed_again)
    if not is_looked_up or buffer.bytes <= 2 * cpu.second_cache or not all(map(_can_run_early, computed_again)):
        return None
    return _lead(node, flattened(substitute(indices, {counter: counter + turns}), strides_of(buffer)), size * turns)


def _along_run(load: Node) -> Lead:
    return Lead(load, offset_of(load) + Linear(LEAD // 2 // load.dtype.bytes), 1)


def _has_long_runs(load: Node, counters: Sequence[Node]) -> bool:
    """Whether it reads much that lies side by side, or the next turn goes on where it ends."""
    offset, run = offset_of(load), 1
    for step, axis in sorted((step_along(offset, axis) or 0, axis) for axis in varying(load.shape)):
        run *= upper(load.shape[axis]) if step == run else 1
    return run * load.dtype.bytes >= 2 * LEAD or (bool(counters) and offset.terms.get(counters[-1]) == run)


def _next_block(load: Node, dims: Dims, cut: tuple[int, int] | None) -> Lead | None:
    """Of a nest whose innermost `cut` across rows is a dimension and its side."""
    if cut is None or cut[0] not in dims:
        return _along_run(load)
    step = step_along(offset_of(load), dims.index(cut[0]))
    return Lead(load, offset_of(load) + Linear(step * cut[1]), 2) if step else None


def _distinct(load: Node) -> int:
    """At most how many elements it reads. Windows that overlap read each several times."""
    steps = {axis: step_along(offset_of(load), axis) for axis in varying(load.shape)}
    reach = 1 + sum(abs(step or 0) * (upper(load.shape[axis]) - 1) for axis, step in steps.items())
    return elements(load.shape) if None in steps.values() else min(elements(load.shape), reach)


def _is_large_store(nest: LoopNest, counters: Sequence[Node], cpu: Cpu) -> bool:
    """And one whose place is known from the start of a turn."""
    if not isinstance(nest.node.op, ops.Store) or buffer_of(nest.node).bytes <= cpu.second_cache:
        return False
    return all(atom in counters or coordinate_axis(atom) is not None for atom in offset_of(nest.node).terms)


@dataclass(frozen=True)
class Fetcher:
    """Says what the nests of one block fetch ahead."""

    cpu: Cpu
    counters: Sequence[Node]
    """Of the open loops that have several turns, outermost first."""
    passes: Sequence[Sequence[LoopNest]]
    """The block's nests in order, by the loops that they share."""

    def of_load(
        self, nest: LoopNest, tensor: StoredValue, dims: Dims, cut: tuple[int, int] | None
    ) -> list[Lead | None]:
        load, following = tensor.node, later_turn(tensor.node, self.counters, self.cpu)
        first, *again = [own for own in self.passes if any(x in own for x, _ in tensor.readers)] or [[nest]]
        if nest.contracts:  # it reads many rows at once
            return [following or _next_block(load, dims, cut)]
        if nest in first or following is None or not again:
            return [
                _along_run(load) if _has_long_runs(load, self.counters) else following or _next_block(load, dims, cut)
            ]
        if nest not in (busiest := max(again, key=lambda own: sum(x.cost for x in own))):
            return []
        later = (x for own in self.passes[self.passes.index(busiest) + 1 :] for x in own if x.shape == load.shape)
        stores = (x.node for x in later if _is_large_store(x, self.counters, self.cpu))
        return [following, *(Lead(store, offset_of(store), 2) for store in stores)]

    def leads(self, nest: LoopNest, cut: tuple[int, int] | None) -> dict[Node, list[Lead]]:
        """What each of a nest's accesses should fetch. A read that follows one which is further on needs nothing."""
        found: dict[Node, list[Lead | None]] = {}
        streamed = [(x, dims) for x, dims in nest.reads if is_streamed(x, self.cpu) and nest.frequency <= x.frequency]
        for tensor, dims in sorted([] if nest.is_rare else streamed, key=lambda read: -offset_of(read[0].node).offset):
            is_read_once = math.prod(nest.shape) < MANY_USES * _distinct(tensor.node)
            if is_read_once and not any(_follows(tensor.node, leader) for leader in found):
                found[tensor.node] = self.of_load(nest, tensor, dims, cut)
        if isinstance(nest.node.op, ops.Store):
            found[nest.node] = [later_turn(nest.node, self.counters, self.cpu)]
        return {node: list(filter(None, own)) for node, own in found.items()}
