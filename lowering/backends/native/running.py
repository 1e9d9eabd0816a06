"""Emits running sums, products and extremes: with a line in each lane, or with one line across the lanes."""

from __future__ import annotations

from lowering import ops
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.llvm import Register, constant, integers, register_element
from lowering.backends.native.nests import Nests
from lowering.backends.native.reader import Point, Position, Storage
from lowering.ir.types import F32, F64, LONGEST_CHAIN
from lowering.ops.functions import neutral


class Running:
    def __init__(self, nests: Nests, nest: LoopNest, storage: Storage) -> None:
        self.nests, self.nest, self.storage = nests, nest, storage
        self.reader, self.f, self.lanes = nests.reader, nests.f, nests.lanes(nest)
        self.op, self.dtype = nest.node.op_as(ops.Cumulate), nest.node.dtype
        self.length = nest.shape[self.op.axis]
        is_long = self.op.combine is ops.ADD and self.dtype is F32 and self.length > LONGEST_CHAIN
        self.held = F64 if is_long else self.dtype
        """The type of the running value."""
        self.is_across = nest.lane == self.op.axis

    def emit(self) -> None:
        starts = [1 if d == self.op.axis else length for d, length in enumerate(self.nest.shape)]
        self.nests.each(starts, None if self.is_across else self.nest.lane, self.line, 1)

    def within_vector(self, value: Register, point: Point) -> Register:
        """The running values of one vector by itself. Each step doubles the lanes that a lane has taken in."""
        lanes, reverse = self.lanes, self.op.reverse
        if (tail := self.reader.tail(point)) is not None:
            value = self.f.select(tail, value, constant(neutral(self.op.combine, self.dtype), value.element, lanes))
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            # The later half of each group takes in the earlier half's total. To shift zeros in would take a
            # `vexpandps`, which is slow on AMD's cores.
            is_later = [int(bool(k & half) != reverse) for k in range(lanes)]
            ends = [k - k % (2 * half) + half - (not reverse) if is_later[k] else k for k in range(lanes)]
            both = self.reader.combine(self.op.combine, self.dtype, value, self.f.shuffle(value, None, ends))
            value = both if self.op.combine.picks else self.f.select(integers(is_later, "i1"), both, value)
        return value

    def extended(self, running: Register, point: Point) -> Register:
        """Stores the running values at a point, and gives what the next point starts from."""
        reader = self.reader
        terms = reader.resized(reader.read(self.nest.node.args[0], point), register_element(self.dtype))
        terms = reader.splat(terms, self.lanes)
        terms = self.within_vector(terms, point) if self.is_across else terms
        terms = reader.widened(terms, self.dtype, self.held)
        total = reader.combine(self.op.combine, self.held, terms, running)
        reader.keep(self.storage, point, reader.widened(total, self.held, self.dtype))
        if not self.is_across:
            return total
        # The last lane of `total`, but the next vector need not wait for a shuffle.
        last = self.f.shuffle(terms, None, [0 if self.op.reverse else self.lanes - 1] * self.lanes)
        return reader.combine(self.op.combine, self.held, last, running)

    def line(self, start: Point) -> None:
        axis, reverse, side = self.op.axis, self.op.reverse, self.lanes if self.is_across else 1
        rest = self.length % side
        whole = self.length - rest

        def piece(position: Position, live: int, running: Register) -> Register:
            at = (*start.at[:axis], position, *start.at[axis + 1 :])
            with self.reader.nested():
                return self.extended(running, Point(at, axis, side, live) if self.is_across else start._replace(at=at))

        def step(count: Register, carried: list[Register]) -> list[Register]:
            place = self.f.binary("sub", constant(whole - side), count) if reverse else count
            return [piece(Position(place), side, carried[0])]

        running = constant(neutral(self.op.combine, self.held), register_element(self.held), self.lanes)
        running = piece(Position(None, whole), rest, running) if rest and reverse else running
        (running,) = self.f.count(0, whole, side, [running], step)
        if rest and not reverse:
            piece(Position(None, whole), rest, running)
