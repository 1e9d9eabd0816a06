"""Emits the loops of elementwise nests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

import numpy as np

from lowering import ops
from lowering.analysis.patterns import table
from lowering.backends.native.addresses import is_woven
from lowering.backends.native.flat import flat_dims
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.lanes import width
from lowering.backends.native.llvm import Register, like
from lowering.backends.native.points import ORIGIN, Point, Position
from lowering.backends.native.reader import Reader
from lowering.backends.native.versions import versioned
from lowering.ir.nodes import Node, constant, postorder
from lowering.ir.shapes import varying
from lowering.ops.access import access
from lowering.scoping import assigned
from lowering.simplify.linear import affine, linear
from lowering.thresholds import NEAR, PIECES

Finish = Callable[[Point], None]
PieceBody = Callable[[dict[int, Position], dict[int, int], list[Register]], Sequence[Register] | None]
"""Given where a block starts in each dimension, its lengths and the carried values, it gives the next ones."""


def fields_of(shape: Sequence[int], lane: int | None) -> list[int]:
    """Short last dimensions, as a point's coordinates are. They share cache lines, so one block takes them all."""
    later = [d for d in varying(tuple(shape)) if lane is not None and d > lane]
    return later if math.prod(shape[d] for d in later) <= NEAR else []


class Nests:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.f, self.cpu = reader, reader.f, reader.cpu

    def blocks(
        self,
        shape: Sequence[int],
        cuts: Sequence[tuple[int, int]],
        body: PieceBody,
        carried: Sequence[Register] = (),
        breaks: Sequence[int] = (),
        reverse: bool = False,
    ) -> list[Register]:
        """For each (dimension, side), outermost first: a loop over the whole blocks, and then the rest.

        At each of the `breaks` one loop ends, and another begins. In `reverse`, the last block comes first.
        """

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

            def turn(starts: range, counter: Register, values: list[Register]) -> list[Register]:
                if reverse:
                    counter = self.f.binary("sub", like(counter, starts[0] + starts[-1]), counter)
                self.reader.ranges[counter] = starts
                return piece(Position(counter), side, values)

            for begin, end in list(itertools.pairwise([0, *breaks, whole, shape[dim]]))[:: -1 if reverse else 1]:
                if end - begin > side:
                    values = self.f.count(begin, end, side, values, partial(turn, range(begin, end, side)))
                elif end > begin:
                    values = piece(Position(None, begin), end - begin, values)
            return values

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
        """Small integers fill a register on their way into a sum, if their rows need no padding."""
        if nest.lane is None:
            return 1
        length, is_reduce = nest.shape[nest.lane], nest.summed is not None and not nest.contracts
        most = width(length, self.cpu, min(max(nest.widest.get(nest.lane, 32), 8), 32))
        return most if is_reduce and length % most == 0 else width(length, self.cpu)

    def breaks(self, nodes: Sequence[Node], length: int, side: int) -> list[int]:
        """The few blocks of a row at which an index begins to run in another way, as where it wraps or is clamped."""

        def is_computed(own: Node) -> bool:
            return own in nodes or (not own.regions and own not in self.reader.stored and own.rank > 0)

        if length <= side:
            return []
        computed = postorder(nodes, within=is_computed)
        indices = (index for own in computed if isinstance(own.op, ops.Access) for index in access(own)[1])
        found: set[int] = set()
        for index in (index for index in indices if not affine(index) and length in index.shape):
            if (known := table(linear(index), index.shape.index(length))) is not None and len(known) == 1:
                blocks = known[0, : length // side * side].reshape(-1, side)
                found.update(side * (1 + np.flatnonzero(np.diff(blocks - blocks[:, :1], axis=0).any(1))))
        return sorted(map(int, found)) if len(found) <= PIECES else []

    def conditions(self, mask: Node, lane: int) -> list[Node]:
        """What a mask requires of a whole row."""
        if lane not in varying(mask.shape):
            return [] if constant(mask) is True else [mask]
        parts = mask.args if mask.op is ops.AND and mask not in self.reader.stored else ()
        return [own for part in parts for own in self.conditions(part, lane)]

    @contextmanager
    def unless_left_out(self, node: Node, lane: int, row: Point) -> Iterator[None]:
        """A store skips the rows that it leaves out, and so needs no mask for them."""
        with ExitStack() as stack:
            for condition in self.conditions(access(node)[0], lane) if isinstance(node.op, ops.Store) else ():
                stack.enter_context(self.f.when(self.reader.read(condition, row)))
                stack.enter_context(self.reader.nested())
            yield

    def each(
        self,
        shape: Sequence[int],
        lane: int | None,
        finish: Finish,
        unrolled: int = 4,
        bits: int = 32,
        nest: LoopNest | None = None,
    ) -> None:
        """`nest` is the one that `finish` computes."""
        fields = fields_of(shape, lane) if unrolled > 1 else []
        cuts = [(d, 1) for d, n in enumerate(shape) if d != lane and n != 1 and d not in fields]
        if cuts and nest and not fields and (lane is None or shape[lane] <= width(shape[lane], self.cpu, bits)):
            cuts[-1] = cuts[-1][0], unrolled  # a row of one vector is too little for a turn
        lanes, unrolled = 1 if lane is None else width(shape[lane], self.cpu, bits), 1 if fields else unrolled
        along = [] if lane is None else [(lane, lanes * unrolled), *((d, shape[d]) for d in fields)]

        def row(outer: dict[int, Position], ones: dict[int, int], _: list[Register]) -> None:
            def body(starts: dict[int, Position], lengths: dict[int, int], _: list[Register]) -> None:
                points = self.points(len(shape), outer | starts, ones | lengths, lane, lanes)

                def block() -> None:
                    if nest and fields and lane is not None and is_woven(nest.node, shape, lane):
                        return self.reader.store_fields(nest.node, points)
                    for point in points:
                        finish(point)

                versioned(self.reader, [(nest, point) for point in points if nest], block)

            if nest is None or lane is None or fields or shape[lane] <= lanes:
                self.blocks(shape, along, body)
                return
            with self.unless_left_out(nest.node, lane, *self.points(len(shape), outer, ones, None, 1)):
                self.blocks(shape, along, body, breaks=self.breaks([nest.node], shape[lane], lanes * unrolled))

        self.blocks(shape, cuts, row)

    def elementwise(self, nest: LoopNest, finish: Finish) -> None:
        """Small integers fill a register, if they go from buffer to buffer: rows in scratch are padded for 32 bits."""
        stores = isinstance(nest.node.op, ops.Store) and nest.lane is not None
        vectors = (tensor for tensor, dims in nest.reads if nest.lane in dims)
        is_direct = stores and all(tensor.is_buffer and tensor.node not in self.reader.stored for tensor in vectors)
        bits = min(max(nest.widest.get(nest.lane or 0, 32), 8), 32) if is_direct else 32
        by_rows = partial(self.each, nest.shape, nest.lane, finish, nest.copies, bits, nest)
        if not is_direct or (dims := flat_dims(nest)) is None:
            return by_rows()
        reader, (rows, columns), shape = self.reader, dims, list(nest.shape)
        shape[rows], shape[columns] = 1, shape[rows] * shape[columns]
        accesses = nest.node, *(tensor.node for tensor, dims in nest.reads if columns in dims and rows in dims)
        masks = dict.fromkeys(access(node)[0] for node in accesses)
        ends = (
            Point(tuple(ORIGIN.plus(k * (d == rows)) for d in range(len(shape)))) for k in (0, nest.shape[rows] - 1)
        )
        is_whole = reduce(partial(reader.op, "and"), [reader.read(mask, end) for end in ends for mask in masks])

        def flat() -> list[Register]:
            with assigned(reader, holding=masks):
                self.each(shape, columns, finish, nest.copies, bits)
            return []

        self.f.branch(is_whole, flat, lambda: by_rows() or [])
