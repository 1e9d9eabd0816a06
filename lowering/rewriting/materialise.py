"""The one rewrite that materialises a value: a temporary, a store by an earlier statement, and a load in its place.

    parallel i:                              parallel i:  total[i] = sum(x[i])
      parallel j:                   ->       parallel i:
        y[i, j] = f(sum(x[i]))                 parallel j:  y[i, j] = f(total[i])

A pass says only which values go through memory. A `Place` lays one out, and a `Home` stores and loads it there.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lowering import build, ops
from lowering.analysis.lengths import longest
from lowering.analysis.placement import may_not_end
from lowering.errors import Unsupported
from lowering.ir.intervals import bounds, fits_32_bits, upper
from lowering.ir.nodes import Node, Program, Region, buffers, constant
from lowering.ir.rewrite import Rewriter, Substitution
from lowering.ir.types import BOOL, I32, I64, INDEX, Buffer, Dim, DType, Shape, Type
from lowering.ops.dynamic import buffer_for, symbol_of, true_shape
from lowering.rewriting.nests import Level, NestRewriter, counters_of, reopen

MOST_STORED = 1 << 29
"""The elements of a temporary that a plan could do without, but only by running in order what could be parallel."""


@dataclass(frozen=True)
class Place:
    """Where a value goes in a buffer that keeps it for every iteration of some loops."""

    shape: Shape
    """Of numbers and dynamic lengths."""
    indices: tuple[Node, ...]
    levels: tuple[Level, ...]

    @property
    def size(self) -> int:
        return math.prod(map(upper, self.shape))

    def once_in(self, nest: Sequence[Level]) -> Node:
        """True in one of the nest's iterations that share this place."""
        free = frozenset().union(*(index.free for index in self.indices))
        others = (level for level in nest if free.isdisjoint(level.params))
        firsts = (build.equal(own.params[0], own.args[0] if isinstance(own.op, ops.Loop) else 0) for own in others)
        return functools.reduce(Node.__and__, firsts, build.const(True, BOOL))


def place_of(shape: Shape, free: frozenset[Node], nest: Sequence[Level]) -> Place | None:
    """For the loops of the nest that have a parameter in `free`. None if 32 bits could not number its elements."""
    levels = [level for level in nest if not free.isdisjoint(level.params)]
    sizes: list[Dim] = []
    indices: list[Node] = []
    tiles: dict[Any, Level] = {}
    for level in levels:
        if isinstance(level.op, ops.Sweep):
            if shape.count(level.params[1]) != 1:
                return None
            tiles[level.params[1]] = level
        else:
            low, high = bounds(level.params[0])
            sizes.append(level.length if constant(level.args[0]) == 0 and symbol_of(level.length) else high - low + 1)
            indices.append(level.params[0] - low)
    for axis, length in enumerate(shape):
        start = tiles[length].params[0] if length in tiles else 0
        whole = tiles[length].length if length in tiles else length
        sizes.append(whole if symbol_of(whole) else longest(whole))
        indices.append(build.along(build.span(start, length), axis, len(shape)))
    place = Place(tuple(sizes), tuple(indices), tuple(levels))
    return place if place.size < 1 << 32 else None


def stored_dtype(value: Node) -> DType:
    """A gradient hands temporaries to JAX, which has no type for an index."""
    return value.dtype if value.dtype is not INDEX else I32 if fits_32_bits(value) else I64


@dataclass(frozen=True, eq=False)
class Home:
    """The buffer that holds a value of some type, and the value's place in it."""

    buffer: Buffer
    place: Place
    type: Type

    def indices(self, mapped: Rewriter | None) -> Sequence[Node]:
        """`mapped` leads from the place's loops to the copies of them that are open."""
        return mapped.all(self.place.indices) if mapped else self.place.indices

    def store(self, value: Node, mapped: Rewriter | None = None, valid: Node | None = None, adds: bool = False) -> None:
        stored = build.cast(value, self.buffer.dtype)
        build.store(self.buffer, self.indices(mapped), stored, valid, ops.ADD if adds else None)

    def load(self, mapped: Rewriter | None = None, source: Buffer | None = None) -> Node:
        """It is pure, and belongs in a later statement than the stores. `source` is another name of the buffer."""
        found = build.cast(build.load(source or self.finished, self.indices(mapped)), self.type.dtype)
        return build.broadcast(found, mapped.shape(self.type.shape) if mapped else self.type.shape)

    @functools.cached_property
    def finished(self) -> Buffer:
        return self.buffer.finished()


class Materialiser(NestRewriter):
    """A rewriter that can make temporaries, and put new statements before the current top-level one."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.root = len(build.state.regions) + 1
        self.top: Region | None = None

    def program(self, program: Program, **changes: Any) -> Program:
        self.names |= {buffer.name for buffer in (*program.inputs, *program.outputs, *buffers(program.body.roots))}
        self.top = program.body
        return super().program(program, **changes)

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        for effect in region.effects:
            self.statement(effect) if region is self.top else self.lookup(effect)

    def statement(self, statement: Node) -> None:
        """Emit what takes the place of a top-level statement."""
        self.lookup(statement)

    @contextmanager
    def earlier(self) -> Iterator[None]:
        with build.setting(regions=build.state.regions[: self.root]):
            yield

    def temporary(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        choices = (f"{name or 'staged'}_{k}" for k in itertools.count(1))
        unique = next(choice for choice in choices if choice not in self.names)
        self.names.add(unique)
        return buffer_for(unique, dtype, shape, writable=True)

    def home(self, value: Node, nest: Sequence[Level], free: frozenset[Node] = frozenset(), name: str = "") -> Home:
        """For each iteration that the value depends on, and if that can be, each of those that `free` does."""
        place = place_of(value.shape, free | value.free, nest) or place_of(value.shape, value.free, nest)
        if place is None:
            raise Unsupported("this value must be kept in memory, but its length has no bound", value.source)
        return Home(self.temporary(name or value.name, stored_dtype(value), place.shape), place, value.type)

    def snapshot(self, buffer: Buffer) -> Buffer:
        """A copy of all that a buffer holds before the current statement."""
        whole = true_shape(buffer)
        home = self.temporary(buffer.name, buffer.dtype, whole)

        def copy(start: Node, size: Node) -> None:
            shape: Shape = (size, *whole[1:])
            rows = [build.coordinate(shape, axis) + (0 if axis else start) for axis in range(len(shape))]
            build.store(home, rows, build.load(buffer, rows))

        with self.earlier():
            tiles = ops.Sweep(parallel=True, role=ops.Role.TILE)
            build.control(tiles, [build.index(whole[0])], [copy])
        return home.finished()

    def can_materialise(self, value: Node) -> bool:
        """Whether an earlier statement could compute the value."""
        levels = [level for level in self.nest if level.op.parallel and level.is_fixed]
        is_safe = value.free <= counters_of(levels) and not may_not_end(value)
        return is_safe and place_of(value.shape, value.free, levels) is not None

    def materialise(self, values: Sequence[Node], write: Callable[[Region], None] | None = None) -> list[Node]:
        """Loads of values that one new statement stores. `write` may cut up the stores that it is given to emit."""
        free = frozenset().union(*(value.free for value in values))
        homes = {value: self.home(value, self.nest, free) for value in values}
        with self.earlier():
            self.fill(homes, [level for level in self.nest if not free.isdisjoint(level.params)], write)
        return [homes[value].load() for value in values]

    def fill(
        self, homes: Mapping[Node, Home], nest: Sequence[Level], write: Callable[[Region], None] | None = None
    ) -> None:
        """Emit a copy of the loops, which stores each value."""

        def body(mapped: Substitution, opened: list[Level]) -> None:
            def stores() -> None:
                for value, home in homes.items():
                    home.store(mapped(value), mapped, mapped(home.place.once_in(nest)))

            with self.within(opened):
                write(build.region((), stores)) if write else stores()

        reopen(nest, body)
