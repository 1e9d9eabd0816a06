"""Domains, lengths and parallel loops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from intent.tracing import scopes
from intent.tracing.scopes import fail
from intent.tracing.tensor import Tensor
from lowering.ir import build
from lowering.ir.control import counter
from lowering.ir.nodes import Node
from lowering.ir.types import INDEX, Dim, Shape

MAX_LENGTH = 1 << 62


def position(value: Any, what: str) -> Dim:
    """A Python integer, or the `index` node of a runtime integer scalar."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value) if abs(value) < MAX_LENGTH else fail(f"{what} {value} is too large")
    if isinstance(value, Tensor) and not value.shape and value.dtype.is_integer:
        return build.cast(value.node, INDEX)
    fail(f"{what} must be an integer scalar, not {value.node.type if isinstance(value, Tensor) else repr(value)}")


def distance(begin: Dim, end: Dim) -> Dim:
    """`max(end - begin, 0)` in canonical form, so that equal lengths are one node."""
    with build.setting(simplifying=True):
        return build.dim(build.maximum(build.index(end) - begin, 0))


def exposed(length: Dim) -> int | Tensor:
    return length if isinstance(length, int) else Tensor(length)


class Domain:
    """The half-open range of coordinates [begin, end)."""

    def __init__(self, begin: Any, end: Any) -> None:
        self.begin = exposed(position(begin, "a domain's begin"))
        self.end = exposed(position(end, "a domain's end"))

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
            offset = exposed(position(offset, "a slice bound"))
            return (self.end if isinstance(offset, int) and offset < 0 else self.begin) + offset

        return Domain(bound(part.start, self.begin), bound(part.stop, self.end))

    def __iter__(self) -> Iterator[int]:
        """Reached only where the loop could not be rewritten into a runtime loop, so it unrolls."""
        if isinstance(self.begin, Tensor) or isinstance(self.end, Tensor):
            fail("a loop with runtime bounds must be a `for` statement in a function whose source Intent can read")
        return iter(range(self.begin, self.end))


def as_domain(value: Any) -> Domain:
    if isinstance(value, range) and value.step == 1:
        return Domain(value.start, value.stop)
    return value if isinstance(value, Domain) else Domain(0, value)


def as_shape(shape: Any) -> Shape:
    """Entries are integers, runtime scalars or domains."""

    def length(entry: Any) -> Dim:
        if isinstance(entry, Domain):
            return entry.length
        size = position(entry, "a length")
        return fail(f"a length cannot be {size}") if isinstance(size, int) and size < 0 else distance(0, size)

    return tuple(map(length, shape if isinstance(shape, tuple | list) else (shape,)))


def parallel(domain: Domain | int) -> Iterator[Tensor]:
    """`for i in I.parallel(d)`: iterations in no order, which carry no values and never write the same element."""
    args = tuple(map(build.index, as_domain(domain).bounds))
    coordinate = counter(*args)
    entered = scopes.Scope("parallel loop", scopes.user_line())
    stack = scopes.trace().scopes
    if len(stack) > scopes.MAX_NESTING:
        fail(f"loops, branches and folds nest more than {scopes.MAX_NESTING} deep")
    stack.append(entered)
    build.open_region()
    yield Tensor(coordinate)
    # A loop that is left early never gets here, and the enclosing scope reports it.
    if stack[-1] is not entered:
        fail("a parallel loop must run to its end: it cannot break or return", stack[-1].source)
    stack.pop().open = False
    build.assemble("loop", args, [build.close_region([coordinate])], parallel=True)
