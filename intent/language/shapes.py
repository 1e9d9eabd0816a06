"""Making tensors, and moving their elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from intent.tracing.domain import Domain, as_domain, as_shape, distance
from intent.tracing.scopes import fail
from intent.tracing.tensor import (
    DTypeLike,
    Tensor,
    aligned,
    as_dtype,
    axis_of,
    common_dtype,
    convert,
    dtype_of,
    operand,
    tensor,
)
from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.shapes import show
from lowering.ir.types import F32, Dim


def domain(begin: Any, end: Any = None) -> Domain:
    """The coordinates [begin, end); with one argument, [0, begin). Empty where end <= begin."""
    return Domain(0, begin) if end is None else Domain(begin, end)


def indices(d: Domain | range | int | Tensor) -> Tensor:
    """A domain's absolute coordinates, as an `index` vector."""
    return Tensor(as_domain(d).coordinates())


def full(shape: Any, fill: Any, dtype: DTypeLike = None) -> Tensor:
    fill = operand(fill)
    return broadcast_to(Tensor(convert(fill, dtype_of(fill) if dtype is None else as_dtype(dtype))), shape)


def zeros(shape: Any, dtype: DTypeLike = F32) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: DTypeLike = F32) -> Tensor:
    return full(shape, 1, dtype)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    x, shape = tensor(x), as_shape(shape)
    if x.ndim > len(shape):
        fail(f"{x.node.type} does not broadcast to {show(shape)}")
    return Tensor(build.broadcast(aligned(x.node, build.broadcast(build.index(0), shape))[0], shape), x.weak)


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements in row-major order. One length may be -1."""
    node = tensor(x).node
    entries = list(shape) if isinstance(shape, tuple | list) else [shape]
    unknown = [k for k, entry in enumerate(entries) if isinstance(entry, int) and entry == -1]
    dims = list(as_shape([1 if unknown[:1] == [k] else entry for k, entry in enumerate(entries)]))
    if unknown and 0 in dims:
        fail("a length of -1 cannot be inferred beside a length of 0")
    if unknown:
        spare = [d for d in node.shape if isinstance(d, Node) and d not in dims]
        old, new = (math.prod(d for d in side if isinstance(d, int)) for side in (node.shape, dims))
        dims[unknown[0]] = spare[0] if spare else old // max(new, 1)
    return Tensor(build.reshape(node, tuple(dims)))


def transpose(x: Any, permutation: Sequence[int] | None = None) -> Tensor:
    x = tensor(x)
    if permutation is None:
        return x.T
    order = [axis_of(axis, x.ndim) for axis in permutation]
    if sorted(order) != list(range(x.ndim)):
        fail(f"{tuple(permutation)} is not a permutation of the {x.ndim} axes")
    return Tensor(build.view(x.node, order))


def flip(x: Any, axis: int | tuple[int, ...] | None = None) -> Tensor:
    node = tensor(x).node
    axis = tuple(range(node.rank)) if axis is None else axis
    for own in axis if isinstance(axis, tuple | list) else (axis,):
        length = node.shape[axis_of(own, node.rank)]
        node = build.take_along(node, axis_of(own, node.rank), (length - 1) - build.span(0, length))
    return Tensor(node)


def _placed(piece: Node, axis: int, offset: Dim, total: Dim, elsewhere: Node | None) -> Node:
    """`piece` at `offset` along an axis of length `total`."""
    places = build.along(build.span(-offset, total), axis, piece.rank)
    valid = (places >= 0) & (places < piece.shape[axis])
    moved = build.take(build.leading(piece, axis), [places], valid)
    return moved if elsewhere is None else build.select(valid, moved, elsewhere)


def concatenate(xs: Sequence[Any], axis: int = 0) -> Tensor:
    parts = [tensor(x) for x in xs] or fail("concatenate needs at least one tensor")
    dtype, axis = common_dtype(*parts), axis_of(axis, parts[0].ndim)
    nodes = [convert(part, dtype) for part in parts]
    if len({(node.rank, node.shape[:axis], node.shape[axis + 1 :]) for node in nodes}) > 1:
        fail(f"cannot concatenate {', '.join(show(node.shape) for node in nodes)} along axis {axis}")
    offsets: list[Dim] = [0]
    for node in nodes:
        offsets.append(distance(0, offsets[-1] + node.shape[axis]))
    joined = _placed(nodes[0], axis, 0, offsets[-1], None)
    for node, offset in zip(nodes[1:], offsets[1:]):
        joined = _placed(node, axis, offset, offsets[-1], joined)
    return Tensor(joined)


def stack(xs: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    nodes = [tensor(x).node for x in xs]
    return concatenate([Tensor(build.unreduce(node, [axis_of(axis, node.rank + 1)])) for node in nodes], axis)


def pad(x: Any, widths: Any, fill: Any = 0) -> Tensor:
    """`widths` holds (before, after) for each axis; one number or one pair serves all axes."""
    node = tensor(x).node
    pairs: list[Any] = [(widths, widths)] if isinstance(widths, int) else list(widths)
    if len(pairs) == 2 and all(isinstance(width, int) for width in pairs):
        pairs = [(pairs[0], pairs[1])]
    pairs = pairs * node.rank if len(pairs) == 1 else pairs
    well_formed = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs) and len(pairs) == node.rank
    if not well_formed or not all(isinstance(width, int) and width >= 0 for pair in pairs for width in pair):
        fail(f"pad takes (before, after) for each of the {node.rank} axes, none negative, not {widths}")
    filler = ops.OPAQUE(convert(operand(fill), node.dtype))
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            node = _placed(node, axis, before, distance(0, node.shape[axis] + before + after), filler)
    return Tensor(node)
