"""What `x[...]` means, for values and for the kernel's array parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from intent.tracing.domain import Domain, as_domain, distance, from_end, wrapped
from intent.tracing.scopes import fail, trace
from intent.tracing.tensor import (
    Tensor,
    common_dtype,
    convert,
    dtype_of,
    elementwise,
    exposed,
    is_dynamic_number,
    is_weak,
    operand,
)
from lowering import build, ops
from lowering.analysis.verifier import is_inside
from lowering.ir.intervals import bounds, lower, upper
from lowering.ir.nodes import Node
from lowering.ir.shapes import joint_shape, show
from lowering.ir.types import INDEX, Buffer, Dim, DType, Shape
from lowering.ops.dynamic import is_fixed, true_shape
from lowering.simplify.linear import affine, linear


@dataclass(frozen=True)
class Selection:
    """One index for each dimension of the source, each a scalar or of the result's rank."""

    indices: tuple[Node, ...]
    whole: dict[int, int]
    """The source dimensions that pass through untouched, and where they land."""
    rank: int

    @property
    def shape(self) -> Shape:
        return joint_shape([(1,) * self.rank, *(index.shape for index in self.indices)])


def _wrapped(index: Node, length: Dim) -> Node:
    return wrapped(index, length) if trace().wraps else index


def _slice(part: slice, length: Dim) -> Node:
    step = 1 if part.step is None else part.step
    step = int(step) if isinstance(step, np.integer) else step
    if not isinstance(step, int) or step == 0:
        fail("a slice's step must be a Python integer other than 0")
    start, stop = (
        default if given is None else from_end(given, length, "a slice bound")
        for given, default in zip((part.start, part.stop), (0, length) if step > 0 else (length - 1, -1))
    )
    count = distance(start, stop) if step > 0 else distance(stop, start)
    if step == 1:
        return build.span(start, count)
    with build.setting(simplifying=True):
        count = build.dim(build.ceil_div(count, abs(step)))
    return build.span(0, count) * step + start


def resolve(key: Any, shape: Shape, name: str) -> Selection:
    """Scalars drop their axes first. Then gathered axes stand where they were if adjacent, and in front if not."""
    parts = list(key) if isinstance(key, tuple) else [key]
    used = sum(part is not None and part is not Ellipsis for part in parts)
    gaps = [k for k, part in enumerate(parts) if part is Ellipsis]
    if used > len(shape) or len(gaps) > 1:
        fail(f"too many indices for {name}, whose shape is {show(shape)}")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - used)

    indices: list[Node] = []
    slots: list[tuple[str, int]] = []  # what makes each result dimension, and from which source dimension
    for part in parts:
        source = len(indices)
        if isinstance(part, list):
            fail("a list is not an index: use an integer tensor, such as I.stack(the_list)")
        if part is None:
            slots.append(("new", source))
        elif isinstance(part, Domain | range | slice):
            indices.append(_slice(part, shape[source]) if isinstance(part, slice) else as_domain(part).coordinates())
            slots.append(("range", source))
        elif isinstance(part, Tensor) and part.shape:
            if not part.dtype.is_integer:
                fail(f"an index must be an integer, not {part.dtype}: use I.select to apply a mask")
            indices.append(_wrapped(build.cast(part.node, INDEX), shape[source]))
            slots.append(("gather", source))
        else:
            place = build.index(from_end(part, shape[source], "an index", is_bound=False))
            is_number = not isinstance(part, Tensor) or is_dynamic_number(part)
            indices.append(place if is_number else _wrapped(place, shape[source]))

    places = [k for k, (kind, _) in enumerate(slots) if kind == "gather"]
    gathered = max((indices[slots[k][1]].rank for k in places), default=0)
    first = places[0] if places and places[-1] - places[0] < len(places) else 0
    rank = len(slots) - len(places) + gathered
    free = iter([k for k in range(rank) if not first <= k < first + gathered])
    whole = {}
    for kind, source in slots:
        if kind == "gather":
            own = indices[source].rank
            dims = (*[None] * (first + gathered - own), *range(own), *[None] * (rank - first - gathered))
            indices[source] = build.view(indices[source], dims)
            continue
        axis = next(free)
        if kind == "range":
            if indices[source] is build.span(0, shape[source]):
                whole[source] = axis
            indices[source] = build.along(indices[source], axis, rank)
    return Selection(tuple(indices), whole, rank)


def _check_bounds(selection: Selection, shape: Shape, name: str) -> None:
    if any(lower(length) < 1 for length in selection.shape):
        return
    guards = frozenset[Node]().union(*(scope.guards for scope in trace().scopes))
    for axis, (index, length) in enumerate(zip(selection.indices, shape)):
        # `if i > 0: x[i - 1]` is right even where `i` can only be 0, and so is a loop over the data of an empty array.
        may_not_run = not index.free.isdisjoint(guards) or (length == 0 and bool(index.free))
        if is_fixed(length) and not may_not_run:
            # Intervals do not see that dynamic lengths cancel, as in `x[n - n]`.
            (low, high), most = linear(index).bounds if index.is_shared else bounds(index), upper(length)
            pattern = affine(index)
            reached = pattern is not None and not pattern.base.terms and all(isinstance(d, int) for d in index.shape)
            if high < 0 or low >= most or (reached and (low < 0 or high >= most)):
                where, own = low if low < 0 else high, "at most " * (not isinstance(length, int))
                fail(f"index {where} is out of bounds for axis {axis} of {name}, whose length is {own}{most}")


def read_value(x: Tensor, key: Any, valid: Node | None = None) -> Tensor:
    node = x.node
    selection = resolve(key, node.shape, "this value")
    if valid is None:
        _check_bounds(selection, node.shape, "this value")
    taken = [axis for axis in range(node.rank) if axis not in selection.whole]
    landing = {axis: source for source, axis in selection.whole.items()}
    node = build.view(node, (*taken, *map(landing.get, range(selection.rank))))
    if taken or valid is not None:
        indices = [selection.indices[axis] for axis in taken]
        inside = is_inside(indices, node.shape)
        trace().accesses += not inside
        node = build.take(node, indices, _fitted(valid, selection), inside)
    return Tensor(node, x.weak)


def _fitted(node: Node | None, selection: Selection) -> Node | None:
    """A mask or a stored value, at the rank of the selection."""
    if node is None:
        return None
    shape = selection.shape
    extra = node.rank - selection.rank
    if extra > 0 and all(length == 1 for length in node.shape[:extra]):
        node = build.view(node, range(extra, node.rank))
    own = node.shape
    if len(own) > len(shape) or any(a != 1 and a != b for a, b in zip(own[::-1], shape[::-1])):
        fail(f"a value of shape {show(own)} does not fit the indexed shape {show(shape)}")
    return build.view(node, (*[None] * (len(shape) - len(own)), *range(len(own)))) if own else node


Tensor.read_value = read_value


def _in_place(op: ops.Function) -> Callable[..., Tensor]:
    """`out += x` stores, as in NumPy. On an input it only rebinds the name."""

    def method(array: Reference, other: Any) -> Tensor:
        value = elementwise(op, array, other)
        if not array.buffer.writable:
            return value
        array.write(..., value)
        return array

    return method


class Reference(Tensor):
    """An array in memory. Indexing it loads or stores; using it as a value loads all of it.

    It is the part of `buffer` at the leading indices `slot`.
    """

    def __init__(self, buffer: Buffer, declared: DType, slot: tuple[Node, ...] = ()) -> None:
        self.buffer, self.declared, self.slot, self.weak = buffer, declared, slot, False
        self._trace = trace()
        self._trace.buffer_names.add(buffer.name)

    def __repr__(self) -> str:
        return f"<array {self.buffer.name}: {self.declared}{show(self.lengths)}>"

    @property
    def node(self) -> Node:
        return self.read(...).node

    @property
    def dtype(self) -> DType:
        return self.declared

    @property
    def lengths(self) -> Shape:
        return true_shape(self.buffer)[len(self.slot) :]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(exposed, self.lengths))

    def __getitem__(self, key: Any) -> Tensor:
        return self.read(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.write(key, value)

    __iadd__, __isub__ = _in_place(ops.ADD), _in_place(ops.SUB)
    __imul__, __itruediv__ = _in_place(ops.MUL), _in_place(ops.DIV)

    def check_reach(self) -> None:
        if trace() is not self._trace:
            fail(f"'{self.buffer.name}' belongs to another call of a kernel")

    def _select(self, key: Any, guarded: bool) -> Selection:
        self.check_reach()
        name = f"'{self.buffer.name}'"
        selection = resolve(key, self.lengths, name)
        if not guarded:
            _check_bounds(selection, self.lengths, name)
        return selection

    def read(self, key: Any, valid: Node | None = None) -> Tensor:
        selection = self._select(key, valid is not None)
        buffer, state = self.buffer, trace()
        state.accesses += 1
        if buffer.initial and buffer not in state.written and not any(scope.repeats for scope in state.scopes):
            buffer = buffer.initial  # nothing can have been stored yet, and a load of an input is pure
        node = build.load(buffer, (*self.slot, *selection.indices), _fitted(valid, selection))
        return Tensor(build.cast(build.broadcast(node, selection.shape), self.declared))

    def write(
        self, key: Any, value: Any, valid: Node | None = None, combine: ops.Function | ops.Overwrite | None = None
    ) -> None:
        name = self.buffer.name
        if not self.buffer.writable:
            fail(f"'{name}' is declared I.In and cannot be written: declare it I.InOut or I.Out")
        if inner := next((scope for scope in trace().scopes if scope.pure), None):
            fail(f"{inner.what} cannot store to '{name}': return the value")
        value = operand(value)
        fits = is_weak(value) and common_dtype(value, Tensor(build.const(0, self.declared))) is self.declared
        if dtype_of(value) is not self.declared and not fits:
            fail(f"'{name}' holds {self.declared}, but the value is {dtype_of(value)}: convert it with I.cast")
        selection = self._select(key, valid is not None)
        node = _fitted(build.cast(convert(value, self.declared), self.buffer.dtype), selection)
        assert node is not None
        trace().written.add(self.buffer)
        build.store(self.buffer, (*self.slot, *selection.indices), node, _fitted(valid, selection), combine)
