"""Emits loop nests: elementwise ones, and transposed copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from lowering import ops
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.lanes import width
from lowering.backends.native.llvm import Register
from lowering.backends.native.reader import ORIGIN, Point, Position, Reader, Storage
from lowering.ir.nodes import Node

Finish = Callable[[Point], None]
PieceBody = Callable[[dict[int, Position], dict[int, int], list[Register]], Sequence[Register] | None]
"""Given where a block starts in each dimension, its lengths and the carried values, it gives the next ones."""


class Nests:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.f, self.cpu = reader, reader.f, reader.cpu

    def blocks(
        self, shape: Sequence[int], cuts: Sequence[tuple[int, int]], body: PieceBody, carried: Sequence[Register] = ()
    ) -> list[Register]:
        """For each (dimension, side), outermost first: a loop over the whole blocks, and then the rest."""

        def enter(
            depth: int, starts: dict[int, Position], lengths: dict[int, int], values: list[Register]
        ) -> list[Register]:
            if depth == len(cuts):
                return list(body(starts, lengths, values) or ())
            dim, side = cuts[depth]
            whole = shape[dim] // side * side

            def piece(start: Position, length: int, values: list[Register]) -> list[Register]:
                with self.reader.nested():
                    return enter(depth + 1, {**starts, dim: start}, {**lengths, dim: length}, values)

            if whole > side:
                values = self.f.count(0, whole, side, values, lambda i, own: piece(Position(i), side, own))
            elif whole:
                values = piece(ORIGIN, side, values)
            return piece(Position(None, whole), shape[dim] - whole, values) if whole < shape[dim] else values

        with self.reader.nested():
            return enter(0, {}, {}, list(carried))

    def points(
        self, rank: int, starts: dict[int, Position], lengths: dict[int, int], lane: int | None, lanes: int
    ) -> list[Point]:
        """The vectors of a block, the last of its dimensions fastest."""
        found = []
        for offsets in itertools.product(*(range(0, n, lanes if d == lane else 1) for d, n in lengths.items())):
            moved = dict(zip(lengths, offsets))
            index = tuple(starts.get(d, ORIGIN).plus(moved.get(d, 0)) for d in range(rank))
            if lane is not None and lane in lengths:
                found.append(Point(index, lane, lanes, min(lanes, lengths[lane] - moved[lane])))
            else:
                found.append(Point(index))
        return found

    def lanes(self, nest: LoopNest) -> int:
        return 1 if nest.lane is None else width(nest.shape[nest.lane], self.cpu)

    def each(self, shape: Sequence[int], lane: int | None, finish: Finish, unrolled: int = 4, bits: int = 32) -> None:
        lanes = 1 if lane is None else width(shape[lane], self.cpu, bits)
        cuts = [(d, 1) for d, n in enumerate(shape) if d != lane and n != 1]

        def body(starts: dict[int, Position], lengths: dict[int, int], _: list[Register]) -> None:
            for point in self.points(len(shape), starts, lengths, lane, lanes):
                finish(point)

        self.blocks(shape, cuts if lane is None else [*cuts, (lane, lanes * unrolled)], body)

    def elementwise(self, nest: LoopNest, finish: Finish) -> None:
        """Small integers fill a register, if they go from buffer to buffer: rows in scratch are padded for 32 bits."""
        stores = isinstance(nest.node.op, ops.Store) and nest.lane is not None
        vectors = (tensor for tensor, dims in nest.reads if nest.lane in dims)
        is_direct = stores and all(tensor.is_buffer and tensor.node not in self.reader.stored for tensor in vectors)
        bits = min(max(nest.widest.get(nest.lane or 0, 32), 8), 32) if is_direct else 32
        self.each(nest.shape, nest.lane, finish, nest.copies, bits)

    def copy(self, node: Node, lane: int | None, target: Storage) -> None:
        """Copy a value that is best read along `lane`, through square blocks that are transposed in registers."""
        reader, shape, across = self.reader, [int(n) for n in node.shape if isinstance(n, int)], target.lane
        if lane is None or across is None or lane == across:
            return self.each(shape, across, lambda point: reader.keep(target, point, reader.read(node, point)))
        side = min(width(shape[lane], self.cpu), width(shape[across], self.cpu))

        def block(starts: dict[int, Position], lengths: dict[int, int], _: list[Register]) -> None:
            points = self.points(len(shape), starts, lengths, lane, side)
            rows = [reader.splat(reader.resized(reader.read(node, point), target.element), side) for point in points]
            rows += rows[-1:] * (side - len(rows))
            for level in reversed(range(int(math.log2(side)))):
                gap = 1 << level
                low = [side + k - gap if k & gap else k for k in range(side)]
                high = [pick + gap for pick in low]
                for k in (k for k in range(side) if not k & gap):
                    pair = rows[k], rows[k + gap]
                    rows[k], rows[k + gap] = self.f.shuffle(*pair, low), self.f.shuffle(*pair, high)
            for point, row in zip(self.points(len(shape), starts, lengths, across, side), rows):
                reader.keep(target, point, row)

        others = [(d, 1) for d, n in enumerate(shape) if d not in (lane, across) and n != 1]
        self.blocks(shape, [*others, (across, side), (lane, side)], block)
