"""Fetches the next iteration's blocks into the second cache, a line at a time, from inside this one's contractions."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lowering.analysis.schedule import Block
from lowering.backends.native.addresses import contiguous_axis, offset_of, step_along
from lowering.backends.native.llvm import Value, constant
from lowering.backends.native.reader import ORIGIN, Point, Reader
from lowering.ir.nodes import Node
from lowering.ir.shapes import varying

_LINE = 64
_MOST_PER_STEP = 4


@dataclass(frozen=True)
class Stream:
    """The block that a load will read in the next iteration of its loop: `rows` runs of `lines` cache lines."""

    load: Node
    ahead: int
    rows: int
    lines: int
    stride: int
    """Bytes from one run to the next."""


def streams(body: Block) -> list[Stream]:
    counter, found = body.region.params[0], {}
    for node in (step.node for step in body.walk() if step.node.op in ("load", "store")):
        shape = node.shape if node.op == "load" else max((index.shape for index in node.args[1:]), key=len)
        offset = offset_of(node)
        axes = {axis: atom.shape[axis] for atom in offset.terms for axis in varying(atom.shape)}
        inner, size = contiguous_axis(node, len(shape)), node.attrs["buffer"].dtype.bytes
        moving = [atom for atom in offset.terms if not atom.free.isdisjoint(body.region.bound)]
        is_counted = len(moving) == 1 and counter in (moving[0].args if moving[0].op == "minimum" else moving)
        outer = [(axes[axis], step_along(offset, axis)) for axis in axes if axis != inner]
        if inner is None or not is_counted or len(outer) != 1 or outer[0][1] is None:
            continue
        (rows, stride), run = outer[0], axes[inner]
        assert isinstance(rows, int) and isinstance(run, int) and stride is not None
        run *= abs(step_along(offset, inner) or 1)
        rows, run = (1, rows * run) if stride == run else (rows, run)
        found[node.attrs["buffer"], offset.node()] = Stream(
            node, offset.terms[moving[0]], rows, -(-run * size // _LINE), stride * size
        )
    return list(found.values())


def cursors(reader: Reader, stream: Stream, block: Value, blocks: int, steps: int) -> list[tuple[Value, int]]:
    """The share of a stream for one of a nest's `blocks`: where each of its cursors starts, and how far it moves in
    each of the block's `steps`."""
    buffer, rank = stream.load.attrs["buffer"].home, max(arg.rank for arg in stream.load.args)
    terms, offset = reader.terms(offset_of(stream.load), Point((ORIGIN,) * rank))
    base = reader.pointer(reader.pointers[buffer], f"i{buffer.dtype.bits}", terms, offset + stream.ahead)
    runs = math.ceil(stream.lines / steps) if stream.rows == 1 else stream.lines * math.ceil(stream.rows / steps)
    count, found = min(math.ceil(runs / blocks), _MOST_PER_STEP), []
    for k in range(count):
        run = reader.f.intrinsic("umin", reader.total(((block, count),), k), constant(runs - 1))
        if stream.rows == 1:
            found.append((reader.pointer(base, "i8", ((run, steps * _LINE),), 0), _LINE))
        else:
            row, column = reader.op("udiv", run, stream.lines), reader.op("urem", run, stream.lines)
            found.append(
                (reader.pointer(base, "i8", ((row, steps * stream.stride), (column, _LINE)), 0), stream.stride)
            )
    return found


def prefetch(reader: Reader, where: Value) -> None:
    """It never faults, so it needs no bounds."""
    reader.f.call("llvm.prefetch.p0", [where, *(constant(n, "i32") for n in (0, 2, 1))])
