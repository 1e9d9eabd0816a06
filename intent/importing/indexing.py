"""JAX's gathers and slices. Out of bounds, a start is clamped or a fill is read, as the primitive says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax

from intent.importing.arithmetic import as_index
from lowering import build, ops
from lowering.ir.nodes import Node, buffer_of, constant
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, Shape
from lowering.ops.custom import Rule
from lowering.ops.elementwise import Partial
from lowering.ops.reductions import reduced_axes, spread
from lowering.rewriting.slicing import Slicer


def _lengthened(x: Node, count: int) -> Node:
    return build.view(x, (*range(x.rank), *[None] * count)) if x.rank else x


def _whole_axes(x: Node, picks: Sequence[Node]) -> dict[int, int]:
    """The dimensions of the result that run along a whole dimension of `x`, each with that dimension."""
    found = {}
    for own, pick in enumerate(picks):
        axes = varying(pick.shape)
        if len(axes) == 1 and pick is build.along(build.span(0, x.shape[own]), axes[0], pick.rank):
            found[axes[0]] = own
    return found


def _is_one_of_each_row(picks: Sequence[Node], axis: int, whole: Mapping[int, int]) -> bool:
    """A diagonal is not: it needs no search."""
    return set(varying(picks[axis].shape)) <= set(whole) and all(picks[axis] is not picks[k] for k in whole.values())


def _one_of_each_row(x: Node, axis: int, place: Node, whole: Mapping[int, int], rank: int) -> Node:
    """As a masked sum, which a fold along that axis can carry, and whose gradient is no scatter."""
    rows = build.view(x, (*map(whole.get, range(rank)), axis))
    is_picked = build.equal(build.coordinate(rows.shape, rank), _lengthened(place, 1))
    return build.reduce(build.select(is_picked, rows, 0), ops.ADD, [rank])


def picked(x: Node, picks: Sequence[Node], rank: int) -> Node:
    """`x` at an index within bounds for each dimension. The indices are scalars, or have `rank`.

    Only those elements are computed: one of a product is a dot product of two rows.
    """
    known: dict[tuple[Node, tuple[Node, ...], int], Node] = {}

    def at(node: Node, picks: tuple[Node, ...], rank: int) -> Node:
        """With `functools.cache`, each step of a long chain would take room on the C stack."""
        if (node, picks, rank) not in known:
            known[node, picks, rank] = pushed(node, picks, rank)
        return known[node, picks, rank]

    def pushed(node: Node, picks: tuple[Node, ...], rank: int) -> Node:
        if not node.rank:
            return node
        picks = tuple(build.index(0) if length == 1 else pick for pick, length in zip(picks, node.shape))
        whole = _whole_axes(node, picks)
        indexed = [axis for axis in varying(node.shape) if axis not in whole.values()]
        if not indexed:
            return build.view(node, map(whole.get, range(rank)))
        match node.op:
            case ops.Elementwise():
                return build.emit(node.op, *[at(arg, picks, rank) for arg in node.args])
            case ops.Span():
                return picks[0] + node.args[0]
            case ops.Movement():
                return at(node.args[0], tuple(node.op.origin(node, picks)), rank)
            case ops.Load() if not node.effect:
                valid, *indices = (at(arg, picks, rank) for arg in node.args)
                return build.load(buffer_of(node), indices, valid)
            case ops.Contract() if len(indexed) == 1 and _is_one_of_each_row(picks, indexed[0], whole):
                return _one_of_each_row(node, indexed[0], picks[indexed[0]], whole, rank)
            case ops.Reduction():
                return summed_at(node, picks, rank)
        return build.take(node, picks, inside=True)

    def summed_at(node: Node, picks: tuple[Node, ...], rank: int) -> Node:
        lengths = [own.length for own in reduced_axes(node)]
        wide = rank + len(lengths)
        terms = [build.along(build.span(0, length), rank + k, wide) for k, length in enumerate(lengths)]
        places = spread(node, [_lengthened(pick, len(lengths)) for pick in picks], terms, build.index(0))
        op = node.op_as(ops.Reduction)
        term = op.term(*(at(arg, tuple(own), wide) for arg, own in zip(node.args, places)))
        shape = (*(term.shape[:rank] or [1] * rank), *lengths)
        return build.reduce(build.broadcast(term, shape), op.function, range(rank, wide))

    return at(x, tuple(picks), rank)


def _clamped(start: Node, last: Any) -> Node:
    return build.minimum(build.maximum(as_index(start), 0), last)


def _cut(x: Node, positions: Mapping[int, Node]) -> Node:
    """`x` at a vector of positions along some axes. A part of a product is a product of parts."""
    for axis, own in positions.items():
        shape = (*x.shape[:axis], own.shape[0], *x.shape[axis + 1 :])
        x = build.broadcast(Slicer(own, [(x, axis)]).cut(x, axis), shape)
    return x


def _shortened(x: Node, shape: Shape) -> list[int]:
    return [axis for axis in range(x.rank) if x.shape[axis] != shape[axis]]


def sliced(x: Node, shape: Shape, start_indices: Sequence[int], strides: Sequence[int] | None, **_: Any) -> Node:
    steps = strides or [1] * x.rank
    return _cut(x, {k: build.span(0, shape[k]) * steps[k] + start_indices[k] for k in _shortened(x, shape)})


def dynamic_slice(x: Node, *starts: Node, shape: Shape, **_: Any) -> Node:
    firsts = {k: _clamped(starts[k], build.index(x.shape[k]) - shape[k]) for k in _shortened(x, shape)}
    if not varying(shape):
        return picked(x, [firsts.get(k, build.index(0)) for k in range(x.rank)], 0)
    return _cut(x, {k: build.span(first, shape[k]) for k, first in firsts.items()})


def reversed_along(x: Node, dimensions: Sequence[int], **_: Any) -> Node:
    return _cut(x, {k: build.index(x.shape[k]) - 1 - build.span(0, x.shape[k]) for k in dimensions})


def concatenate(*parts: Node, shape: Shape, dimension: int, **_: Any) -> Node:
    """Each part is computed at positions that are clamped to it. `unmerge` reduces the parts one by one."""
    found, first = None, build.index(0)
    for part in (part for part in parts if part.shape[dimension] != 0):
        places = _clamped(build.span(-first, shape[dimension]), build.index(part.shape[dimension]) - 1)
        value = _cut(part, {dimension: places})
        found = value if found is None else build.select(build.coordinate(shape, dimension) < first, found, value)
        first = first + part.shape[dimension]
    return parts[0] if found is None else found


class _Clamped(Rule):
    """JAX clamps a read that is out of bounds, and its tangent too, but drops its cotangent."""

    def value(self, y: Node, operands: Sequence[Node]) -> Node:
        return ops.CustomJVP(self)(y, *operands)

    def slopes(self, operands: Sequence[Node], transposed: bool = False) -> Sequence[Partial]:
        return operands[1] if transposed else 1, None


def with_derivative_of(x: Node, value: Node, inside: Node | None = None) -> Node:
    return ops.CustomJVP(_Clamped("clamped"))(value, x, build.const(True, BOOL) if inside is None else inside)


def gather(
    x: Node,
    indices: Node,
    *,
    shape: Shape,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Node:
    numbers, rank = dimension_numbers, len(shape)
    own = [build.coordinate(shape, axis) for axis in range(rank)]
    batch = [own[axis] for axis in range(rank) if axis not in numbers.offset_dims]
    removed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    picks = [build.index(0)] * x.rank
    for axis, offset in zip((axis for axis in range(x.rank) if axis not in removed), numbers.offset_dims):
        picks[axis] = own[offset]
    for axis, source in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        picks[axis] = batch[source]
    inside = build.const(True, BOOL)
    for position, axis in enumerate(numbers.start_index_map):
        start = as_index(picked(indices, [*batch, build.index(position)], rank))
        last = build.index(x.shape[axis]) - slice_sizes[axis]
        inside = inside & (start >= 0) & (start <= last)
        picks[axis] = picks[axis] + _clamped(start, last)
    found = picked(x, picks, rank)
    if mode is lax.GatherScatterMode.FILL_OR_DROP:
        return build.select(inside, found, build.const(fill_value, x.dtype))
    if mode is lax.GatherScatterMode.CLIP or not x.dtype.is_float or constant(inside) is True:
        return found
    return with_derivative_of(found, found, inside)
