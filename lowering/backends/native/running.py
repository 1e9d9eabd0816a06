"""Emits running sums, products and extremes: with a line in each lane, or with one line across the lanes."""

from __future__ import annotations

from lowering import build, ops
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.llvm import Register, Variable, constant, integers, register_element
from lowering.backends.native.nests import Nests
from lowering.backends.native.points import Allocate, Point, Position, Storage
from lowering.ir.shapes import varying
from lowering.ir.types import F32, F64, LONGEST_CHAIN, Type
from lowering.ops.functions import neutral


class Running:
    def __init__(self, nests: Nests, nest: LoopNest, allocate: Allocate) -> None:
        self.nests, self.nest = nests, nest
        self.reader, self.f, self.lanes = nests.reader, nests.f, nests.lanes(nest)
        self.op, self.dtype = nest.node.op_as(ops.Cumulate), nest.node.dtype
        self.length = nest.shape[self.op.axis]
        is_long = self.op.combine is ops.ADD and self.dtype is F32 and self.length > LONGEST_CHAIN
        self.held = F64 if is_long else self.dtype
        """The type of the running value."""
        self.lines: dict[Point, Variable] = {}
        """If a line runs across the lanes: what each open one has reached."""
        self.before: Storage | None = None
        """If not: what all of them have."""
        if nest.lane != self.op.axis:
            ends = tuple(1 if d == self.op.axis else length for d, length in enumerate(nest.shape))
            self.before = before = allocate(build.param(Type(self.held, ends)), nest.lane)
            nests.each(ends, nest.lane, lambda point: self.reader.keep(before, point, self.unit(point.lanes)))

    def unit(self, lanes: int) -> Register:
        return constant(neutral(self.op.combine, self.held), register_element(self.held), lanes)

    def terms(self, point: Point) -> Register:
        value = self.reader.read(self.nest.node.args[0], point)
        return self.reader.splat(self.reader.resized(value, register_element(self.dtype)), self.lanes)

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

    def advance(self, point: Point) -> Register:
        """The running values at a point, which follows the last one of its lines."""
        return self.across(point) if self.before is None else self.down(point, self.before)

    def across(self, point: Point) -> Register:
        """What the next vector starts from need not wait for this one's values."""
        reader, own = self.reader, self.within_vector(self.terms(point), point)
        if point.row() not in self.lines:
            self.lines[point.row()] = self.f.variable(self.unit(1 if self.held is not self.dtype else self.lanes))
        running = (line := self.lines[point.row()]).get()
        earlier = reader.splat(reader.widened(running, self.held, self.dtype), self.lanes)
        last = self.f.shuffle(own, None, [0 if self.op.reverse else self.lanes - 1] * running.lanes)
        line.set(reader.combine(self.op.combine, self.held, reader.widened(last, self.dtype, self.held), running))
        return reader.combine(self.op.combine, self.dtype, own, earlier)

    def end_lines(self) -> None:
        while self.lines:
            self.lines.popitem()[1].take()

    def down(self, point: Point, before: Storage) -> Register:
        reader = self.reader
        terms = reader.widened(self.terms(point), self.dtype, self.held)
        total = reader.combine(self.op.combine, self.held, terms, reader.fetch(before, point))
        reader.keep(before, point, total)
        return reader.widened(total, self.held, self.dtype)

    def alone(self, storage: Storage) -> None:
        """Stores all the values of a nest that has no lanes, or whose lines have one element."""
        reader, nest = self.reader, self.nest

        def element(at: dict[int, Position], lengths: dict[int, int], _: list[Register]) -> None:
            for point in self.nests.points(len(nest.shape), at, lengths, nest.lane, self.lanes):
                reader.keep(storage, point, self.advance(point))

        cuts = [(d, self.lanes if d == nest.lane else 1) for d in varying(nest.shape)]
        self.nests.blocks(nest.shape, cuts, element, reverse=self.op.reverse)
