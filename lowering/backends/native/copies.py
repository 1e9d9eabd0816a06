"""Emits the copy of a value that has its vectors along another dimension, through squares that turn in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowering import ops
from lowering.backends.native.addresses import following_dims, shuffled_step, unproved
from lowering.backends.native.lanes import width
from lowering.backends.native.llvm import LlvmFunction, Register
from lowering.backends.native.nests import Nests
from lowering.backends.native.points import ORIGIN, Point, Position, Storage
from lowering.backends.native.versions import versioned_loads
from lowering.ir.nodes import Node
from lowering.ir.shapes import varying
from lowering.ops.access import access
from lowering.thresholds import SHORT_AXIS


def _transposed(f: LlvmFunction, rows: list[Register]) -> list[Register]:
    """The last row stands for those that a square lacks."""
    side = rows[0].lanes
    rows = rows + rows[-1:] * (side - len(rows))
    for level in reversed(range(int(math.log2(side)))):
        gap = 1 << level
        low = [side + k - gap if k & gap else k for k in range(side)]
        high = [pick + gap for pick in low]
        for k in (k for k in range(side) if not k & gap):
            pair = rows[k], rows[k + gap]
            rows[k], rows[k + gap] = f.shuffle(*pair, low), f.shuffle(*pair, high)
    return rows


def _joined_dims(load: Node, shape: Sequence[int], lane: int, across: int) -> list[int]:
    """Those that are read as one row, as all of a small matrix is."""
    dims = following_dims(load, shape, SHORT_AXIS)
    tested = (access(load)[0], *(index for index, _ in unproved(load)))
    is_whole = all(set(dims).isdisjoint(varying(own.shape)) for own in tested)
    return dims if is_whole and dims[-1:] == [lane] and across not in dims else [lane]


def copy(nests: Nests, node: Node, lane: int | None, target: Storage) -> None:
    """The value is best read along `lane`."""
    reader, shape, across = nests.reader, [int(n) for n in node.shape if isinstance(n, int)], target.lane
    is_loaded = isinstance(node.op, ops.Load) and node not in reader.stored
    if lane is None or across is None or lane == across or (is_loaded and shuffled_step(node, across, nests.cpu)):
        return nests.each(shape, across, lambda point: reader.keep(target, point, reader.read(node, point)))
    joined = _joined_dims(node, shape, lane, across) if is_loaded else [lane]
    length = math.prod(shape[d] for d in joined)
    side = min(width(length, nests.cpu), width(shape[across], nests.cpu))
    flat = [length if d == lane else 1 if d in joined else n for d, n in enumerate(shape)]

    def in_target(point: Point) -> Point:
        places = np.unravel_index(point.at[lane].offset, [shape[d] for d in joined]) if len(joined) > 1 else ()
        own = {d: ORIGIN.plus(int(k)) for d, k in zip(joined, places)}
        return point._replace(at=tuple(own.get(d, position) for d, position in enumerate(point.at)))

    def square(starts: dict[int, Position], lengths: dict[int, int]) -> None:
        points = nests.points(len(shape), starts, lengths, lane, side)

        def read() -> list[Register]:
            return [reader.splat(reader.resized(reader.read(node, own), target.element), side) for own in points]

        rows = versioned_loads(reader, node, points, read) if is_loaded else read()
        for point, row in zip(nests.points(len(shape), starts, lengths, across, side), _transposed(nests.f, rows)):
            reader.keep(target, in_target(point), row)

    def band(outer: dict[int, Position], sides: dict[int, int], _: list[Register]) -> None:
        """Each square of joined dimensions is written out, since it has its own places in the target."""
        breaks = range(side, length - side + 1, side) if len(joined) > 1 else ()
        nests.blocks(flat, [(lane, side)], lambda at, lengths, _: square(outer | at, sides | lengths), breaks=breaks)

    others = [(d, 1) for d, n in enumerate(flat) if d not in (lane, across) and n != 1]
    nests.blocks(flat, [*others, (across, side)], band)
