"""Emits running sums, products and extremes: with a line in each lane, or with one line across the lanes."""

from __future__ import annotations

from lowering import ops
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.llvm import Register, constant, register_element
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
        self.first = constant(neutral(self.op.combine, self.held), register_element(self.held), self.lanes)

    def emit(self) -> None:
        shape, axis, lane = self.nest.shape, self.op.axis, self.nest.lane
        starts = (*shape[:axis], 1, *shape[axis + 1 :])
        if lane == axis:
            self.nests.each(starts, None, self.across_lanes, 1)
        else:
            self.nests.each(starts, lane, self.side_by_side, 1)

    def moved(self, start: Point, position: Position) -> Point:
        axis = self.op.axis
        return start._replace(at=(*start.at[:axis], position, *start.at[axis + 1 :]))

    def terms(self, point: Point) -> Register:
        value = self.reader.read(self.nest.node.args[0], point)
        return self.reader.splat(self.reader.resized(value, register_element(self.dtype)), self.lanes)

    def extended(self, running: Register, terms: Register, point: Point) -> Register:
        """The next running value, which is stored as well."""
        nests = self.nests
        total = nests.combine(self.op.combine, self.held, running, nests.widened(terms, self.dtype, self.held))
        self.reader.keep(self.storage, point, nests.widened(total, self.held, self.dtype))
        return total

    def side_by_side(self, start: Point) -> None:
        def step(count: Register, carried: list[Register]) -> list[Register]:
            with self.reader.nested():
                place = self.f.binary("sub", constant(self.length - 1), count) if self.op.reverse else count
                point = self.moved(start, Position(place))
                return [self.extended(carried[0], self.terms(point), point)]

        self.f.count(0, self.length, 1, [self.first], step)

    def within_vector(self, point: Point) -> Register:
        """The running values of one vector by itself. Each step doubles the lanes that a lane has taken in."""
        lanes, value = self.lanes, self.terms(point)
        unit = constant(neutral(self.op.combine, self.dtype), value.element, lanes)
        if (tail := self.reader.tail(point)) is not None:
            value = self.f.select(tail, value, unit)
        for level in range(lanes.bit_length() - 1):
            sources = (k + (1 << level) if self.op.reverse else k - (1 << level) for k in range(lanes))
            earlier = self.f.shuffle(value, unit, [k if 0 <= k < lanes else lanes for k in sources])
            value = self.nests.combine(self.op.combine, self.dtype, earlier, value)
        return value

    def across_lanes(self, start: Point) -> None:
        lanes, reverse = self.lanes, self.op.reverse
        rest = self.length % lanes
        whole = self.length - rest

        def vector(position: Position, live: int, running: Register) -> Register:
            with self.reader.nested():
                point = Point(self.moved(start, position).at, self.op.axis, lanes, live)
                total = self.extended(running, self.within_vector(point), point)
                return self.f.shuffle(total, None, [0 if reverse else lanes - 1] * lanes)

        def step(count: Register, carried: list[Register]) -> list[Register]:
            place = self.f.binary("sub", constant(whole - lanes), count) if reverse else count
            return [vector(Position(place), lanes, carried[0])]

        running = vector(Position(None, whole), rest, self.first) if rest and reverse else self.first
        (running,) = self.f.count(0, whole, lanes, [running], step)
        if rest and not reverse:
            vector(Position(None, whole), rest, running)
