"""The loops around a statement."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import UnionType

from lowering import build, ops
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, finished_reads, inputs, postorder
from lowering.ir.rewrite import Rewriter, Substitution
from lowering.ops import control
from lowering.ops.access import adds
from lowering.ops.dynamic import is_fixed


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
    def is_fixed(self) -> bool:
        """Whether its bounds are known before a call starts."""
        return self.is_static or all(map(is_fixed, self.args))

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


def nodes_with(program: Program, kind: type | UnionType) -> list[Node]:
    """Those with an op of that kind. A pass that finds nothing to change saves rebuilding the program."""
    return [node for node in program.body.reached if isinstance(node.op, kind)]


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


def largest(roots: Sequence[Node], is_wanted: Callable[[Node], bool]) -> list[Node]:
    """The wanted values that the roots use, but not those that only other wanted ones use."""
    reached = postorder(roots, lambda node: () if is_wanted(node) else inputs(node))
    return [node for node in reached if is_wanted(node)]


def can_follow(statement: Node, nodes: Iterable[Node]) -> bool:
    """Whether pure parts of a statement could be computed after it. A loop of stages overwrites what they read."""
    return finished_reads(nodes).isdisjoint(buffers([statement], ops.Store))


def reopen(
    levels: Sequence[Level], body: Callable[[Substitution, list[Level]], object], on_grid: bool | None = None
) -> None:
    """Emit fresh copies of the loops. The body gets a map from the old parameters to the new, and the new levels.

    `on_grid` makes them a stage's parallel loops, or else ordered ones.
    """
    _enter(levels, body, on_grid, [], {})


def _enter(
    levels: Sequence[Level],
    body: Callable[[Substitution, list[Level]], object],
    on_grid: bool | None,
    opened: list[Level],
    known: dict[Node, Node],
) -> None:
    if len(opened) == len(levels):
        body(Substitution(known), opened)
        return
    level = levels[len(opened)]
    args = tuple(Substitution(known).all(level.args))
    op = level.op if on_grid is None else dataclasses.replace(level.op, parallel=on_grid, grid=on_grid)

    def inside(*params: Node) -> None:
        for old, new in zip(level.params, params):
            new.name = old.name
        _enter(levels, body, on_grid, [*opened, Level(op, args, params)], known | dict(zip(level.params, params)))

    build.control(op, args, [inside])


def counters_of(nest: Sequence[Level]) -> frozenset[Node]:
    return frozenset(param for level in nest for param in level.params)


class NestRewriter(Rewriter):
    """A rewriter that knows the open loops."""

    def __init__(self) -> None:
        super().__init__()
        self.nest: list[Level] = []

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


def replay(effects: Sequence[Node], known: Mapping[Node, Node] | None = None) -> None:
    """Emit copies of effects in the open region."""
    Substitution(known).inline(Region((), tuple(effects), ()), ())
