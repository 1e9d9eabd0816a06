"""Emits one vector of a load or a store: its address, its masks, and what it fetches ahead."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from lowering import build, ops
from lowering.analysis.patterns import moving, rises_by_at_most_one, table
from lowering.backends.native import arithmetic
from lowering.backends.native.addresses import (
    field_of,
    flattened,
    masks_cheaply,
    offset_of,
    step_along,
    unproved,
)
from lowering.backends.native.llvm import LlvmFunction, Register, constant, integers, memory_element, register_element
from lowering.backends.native.lookups import looked_up
from lowering.backends.native.memory import NOWHERE, Shuffled, VectorAddress, woven
from lowering.backends.native.points import Point, scaled
from lowering.backends.native.values import Values
from lowering.cpus import Cpu
from lowering.ir.intervals import fits_32_bits, upper
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.nodes import constant as number_of
from lowering.ir.types import BF16, BOOL, F16, F32, Buffer, Dim, DType
from lowering.machine import LINE
from lowering.ops.access import access, written
from lowering.scoping import assigned
from lowering.simplify.linear import Linear, linear
from lowering.thresholds import NEAR, PIECES

Address: TypeAlias = VectorAddress | Shuffled


class Lead(NamedTuple):
    """An element that is asked for in advance, for an access, and the level of the cache that it waits in."""

    access: Node
    offset: Linear
    cache: int


class Reader(Values):
    def __init__(self, f: LlvmFunction, cpu: Cpu, pointers: dict[Buffer, Register]) -> None:
        super().__init__(f, cpu)
        self.pointers = pointers
        self.ahead: dict[Node, list[Lead]] = {}
        """The accesses that prefetch in the present nest."""
        self.ranges: dict[Register, range] = {}
        """The values that the counters of nests take."""
        self.inside: set[tuple[Node, Point]] = set()
        """The accesses that a test has found to be within bounds."""
        self.holding: Collection[Node] = ()
        """The masks that one has found to leave nothing out."""
        self.is_careful = False
        """Whether such a test has failed. Masks then do all the rest."""

    def tail(self, point: Point) -> Register | None:
        return None if point.live == point.lanes else integers([int(k < point.live) for k in range(point.lanes)], "i1")

    def both(self, a: Register | None, b: Register | None) -> Register | None:
        return b if a is None else a if b is None else self.op("and", a, b)

    def within(
        self, memory: VectorAddress, mask: Register | None, point: Point
    ) -> tuple[VectorAddress, Register | None]:
        """An access with its whole mask. If that is empty it goes nowhere, since an unmapped page would be slow."""
        tail = self.tail(point)
        if mask is None or memory.where.lanes > 1 or (mask.lanes > 1 and not self.is_careful):
            return memory, self.both(mask, tail)
        memory = replace(memory, where=self.f.select(self.f.any(mask), memory.where, NOWHERE))
        return memory, tail if mask.lanes == 1 and memory.step == 1 else self.both(mask, tail)

    def base(self, node: Node, point: Point) -> tuple[Register, str, Linear]:
        """The array that an access indexes, the type of its elements, and their offset in it."""
        if isinstance(node.op, ops.Memory):
            buffer = buffer_of(node).home
            return self.pointers[buffer], memory_element(buffer.dtype), offset_of(node)
        x, indices = node.args[0], access(node)[1]
        indices += tuple(build.coordinate(x.shape[len(indices) :], k) for k in range(x.rank - len(indices)))
        places = self.places(x if isinstance(node.op, ops.Take) else node)
        choices = [(flattened(indices, own.strides), own) for own in places]
        in_order = (own for own in choices if point.lane is None or step_along(own[0], point.lane) == 1)
        offset, storage = next(in_order, choices[0])
        return self.origin(storage), storage.stored, offset

    def shuffled(self, base: Register, element: str, offset: Linear, point: Point) -> Shuffled | None:
        """If the lanes lie in a few runs, and in the same way in every turn of their loop."""
        assert point.lane is not None
        counter, first = point.at[point.lane]
        turns = range(1) if counter is None else self.ranges.get(counter)
        if turns is None or point.lanes == 1 or (known := table(offset, point.lane)) is None:
            return None
        lanes = np.add.outer(turns, np.arange(first, first + point.live))
        if lanes.max() >= known.shape[1]:
            return None
        places = known[:, lanes] - known[:, lanes[:, :1]]
        if (places != places[0, 0]).any():
            return None
        shifts = known[:, lanes[:, 0]] - lanes[:, 0]
        if (shifts == shifts[0, 0]).all():
            terms, number = self.terms(offset - moving(offset, point.lane), Point(point.at))
            start = (*terms, *scaled([(point.at[point.lane], 1)])[0]), number + first + int(shifts[0, 0])
        else:
            start = self.terms(offset, Point(point.at))
        memory = Shuffled(self.pointer(base, element, *start), element, point.lanes, tuple(places[0, 0].tolist()))
        return memory if len(memory.windows) <= max(point.live // NEAR, 2) else None

    def moved(self, node: Node, point: Point, move: Callable[[Address], list[Register]]) -> list[Register]:
        """Finds the quickest way to an access's elements, and has `move` take it."""
        base, element, offset = self.base(node, point)
        step = 0 if point.lane is None else step_along(offset, point.lane)
        can_shuffle = masks_cheaply({"i8": 8, "i16": 16}.get(element, 32), self.cpu)
        if step is not None and (step in (0, 1) or (abs(step) <= NEAR and can_shuffle)):
            where = self.pointer(base, element, *self.terms(offset, point))
            return move(VectorAddress(where, element, point.lanes if step else 1, step or 1))
        if step is None and (memory := self.shuffled(base, element, offset, point)):
            return move(memory)

        def one_by_one() -> list[Register]:
            with self.nested():
                is_short = point.lanes > 1 and (isinstance(node.op, ops.Memory) and buffer_of(node).size < 1 << 31)
                places = self.evaluate(offset, point, "i32" if is_short else "i64")  # only those within bounds count
                pointers = self.pointer(base, element, ((places, 1),), 0)
                return move(VectorAddress(pointers, element, point.lanes))

        def as_a_slice() -> list[Register]:
            with self.nested():
                return move(VectorAddress(self.pointer(base, element, ((first, 1),), 0), element, point.lanes))

        if point.lane is None or point.lanes == 1 or not rises_by_at_most_one(offset, point.lane):
            return one_by_one()
        first, last = (self.evaluate(offset, point.single(k)) for k in (0, point.live - 1))
        is_slice = self.op("icmp eq", self.op("sub", last, first), point.live - 1)
        return self.f.branch(is_slice, as_a_slice, one_by_one)

    def is_within(self, index: Node, length: Dim, point: Point) -> Register:
        held = "i32" if fits_32_bits(index) and upper(length) < 1 << 31 else "i64"
        end = length if isinstance(length, int) else self.resized(self.read(length, point), held)
        return self.op("icmp ult", self.evaluate(linear(index), point, held), end)

    def validity(self, node: Node, point: Point) -> Register | None:
        valid = access(node)[0]
        found = None if number_of(valid) is True or valid in self.holding else self.read(valid, point)
        return None if found == constant(True, "i1") else found

    def masks(self, node: Node, point: Point) -> tuple[Register | None, Register | None]:
        """Where an access is valid, and where it is within bounds."""
        inside = None
        for index, length in () if (node, point) in self.inside else unproved(node):
            inside = self.both(inside, self.is_within(index, length, point))
        return self.validity(node, point), inside

    def decoded(self, node: Node, bits: Register, dtype: DType) -> Register:
        if isinstance(node.op, ops.Memory):
            return arithmetic.from_memory(self.f, self.cpu, bits, dtype)
        return self.f.binary("icmp ne", bits, 0) if dtype is BOOL else bits

    def prefetch(self, where: Register, cache: int) -> None:
        """It never faults, so it needs no bounds."""
        hints = [constant(n, "i32") for n in (0, 4 - cache, 1)]
        self.once(("prefetch", where), lambda: self.f.call("llvm.prefetch.p0", [where, *hints]))

    def fetch_ahead(self, node: Node, point: Point, memory: Address) -> None:
        """Once for each cache line of an access that has a lead."""
        if point.lane is None or memory.where.lanes > 1:
            return
        for own, offset, cache in self.ahead.get(node, ()):
            buffer, step = buffer_of(own).home, step_along(offset, point.lane)
            if step is not None:
                (terms, first), size = self.terms(offset, point), buffer.dtype.bytes
                row = self.pointer(self.pointers[buffer], memory_element(buffer.dtype), terms, 0)
                for start in range(first * size, (first + point.live * min(max(step, 1), NEAR)) * size, LINE):
                    self.prefetch(self.pointer(row, "i8", (), start - start % LINE), cache)

    def all_inside(self, node: Node, point: Point) -> Register | None:
        """Whether every lane is within bounds, if there is a doubt and a test of the first lane can settle it."""
        found = None
        for index, length in unproved(node):
            step = 0 if point.lane is None else step_along(linear(index), point.lane)
            if step != 0 and (step != 1 or not isinstance(length, int) or length < point.live * PIECES):
                return None
            room = length - step * (point.live - 1) if isinstance(length, int) else length
            found = self.both(found, self.is_within(index, room, Point(point.at)))
        return found

    def find_rows(self, node: Node, point: Point) -> None:
        """Computes where an access's row and its lead start, ahead of a branch, so that all their vectors share it."""
        for form in (self.base(node, point)[2], *(lead.offset for lead in self.ahead.get(node, ()))):
            if point.lane is not None and step_along(form, point.lane) is not None:
                self.total(self.terms(form, point)[0], 0)

    def load(self, node: Node, point: Point) -> Register:
        """The usual path has no masks and no selects for the bounds, where one branch can decide for all lanes."""
        inside = None if self.is_careful or (node, point) in self.inside else self.all_inside(node, point)
        if inside is None:
            return self.masked_load(node, point, *self.masks(node, point))
        self.find_rows(node, point)
        valid = self.validity(node, point)
        is_joined = valid is not None and valid.lanes == 1
        usual = self.op("and", inside, valid) if valid is not None and is_joined else inside
        found: list[Register] = []

        def within() -> list[Register]:
            with self.nested():
                found.append(self.masked_load(node, point, None if is_joined else valid, None))
                return found

        def beyond() -> list[Register]:
            with self.nested(), assigned(self, ahead={}):
                masks = self.masks(node, point)
                if all(own is None or own.lanes == 1 for own in masks):
                    return [self.filled(node, constant(0, found[0].element, found[0].lanes), *masks)]
                return [self.splat(self.masked_load(node, point, *masks), found[0].lanes)]

        return self.f.branch(self.f.intrinsic("expect", usual, 1), within, beyond)[0]

    def field(self, node: Node, point: Point) -> Register | None:
        """One field of neighbouring records, all within bounds. They are loaded whole, once for all their fields."""
        if not isinstance(node.op, ops.Load) or point.lane is None or not 1 < point.live == point.lanes:
            return None
        if (record := field_of(node, point.lane)) is None:
            return None
        (base, element, offset), (moving, field), size = self.base(node, point), self.terms(record[0], point), record[1]
        if moving:
            return None
        terms, start = self.terms(offset, point)
        memory = VectorAddress(self.pointer(base, element, terms, start - field), element, point.lanes * size)
        self.fetch_ahead(node, point, memory)
        return self.f.shuffle(memory.read(self.f, None), None, range(field, memory.lanes, size))

    def masked_load(self, node: Node, point: Point, valid: Register | None, inside: Register | None) -> Register:
        mask = self.both(valid, inside)

        def move(memory: Address) -> list[Register]:
            self.fetch_ahead(node, point, memory)
            if memory.lanes == 1 and mask is not None and mask.lanes > 1:
                memory = VectorAddress(self.splat(memory.where, mask.lanes), memory.element, mask.lanes)
            if memory.lanes == 1 or isinstance(memory, Shuffled):
                return [memory.read(self.f, mask)]
            memory, live = self.within(memory, mask, point)
            return [memory.read(self.f, live)]

        def usual() -> Register:
            return self.moved(node, point, move)[0]

        bits = (
            looked_up(self, self.pointers, node, point, usual) or (None if mask else self.field(node, point)) or usual()
        )
        return self.filled(node, self.decoded(node, bits, node.dtype), valid, inside)

    def filled(self, node: Node, value: Register, valid: Register | None, inside: Register | None) -> Register:
        for condition, fill in ((inside, math.nan if node.dtype.is_float else 0), (valid, 0)):
            if condition is not None:
                value = self.f.select(condition, value, constant(fill, value.element, value.lanes))
        return value

    def store(self, node: Node, point: Point) -> None:
        """A `store`, or the adding of a `put`."""
        self.moved(node, point, functools.partial(self.write, node, point))

    def store_fields(self, node: Node, points: Sequence[Point]) -> None:
        """A store of vectors whose elements take turns in memory. Where nothing is masked, they are woven together."""
        first, (source, _) = points[0], written(node)
        if first.live < first.lanes or first.lanes == 1 or any(any(self.masks(node, own)) for own in points):
            for point in points:
                self.store(node, point)
            return
        base, element, offset = self.base(node, first)
        values = (self.resized(self.read(source, own), register_element(source.dtype)) for own in points)
        bits = [arithmetic.to_memory(self.f, self.cpu, self.splat(x, first.lanes), source.dtype) for x in values]
        terms, start = self.terms(offset, first)
        for k, vector in enumerate(woven(self.f, bits)):
            where = self.pointer(base, element, terms, start + k * first.lanes)
            VectorAddress(where, element, first.lanes).write(self.f, None, vector)

    def write(self, node: Node, point: Point, memory: Address) -> list[Register]:
        source, combine = written(node)
        dtype, overwrites = source.dtype, combine is None
        self.fetch_ahead(node, point, memory)
        shares = isinstance(memory, Shuffled) and len(set(memory.places)) < point.live
        joins = combine is ops.ADD and not dtype.is_narrow
        if memory.lanes < point.lanes or (memory.where.lanes > 1 and not overwrites) or (shares and not joins):
            # Lanes may share a place, so they go one after another.
            for k in range(point.live):
                self.store(node, point.single(k))
            return []
        valid, inside = self.masks(node, point)
        mask = self.both(valid, inside)
        if inside is None or mask is None or mask.lanes > 1:
            self.write_lanes(node, point, memory, mask, shares)
        else:
            with self.f.when(self.f.intrinsic("expect", mask, 1)), self.nested():
                self.write_lanes(node, point, memory, None, shares)
        return []

    def write_lanes(self, node: Node, point: Point, memory: Address, mask: Register | None, shares: bool) -> None:
        f, (source, combine) = self.f, written(node)
        dtype, overwrites = source.dtype, combine is None
        is_rounding = isinstance(source.op, ops.Cast) and source.args[0].dtype is F32 and dtype in (F16, BF16)
        if overwrites and is_rounding and source.rank and source not in self.stored:
            source = source.args[0]  # storing rounds anyway
        value = self.splat(self.resized(self.read(source, point), register_element(dtype)), memory.lanes)
        if isinstance(memory, VectorAddress):
            parts = [(*self.within(memory, mask, point), value)]
        else:
            zero, add = constant(-0.0, value.element, value.lanes), functools.partial(self.combine, ops.ADD, dtype)
            value = f.select(mask, value, zero) if shares and mask is not None else value
            parts = [(x, own, memory.spread(f, window, value, zero, add)) for window, x, own in memory.each(f, mask)]
        for part, mask, value in parts:
            if combine is not None:
                old = self.resized(self.decoded(node, part.read(f, mask), dtype), value.element)
                value = self.combine(combine, dtype, old, value)
            is_buffer = isinstance(node.op, ops.Store)
            bits = arithmetic.to_memory(f, self.cpu, value, dtype) if is_buffer else self.resized(value, part.element)
            part.write(f, mask, bits)
