"""Fetches the next iteration's blocks into the second cache, a line at a time, from inside this one's contractions."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.placement import Block
from lowering.backends.native.addresses import contiguous_axis, flattened, step_along
from lowering.backends.native.llvm import Register, constant
from lowering.backends.native.memory import LINE
from lowering.backends.native.reader import ORIGIN, Point, Position, Reader
from lowering.ir.nodes import Node, buffer_of, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.simplify.linear import Linear

_WAYS = 8
_MOST_PER_STEP = 8
_MOST_REPEATS = 16
"""Blocks with no share of their own repeat the last one. Past this many, that costs more than the misses would."""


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


def can_run_early(node: Node) -> bool:
    return not node.effect and isinstance(node.op, ops.Elementwise | ops.Param | ops.Span | ops.View | ops.Load)


def streams(body: Block, cache: int) -> list[Stream]:
    """Those that can be fetched ahead, and will stay in the cache until they are used."""
    counter, bound, found = body.region.params[0], body.region.bound, {}
    for node in (step.node for step in body.walk() if isinstance(step.node.op, ops.Memory)):
        buffer, indices = buffer_of(node).home, access(node)[1]
        shape = joint_shape(index.shape for index in indices)
        moving = list(postorder(indices, within=lambda own: not own.free.isdisjoint(bound)))
        is_counted = bound.intersection(moving) == {counter} and all(map(can_run_early, moving))
        # A `while` stays where it is used, so its results may not be there yet.
        is_counted = is_counted and all(not isinstance(own.op, ops.While) for own in postorder(indices))
        inner, axes = contiguous_axis(node, len(shape)), varying(shape)
        if not is_counted or inner is None or len(axes) != 2:
            continue
        offset = flattened(substitute(indices, {counter: counter + 1}), buffer.strides)
        axis = axes[axes[0] == inner]
        rows, run, stride = shape[axis], shape[inner] * abs(step_along(offset, inner) or 1), step_along(offset, axis)
        assert isinstance(rows, int) and isinstance(run, int)
        apart = None if stride in (None, run) else (stride or 0) * buffer.dtype.bytes
        lines = math.ceil(run * buffer.dtype.bytes / LINE)
        # Rows a power of two apart crowd into few sets. What cannot stay until it is used would only evict the rest.
        if rows * max(lines * LINE, math.gcd(apart or 1, cache // _WAYS)) <= cache:
            found[buffer, offset.node()] = Stream(node, buffer, offset, len(shape), axis, rows, lines, apart)
    return list(found.values())


def cursors(reader: Reader, stream: Stream, block: Register, blocks: int, steps: int) -> list[tuple[Register, int]]:
    """A stream's share for one of a nest's `blocks`: where each cursor starts, and how far it moves in each of the
    block's `steps`. It goes down a column of rows that lie apart, and along the others."""

    def start(row: Register) -> Register:
        point = Point(tuple(Position(row) if k == stream.axis else ORIGIN for k in range(stream.rank)))
        element = f"i{stream.buffer.dtype.bits}"
        return reader.pointer(reader.pointers[stream.buffer], element, *reader.terms(stream.offset, point))

    rows, lines = stream.rows, stream.lines
    runs = math.ceil(rows * lines / steps) if stream.stride is None else lines * math.ceil(rows / steps)
    if blocks > _MOST_REPEATS * runs:
        return []
    count, found = min(math.ceil(runs / blocks), _MOST_PER_STEP), []
    for k in range(count):
        run = reader.f.intrinsic("umin", reader.total(((block, count),), k), constant(runs - 1))
        line = reader.op("mul", run, steps) if stream.stride is None else run
        row, column = reader.op("udiv", line, lines), reader.op("urem", line, lines)
        first = start(row if stream.stride is None else reader.op("mul", row, steps))
        found.append((reader.pointer(first, "i8", ((column, LINE),), 0), stream.stride or LINE))
    return found
