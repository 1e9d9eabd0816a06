"""The loops around a statement, and buffers that hold one value for each of their iterations."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lowering import build, ops
from lowering.analysis.effects import finished_reads
from lowering.analysis.lengths import longest
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import estimate
from lowering.ir.intervals import bounds, fits_32_bits
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant
from lowering.ir.rewrite import Rewriter, Substitution
from lowering.ir.types import BOOL, I32, I64, INDEX, Buffer, DType, Shape
from lowering.ops import control
from lowering.ops.access import adds

MAX_SAVED = 1 << 32


@dataclass(frozen=True, eq=False)
class Level:
    """An open loop or sweep, without its carried values."""

    op: ops.Iteration
    args: tuple[Node, ...]
    params: tuple[Node, ...]

    @staticmethod
    def of(loop: Node) -> Level:
        own = len(loop.regions[0].params) - len(loop.types)
        return Level(loop.op_as(ops.Iteration), control.head(loop), loop.regions[0].params[:own])

    @property
    def length(self) -> Node:
        return self.op.length(self.args)

    @property
    def is_static(self) -> bool:
        return all(constant(arg) is not None for arg in self.args)

    @property
    def is_serial(self) -> bool:
        return isinstance(self.op, ops.Sweep) and self.op.serial

    @property
    def role(self) -> ops.Role | None:
        return self.op.role if isinstance(self.op, ops.Sweep) else None

    @property
    def step(self) -> int:
        """The elements that one iteration takes."""
        return (self.op.step or 1) if isinstance(self.op, ops.Sweep) else 1

    def with_step(self, step: int) -> Level:
        assert isinstance(self.op, ops.Sweep)
        return dataclasses.replace(self, op=dataclasses.replace(self.op, step=step))

    def in_any_order(self) -> Level:
        """For a nest that only adds. A sweep's pieces become tiles."""
        is_loop = isinstance(self.op, ops.Loop)
        op = ops.Loop(parallel=True) if is_loop else ops.Sweep(parallel=True, role=ops.Role.TILE)
        return dataclasses.replace(self, op=op)

    @property
    def steps(self) -> int:
        return -(-max(estimate(self.length), 0) // self.step)


def statements(region: Region, nest: tuple[Level | None, ...] = ()) -> Iterator[tuple[Node, tuple[Level | None, ...]]]:
    """Every effect, with the control flow around it. None stands for an `if` or a `while`."""
    for effect in region.effects:
        yield effect, nest
        for inner in effect.regions:
            yield from statements(inner, (*nest, Level.of(effect) if isinstance(effect.op, ops.Iteration) else None))


def sums_of(statement: Node) -> list[tuple[Node, tuple[Level | None, ...]]]:
    """The stores to buffers that the statement only adds to, in any order."""
    accesses = [own for own in statements(Region((), (statement,), ())) if isinstance(own[0].op, ops.Memory)]
    ordered = {buffer_of(node) for node, _ in accesses if not adds(node)}
    return [(node, nest) for node, nest in accesses if buffer_of(node) not in ordered]


def can_follow(statement: Node, nodes: Iterable[Node]) -> bool:
    """Whether pure parts of a statement could be computed after it. A loop of stages overwrites what they read."""
    return finished_reads(nodes).isdisjoint(buffers([statement], ops.Store))


def reopen(
    levels: Sequence[Level], body: Callable[[Substitution, list[Level]], None], on_grid: bool | None = None
) -> None:
    """Emit fresh copies of the loops. The body gets a map from the old parameters to the new, and the new levels.

    `on_grid` makes them a stage's parallel loops, or else ordered ones.
    """

    def enter(opened: list[Level], known: dict[Node, Node]) -> None:
        if len(opened) == len(levels):
            return body(Substitution(known), opened)
        level = levels[len(opened)]
        args = tuple(Substitution(known).all(level.args))
        op = level.op if on_grid is None else dataclasses.replace(level.op, parallel=on_grid, grid=on_grid)

        def inside(*params: Node) -> None:
            for old, new in zip(level.params, params):
                new.name = old.name
            enter([*opened, Level(op, args, params)], known | dict(zip(level.params, params)))

        build.control(op, args, [inside])

    enter([], {})


@dataclass(frozen=True)
class StagedPlace:
    """Where a value goes in a buffer that keeps it for every iteration of the loops that it depends on."""

    shape: tuple[int, ...]
    indices: tuple[Node, ...]
    levels: tuple[Level, ...]


def place_of(shape: Shape, free: frozenset[Node], nest: Sequence[Level]) -> StagedPlace | None:
    """None if the buffer would have no fixed size."""
    levels = [level for level in nest if not free.isdisjoint(level.params)]
    sizes: list[int] = []
    indices: list[Node] = []
    tiles: dict[Any, Level] = {}
    for level in levels:
        if isinstance(level.op, ops.Sweep):
            if shape.count(level.params[1]) != 1:
                return None
            tiles[level.params[1]] = level
        else:
            low, high = bounds(level.params[0])
            sizes.append(high - low + 1)
            indices.append(level.params[0] - low)
    for axis, length in enumerate(shape):
        start = tiles[length].params[0] if length in tiles else 0
        sizes.append(longest(tiles[length].length if length in tiles else length))
        indices.append(build.along(build.span(start, length), axis, len(shape)))
    return StagedPlace(tuple(sizes), tuple(indices), tuple(levels)) if math.prod(sizes) < MAX_SAVED else None


def stored_dtype(value: Node) -> DType:
    """A gradient hands temporaries to JAX, which has no type for an index."""
    return value.dtype if value.dtype is not INDEX else I32 if fits_32_bits(value) else I64


def first_iteration(levels: Sequence[Level]) -> Node:
    condition = build.const(True, BOOL)
    for level in levels:
        condition = condition & build.equal(level.params[0], level.args[0] if isinstance(level.op, ops.Loop) else 0)
    return condition


class NestRewriter(Rewriter):
    """A rewriter that knows the open loops, and can put new statements before the current top-level one."""

    def __init__(self) -> None:
        super().__init__()
        self.nest: list[Level] = []
        self.names: set[str] = set()
        self.root = len(build.state.regions) + 1

    def program(self, program: Program, **changes: Any) -> Program:
        self.names |= {buffer.name for buffer in (*program.inputs, *program.outputs, *buffers(program.body.roots))}
        return super().program(program, **changes)

    @contextmanager
    def within(self, nest: Sequence[Level]) -> Iterator[None]:
        saved, self.nest = self.nest, list(nest)
        try:
            yield
        finally:
            self.nest = saved

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Iteration) or not node.effect:
            return super().control(node)
        args, old = self.all(node.args), Level.of(node)

        def body(*params: Node) -> list[Node]:
            level = dataclasses.replace(old, args=tuple(args[: len(old.args)]), params=params[: len(old.params)])
            with self.within([*self.nest, level]):
                return self.inline(node.regions[0], params)

        return build.control(node.op, args, [body])

    @property
    def items(self) -> int:
        """How many iterations the open parallel loops have."""
        return math.prod(level.steps for level in self.nest if level.op.parallel)

    @property
    def tiles(self) -> set[Node]:
        """The lengths of the open sweeps' pieces."""
        return {level.params[1] for level in self.nest if isinstance(level.op, ops.Sweep)}

    def temporary(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Buffer:
        choices = (f"{name or 'staged'}_{k}" for k in itertools.count(1))
        unique = next(choice for choice in choices if choice not in self.names)
        self.names.add(unique)
        return Buffer(unique, dtype, shape, writable=True)

    def can_stage(self, value: Node) -> bool:
        """Whether an earlier statement could compute the value."""
        levels = [level for level in self.nest if level.op.parallel and level.is_static]
        known = {param for level in levels for param in level.params}
        is_safe = value.free <= known and not may_not_end(value)
        return is_safe and place_of(value.shape, value.free, levels) is not None

    def stage(self, values: Sequence[Node], write: Callable[[Region], None]) -> list[Node]:
        """Loads of `values`, which a new statement stores. `write` emits the stores that it is given."""
        free = frozenset().union(*(value.free for value in values))
        places = [
            place_of(value.shape, free, self.nest) or place_of(value.shape, value.free, self.nest) for value in values
        ]
        known = [place for place in places if place is not None]
        homes = [
            self.temporary(value.name, stored_dtype(value), place.shape)
            for value, place in zip(values, known, strict=True)
        ]
        levels = [level for level in self.nest if not free.isdisjoint(level.params)]

        def body(mapped: Substitution, opened: list[Level]) -> None:
            def stores() -> None:
                for home, value, place in zip(homes, values, known):
                    once = first_iteration([new for new, old in zip(opened, levels) if old not in place.levels])
                    build.store(home, mapped.all(place.indices), build.cast(mapped(value), home.dtype), once)

            with self.within(opened):
                write(build.region((), stores))

        with build.setting(regions=build.state.regions[: self.root]):
            reopen(levels, body)
        return [
            build.broadcast(build.cast(build.load(home.finished(), place.indices), value.dtype), value.shape)
            for home, place, value in zip(homes, known, values)
        ]


def with_filled(program: Program, filled: Iterable[Buffer]) -> Program:
    """The program, with the promise that these buffers need no zeros first."""
    names = [*str(program.settings.get("filled", "")).split(), *(buffer.name for buffer in filled)]
    settings = {"filled": " ".join(dict.fromkeys(names))} if names else {}
    return dataclasses.replace(program, settings={**program.settings, **settings})


def replay(effects: Sequence[Node], known: Mapping[Node, Node] | None = None) -> None:
    """Emit copies of effects in the open region."""
    Substitution(known).inline(Region((), tuple(effects), ()), ())
