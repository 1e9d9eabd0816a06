"""Control flow: loops, sweeps, folds and branches, with the parameters of their regions and their result types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Any

from lowering.errors import IntentError, require
from lowering.ir.builder import control, index, param
from lowering.ir.intervals import lower, upper
from lowering.ir.leaves import Result
from lowering.ir.nodes import Node, Region, constant
from lowering.ir.op import MANY, Args, Array, Body, Control, Intrinsic
from lowering.ir.types import BOOL, INDEX, Dim, Type

Field = tuple[Node, int]
"""A control node, and the position of one of its results."""


class Role(StrEnum):
    """Why a sweep or a fold is there."""

    WRITTEN = "written"
    """The author wrote it, as a scan or a fold."""
    TILE = "tile"
    """It cuts stores into pieces."""
    CHUNK = "chunk"
    """It steps through the chunks of what was a fold."""
    SUM = "sum"
    """It stands for a reduction or a contraction over a long axis."""


class Blocks(StrEnum):
    """What a loop that came from a fold runs. A chunk that no loop runs is skipped."""

    FULL = "full"
    MIXED = "mixed"
    TESTED = "tested"
    """Branches in the loop decide for each block."""


class Count(Enum):
    AT_RUN_TIME = None


@dataclass(frozen=True, kw_only=True)
class Counted(Control):
    """Control flow whose head gives the range that it runs over."""

    arity = 1, MANY
    head = 1

    def length(self, args: Args) -> Node:
        return args[0]

    def types_of(self, args: Args, regions: Sequence[Region]) -> Sequence[Type]:
        require(all(arg.type == Type(INDEX) for arg in args[: self.head]), "bounds are scalar indices")
        for region in regions:
            _check_results(args[self.head :], region)
        return [arg.type for arg in args[self.head :]]

    def shortcut(self, args: Args, bodies: Sequence[Body]) -> Sequence[Node] | None:
        return args[self.head :] if constant(self.length(args) <= 0) is True else None


@dataclass(frozen=True, kw_only=True)
class Iteration(Counted):
    """Runs its one region again and again."""

    parallel: bool = False
    """Whether the iterations may run in any order."""
    grid: bool = False
    """Whether they are a stage's items, which run on different workers."""

    def types_of(self, args: Args, regions: Sequence[Region]) -> Sequence[Type]:
        require(not self.parallel or len(args) == self.head, "a parallel loop carries no values")
        return super().types_of(args, regions)


@dataclass(frozen=True, kw_only=True)
class Chunked(Counted):
    """Goes over an axis in chunks, and gives one result however the axis is cut."""

    is_planned = False
    role: Role = Role.WRITTEN
    step: int = 0
    """The most elements in a chunk; 0 until the schedule has said."""

    def types_of(self, args: Args, regions: Sequence[Region]) -> Sequence[Type]:
        require(self.step >= 0, f"the step of {self} must be a positive integer")
        return super().types_of(args, regions)


@dataclass(frozen=True, kw_only=True)
class Loop(Iteration):
    """From a begin to an end. Its region takes `(counter, *carried)`."""

    name = "loop"
    arity = 2, MANY
    head = 2
    blocks: Blocks | None = None
    chunks: int | Count | None = None
    """Only in the first of the loops that came from one fold: how many chunks its whole axis has."""
    cuts: tuple[str, int] | None = None
    """Beside `chunks`, if that axis has a dynamic length: its symbol, and the length of a chunk."""
    cold: bool = False
    """Of a stage's grid: whether its items nearly always have nothing to do, so that their speed hardly counts."""
    unordered: bool = False
    """Whether it carries sums over tiles, or over the chunks of a plain reduction."""

    @property
    def may_reorder(self) -> bool:
        """Whether the terms of its carried sums may be added in any order. An author's loop means what it says."""
        return self.unordered or self.blocks is not None

    def length(self, args: Args) -> Node:
        return args[1] - args[0]

    def params(self, args: Args) -> Sequence[Sequence[Node]]:
        return [[counter(*args[:2]), *_like(args[2:])]]

    def shortcut(self, args: Args, bodies: Sequence[Body]) -> Sequence[Node] | None:
        is_plain = not (self.parallel or self.grid or self.blocks or self.chunks is not None)
        if is_plain and constant(self.length(args)) == 1:
            return bodies[0](args[0], *args[2:]) or ()
        return super().shortcut(args, bodies)


@dataclass(frozen=True, kw_only=True)
class Sweep(Iteration, Chunked):
    """Its region takes `(start, size, *carried)`."""

    name = "sweep"
    serial: bool = False
    """Whether it stays off the grid, so that what it does not change is computed once, before it."""

    def params(self, args: Args) -> Sequence[Sequence[Node]]:
        return [chunk_params(args[0]) + _like(args[1:])]


@dataclass(frozen=True, kw_only=True)
class Fold(Chunked):
    """Its regions are `summarize(start, size)` and `combine(*earlier, *later)`. It starts from the identity."""

    name = "fold"
    of_elements: bool = False
    """Whether `summarize` only combines the elements of its chunk, one after another."""

    def params(self, args: Args) -> Sequence[Sequence[Node]]:
        return [chunk_params(args[0]), _like(args[1:]) + _like(args[1:])]

    def as_sweep(self) -> Sweep:
        """For the sweep that carries its summary."""
        return Sweep(fields=self.fields, role=self.role, step=self.step)


@dataclass(frozen=True, kw_only=True)
class While(Control):
    """Its regions are `test(*carried)` and `body(*carried)`."""

    name = "while"
    arity = 0, MANY

    def params(self, args: Args) -> Sequence[Sequence[Node]]:
        return [_like(args), _like(args)]

    def types_of(self, args: Args, regions: Sequence[Region]) -> Sequence[Type]:
        require([x.type for x in regions[0].results] == [Type(BOOL)], "the test of a loop must be a scalar bool")
        _check_results(args, regions[1])
        return [arg.type for arg in args]


@dataclass(frozen=True, kw_only=True)
class If(Control):
    """Runs the first of its two regions if its argument is true."""

    name = "if"
    arity = 1, 1
    head = 1
    likely: bool = False
    """Whether the first region nearly always runs."""
    blocks: tuple[Blocks | None, Blocks | None] | None = None
    """In a loop that tests its blocks: what each region runs."""

    def params(self, args: Args) -> Sequence[Sequence[Node]]:
        return [[], []]

    def types_of(self, args: Args, regions: Sequence[Region]) -> Sequence[Type]:
        require([arg.type for arg in args] == [Type(BOOL)], "a condition must be a scalar bool")
        require(Blocks.TESTED not in (self.blocks or ()), "a branch runs full or mixed blocks")
        _check_results(regions[0].results, regions[1])
        return [value.type for value in regions[0].results]

    def shortcut(self, args: Args, bodies: Sequence[Body]) -> Sequence[Node] | None:
        is_taken = constant(args[0])
        # A branch that counts blocks stays while it can be taken.
        if is_taken is None or (is_taken and self.blocks):
            return None
        return bodies[0 if is_taken else 1]() or ()


@dataclass(frozen=True)
class Gathers(Intrinsic):
    """True. Only the reference's plans from earlier releases have it, where it chooses between two ways to sort."""

    name = "gathers"
    arity = 0, 0
    is_planned = False

    def type_of(self, args: Args) -> Type:
        return Type(BOOL)

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.asarray(True)


def _like(values: Args) -> list[Node]:
    return [param(value.type) for value in values]


def _check_results(expected: Args, region: Region) -> None:
    types, found = [value.type for value in expected], [value.type for value in region.results]
    if types != found:
        raise IntentError(f"a region gives ({', '.join(map(str, found))}), not ({', '.join(map(str, types))})")


def counter(begin: Node, end: Node) -> Node:
    """The first parameter of a loop."""
    first = lower(begin)
    return param(Type(INDEX), (first, max(first, upper(end) - 1)))


def chunk_params(length: Node) -> list[Node]:
    """The start and the size of a chunk, which is never empty."""
    longest = max(upper(length), 1)
    return [param(Type(INDEX), (0, longest - 1)), param(Type(INDEX), (1, longest), "chunk")]


def head(node: Node) -> tuple[Node, ...]:
    return node.args[: node.op_as(Control).head]


def initial(node: Node) -> tuple[Node, ...]:
    return node.args[node.op_as(Control).head :]


def length(node: Node) -> Node:
    """Of the range that a loop, a sweep or a fold runs over. An empty loop's may be negative."""
    return node.op_as(Counted).length(node.args)


def carried(node: Node) -> list[tuple[Node, ...]]:
    """For each result, the parameters that stand for it, in all regions."""
    count = len(node.types)
    match node.op:
        case If():
            return [()] * count
        case Fold():
            params = node.regions[1].params
            return list(zip(params[:count], params[count:]))
    return list(zip(*(region.params[len(region.params) - count :] for region in node.regions)))


def yielding(node: Node) -> tuple[Region, ...]:
    """The regions whose results are the node's."""
    return node.regions[1:] if isinstance(node.op, While) else node.regions


def steering(node: Node) -> tuple[Node, ...]:
    """The values that decide which regions run, and how often."""
    return node.regions[0].results if isinstance(node.op, While) else head(node)


def sources(node: Node, position: int) -> list[Node]:
    """The values that one result, and the parameters that stand for it, may take."""
    return [*initial(node)[position : position + 1], *(region.results[position] for region in yielding(node))]


def carriers(nodes: Iterable[Node]) -> dict[Node, Field]:
    """Of the control flow among some nodes: each carried parameter, with its field."""
    owners = (node for node in nodes if node.regions)
    return {param: (node, k) for node in owners for k, params in enumerate(carried(node)) for param in params}


def field_of(node: Node, params: Mapping[Node, Field]) -> Field | None:
    """That of a result, or of one of the carried `params`."""
    return (node.args[0], node.op.index) if isinstance(node.op, Result) else params.get(node)


def fields(node: Node) -> tuple[str, ...]:
    """A name for each result, which may be empty."""
    return tuple(map(node.op_as(Control).field, range(len(node.types))))


def is_parallel(node: Node) -> bool:
    return isinstance(node.op, Iteration) and node.op.parallel


def is_grid(node: Node) -> bool:
    return isinstance(node.op, Iteration) and node.op.grid


def role(node: Node) -> Role | None:
    return node.op.role if isinstance(node.op, Chunked) else None


def loop(begin: Dim, end: Dim, initial: Sequence[Node], body: Body, op: Loop | None = None) -> tuple[Node, ...]:
    return control(op or Loop(), (index(begin), index(end), *initial), [body])


def parallel(begin: Dim, end: Dim, body: Body) -> tuple[Node, ...]:
    return loop(begin, end, (), body, Loop(parallel=True))


def branch(condition: Node, taken: Body, otherwise: Body, op: If | None = None) -> tuple[Node, ...]:
    return control(op or If(), (condition,), [taken, otherwise])
