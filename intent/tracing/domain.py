"""Domains, lengths and parallel loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from intent.tracing import scopes
from intent.tracing.scopes import fail
from intent.tracing.tensor import NEEDS_SOURCE, Tensor, exposed, is_dynamic_number
from lowering import build, ops
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node
from lowering.ir.types import I32, I64, INDEX, Dim, Shape
from lowering.ops import control
from lowering.simplify.linear import linear

MAX_LENGTH = 1 << 62


def _widened(node: Node, depth: int = 8) -> Node:
    """Redo sums and products in `index`, where they cannot wrap: only then is `x[s : s + 4]` known to be 4 long."""
    if depth and node.dtype in (I32, I64) and node.op in (ops.ADD, ops.SUB, ops.MUL, ops.NEG):
        return build.emit(node.op, *(_widened(arg, depth - 1) for arg in node.args))
    return build.index(node.op.value) if isinstance(node.op, ops.Const) else build.cast(node, INDEX)


def position(value: Any, what: str, is_bound: bool = True) -> Dim:
    """A Python integer, or the `index` node of a runtime integer scalar."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value) if abs(int(value)) < MAX_LENGTH else fail(f"{what} {value} is too large")
    if isinstance(value, Tensor) and not value.shape and value.dtype.is_integer:
        return _widened(value.node) if is_bound else build.cast(value.node, INDEX)
    fail(f"{what} must be an integer scalar, not {value.node.type if isinstance(value, Tensor) else repr(value)}")


def wrapped(index: Node, length: Dim) -> Node:
    """A negative one counts from the end."""
    if lower(index) >= 0 or upper(index) < 0:
        return index + length if upper(index) < 0 else index
    # The minimum and the maximum change nothing, but let intervals see that the result is in bounds.
    return build.select(index < 0, build.minimum(index, -1) + length, build.maximum(index, 0))


def from_end(value: Any, length: Dim, what: str, is_bound: bool = True) -> Dim:
    """The `position`, counted from the end if it is a negative Python integer, or stands for one."""
    place = position(value, what, is_bound)
    if isinstance(place, int):
        return length + place if place < 0 else place
    return wrapped(place, length) if is_dynamic_number(value) else place


def distance(begin: Dim, end: Dim) -> Dim:
    """`max(end - begin, 0)` in canonical form, so that equal lengths are one node."""
    with build.setting(simplifying=True):
        gap = build.index(end) - begin
        return build.dim(build.maximum(linear(gap).node() if gap.is_shared else gap, 0))


def _bound(value: Any, what: str) -> int | Tensor:
    """A tensor that needs no conversion stays itself, and so lives as long as it did."""
    place = position(value, what)
    return value if type(value) is Tensor and place is value.node and not value.weak else exposed(place)


class Domain:
    """The half-open range of coordinates [begin, end). In a ragged relation, `I.members` maps them through `table`."""

    def __init__(self, begin: Any, end: Any, table: Tensor | None = None) -> None:
        self.table = table
        self.begin, self.end = _bound(begin, "a domain's begin"), _bound(end, "a domain's end")

    @property
    def bounds(self) -> tuple[Dim, Dim]:
        return position(self.begin, "begin"), position(self.end, "end")

    @property
    def length(self) -> Dim:
        return distance(*self.bounds)

    def coordinates(self) -> Node:
        return build.span(self.bounds[0], self.length)

    def __repr__(self) -> str:
        return f"domain({self.begin}, {self.end})"

    def __len__(self) -> int:
        return int(exposed(self.length))

    def __getitem__(self, part: slice) -> Domain:
        if not isinstance(part, slice) or part.step is not None:
            fail("a domain takes a slice without a step, as in d[a:b]")

        def bound(offset: Any, default: Any) -> Any:
            if offset is None:
                return default
            if is_dynamic_number(offset):
                return self.begin + exposed(from_end(offset, self.length, "a slice bound"))
            offset = exposed(position(offset, "a slice bound"))
            return (self.end if isinstance(offset, int) and offset < 0 else self.begin) + offset

        return Domain(bound(part.start, self.begin), bound(part.stop, self.end), self.table)

    def __iter__(self) -> Iterator[int]:
        """Reached only where the loop could not be rewritten into a runtime loop, so it unrolls."""
        if isinstance(self.begin, Tensor) or isinstance(self.end, Tensor):
            fail(f"a loop with runtime bounds must be a `for` statement of its own, {NEEDS_SOURCE}")
        return iter(range(self.begin, self.end))


def as_domain(value: Any) -> Domain:
    if isinstance(value, range):
        value = LoopSteps.of_range(value.start, value.stop, value.step)
    if isinstance(value, LoopSteps):
        if value.item is not LoopSteps.item:
            fail("a domain has no step: count the steps, and multiply the coordinate")
        return Domain(exposed(value.begin), exposed(value.end))
    return value if isinstance(value, Domain) else Domain(0, value)


def as_shape(shape: Any) -> Shape:
    """Entries are integers, runtime scalars or domains."""

    def length(entry: Any) -> Dim:
        if isinstance(entry, Domain):
            return entry.length
        size = position(entry, "a length")
        return fail(f"a length cannot be {size}") if isinstance(size, int) and size < 0 else distance(0, size)

    return tuple(map(length, shape if isinstance(shape, tuple | list) else (shape,)))


@dataclass(frozen=True)
class LoopSteps:
    """What an ordered loop runs over: `item(i)` for each i in [begin, end)."""

    begin: Dim
    end: Dim
    item: Callable[[Any], Any] = lambda place: place
    unrolls: bool = True
    """Whether Python may run the loop, given static bounds."""

    @staticmethod
    def of_range(start: Any, stop: Any, step: Any) -> LoopSteps:
        start, stop, step = (exposed(position(value, "an argument of range")) for value in (start, stop, step))
        if isinstance(step, int) and step in (0, 1):
            return LoopSteps(*Domain(start, stop).bounds) if step else fail("the step of a range cannot be 0")
        # Floor division rounds the negated count down, whatever the step's sign. A runtime step of 0 gives 0.
        return LoopSteps(*Domain(0, -((start - stop) // step)).bounds, lambda place: start + place * step)

    @property
    def weak(self) -> bool:
        """The counter of a static range promotes like the Python integer that it would be if unrolled."""
        bounds = self.begin, self.end
        return self.unrolls and all(isinstance(own, int) or is_dynamic_number(exposed(own)) for own in bounds)

    def reversed(self) -> LoopSteps:
        last = exposed(self.begin) + exposed(self.end) - 1
        return dataclasses.replace(self, item=lambda place: self.item(last - place))

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, Domain(exposed(self.begin), exposed(self.end)))


class Parallel:
    """`for i in I.parallel(d)`: iterations in no order, which carry no values and never write the same element."""

    def __init__(self, domain: Domain | range | int | Tensor) -> None:
        self.domain = as_domain(domain)

    def __iter__(self) -> Iterator[Tensor]:
        """Opens a region, yields the coordinate once and closes the region, so the loop needs no rewriting."""
        begin, end = map(build.index, self.domain.bounds)
        if self.domain.length == 0:
            return
        coordinate, stack = control.counter(begin, end), scopes.trace().scopes
        guards, loop = begin.free | end.free, scopes.ParallelLoop(coordinate - begin, self.domain.length)
        entered = scopes.enter(scopes.Scope("parallel loop", scopes.user_line(), guards=guards, parallel=loop))
        build.open_region()
        yield Tensor(coordinate)
        # A loop that is left early never gets here, and the enclosing scope reports it.
        if stack[-1] is not entered:
            fail("a parallel loop must run to its end: it cannot break or return", stack[-1].source)
        stack.pop().open = False
        build.assemble(ops.Loop(parallel=not loop.runs_in_order), (begin, end), [build.close_region([coordinate])])
