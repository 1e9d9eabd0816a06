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
    def __init__(self, nests: Nests, nest: LoopNest) -> None:
        self.nests, self.nest = nests, nest
        self.reader, self.f, self.lanes = nests.reader, nests.f, nests.lanes(nest)
        self.op, self.dtype = nest.node.op_as(ops.Cumulate), nest.node.dtype
        self.length = nest.shape[self.op.axis]
        is_long = self.op.combine is ops.ADD and self.dtype is F32 and self.length > LONGEST_CHAIN
        self.held = F64 if is_long else self.dtype
        """The type of the running value."""
        lanes = 1 if is_long and nest.lane == self.op.axis else self.lanes
        self.unit = constant(neutral(self.op.combine, self.held), register_element(self.held), lanes)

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

    def across(self, running: Register, point: Point) -> tuple[Register, Register]:
        """The values of one vector along a line, and what the next starts from. That need not wait for these."""
        reader, own = self.reader, self.within_vector(self.terms(point), point)
        earlier = reader.splat(reader.widened(running, self.held, self.dtype), self.lanes)
        last = self.f.shuffle(own, None, [0 if self.op.reverse else self.lanes - 1] * running.lanes)
        following = reader.combine(self.op.combine, self.held, reader.widened(last, self.dtype, self.held), running)
        return reader.combine(self.op.combine, self.dtype, own, earlier), following

    def down(self, storage: Storage) -> None:
        """Stores all the values, with a line in each lane."""
        reader, axis = self.reader, self.op.axis

        def lines(start: Point) -> None:
            def step(at: dict[int, Position], _: dict[int, int], running: list[Register]) -> list[Register]:
                point = start._replace(at=(*start.at[:axis], at[axis], *start.at[axis + 1 :]))
                terms = reader.widened(self.terms(point), self.dtype, self.held)
                total = reader.combine(self.op.combine, self.held, terms, running[0])
                reader.keep(storage, point, reader.widened(total, self.held, self.dtype))
                return [total]

            self.nests.blocks(self.nest.shape, [(axis, 1)], step, [self.unit], reverse=self.op.reverse)

        starts = [1 if d == axis else length for d, length in enumerate(self.nest.shape)]
        self.nests.each(starts, self.nest.lane, lines, 1)
