"""Making tensors, and moving their elements."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from intent.tracing.domain import Domain, LoopSteps, as_domain, as_shape, distance, position
from intent.tracing.scopes import fail
from intent.tracing.tensor import (
    DTypeLike,
    Tensor,
    aligned,
    as_dtype,
    as_float,
    axis_of,
    common_dtype,
    convert,
    dtype_of,
    exposed,
    operand,
    select,
    tensor,
)
from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.shapes import factors, show
from lowering.ir.types import F32, Dim, accumulator
from lowering.ops.dynamic import is_fixed
from lowering.ops.movement import unflattened


def domain(begin: Any, end: Any = None) -> Domain:
    """The coordinates [begin, end); with one argument, [0, begin). Empty where end <= begin."""
    return Domain(0, begin) if end is None else Domain(begin, end)


def indices(d: Domain | range | int | Tensor) -> Tensor:
    """A domain's absolute coordinates, as an `index` vector."""
    return Tensor(as_domain(d).coordinates())


def full(shape: Any, fill: Any, dtype: DTypeLike = None) -> Tensor:
    """A tensor whose elements are all `fill`, which may be a runtime scalar. By default it has the type of `fill`."""
    fill = operand(fill)
    return broadcast_to(Tensor(convert(fill, dtype_of(fill) if dtype is None else as_dtype(dtype))), shape)


def zeros(shape: Any, dtype: DTypeLike = F32) -> Tensor:
    """A tensor of zeros. They are strong zeros only where `I.select` picks them."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: DTypeLike = F32) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


def full_like(x: Any, fill: Any, dtype: DTypeLike = None) -> Tensor:
    """`I.full` with the shape of `x`, and by default its type."""
    x = tensor(x)
    return full(x.shape, fill, x.dtype if dtype is None else dtype)


def zeros_like(x: Any, dtype: DTypeLike = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its type."""
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: DTypeLike = None) -> Tensor:
    """Ones with the shape of `x`, and by default its type."""
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike = None) -> Tensor:
    """What `range` counts, as an `index` vector unless `dtype` is given. Python floats count as in NumPy."""
    start, stop = (0, start) if stop is None else (start, stop)
    if any(isinstance(value, float) for value in (start, stop, step)):
        if not all(isinstance(x, int | float) and math.isfinite(x) for x in (start, stop, step)) or not step:
            fail("an arange of floats takes finite Python numbers, and a step other than 0")
        places = indices(max(math.ceil((stop - start) / step), 0))
        wanted = F32 if dtype is None else as_dtype(dtype)
        return (places.astype(accumulator(as_float(wanted))) * step + start).astype(wanted)
    steps = LoopSteps.of_range(start, stop, step)
    values = steps.item(indices(Domain(exposed(steps.begin), exposed(steps.end))))
    return values if dtype is None else values.astype(dtype)


def _diagonals(rows: Any, columns: Any) -> Tensor:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return indices(columns)[None, :] - indices(rows)[:, None]


def eye(n: Any, m: Any = None, k: Any = 0, dtype: DTypeLike = F32) -> Tensor:
    """[n, m], with 1 on the diagonal `k` places above the main one. Its zeros are strong."""
    rows, columns = map(exposed, as_shape((n, n if m is None else m)))
    return select(_diagonals(rows, columns) == exposed(position(k, "k")), ones((), dtype), zeros((), dtype))


def _triangle(x: Any, k: Any, is_kept: Callable[[Tensor, Any], Tensor]) -> Tensor:
    x = tensor(x)
    if x.ndim < 2:
        fail(f"a triangle is part of a matrix, but this is {x.node.type}")
    return select(is_kept(_diagonals(*x.shape[-2:]), exposed(position(k, "k"))), x, zeros((), x.dtype))


def tril(x: Any, k: Any = 0) -> Tensor:
    """The matrices in the last two axes, with strong zeros above the diagonal `k`."""
    return _triangle(x, k, operator.le)


def triu(x: Any, k: Any = 0) -> Tensor:
    """The matrices in the last two axes, with strong zeros below the diagonal `k`."""
    return _triangle(x, k, operator.ge)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """`x` repeated along new leading axes, and along its axes of length 1, to fill `shape`."""
    x, shape = tensor(x), as_shape(shape)
    if x.ndim > len(shape):
        fail(f"{x.node.type} does not broadcast to {show(shape)}")
    return Tensor(build.broadcast(aligned(x.node, build.broadcast(build.index(0), shape))[0], shape), x.weak)


def _element_count(shape: Sequence[Dim]) -> tuple[int, Counter[Node]]:
    """As a number and the runtime lengths by which it is multiplied. Products of dynamic lengths are taken apart."""
    number, lengths, pending = 1, Counter[Node](), list(shape)
    while pending:
        if isinstance(length := pending.pop(), int):
            number *= length
        elif length.op is ops.MUL and is_fixed(length):
            pending += map(build.dim, length.args)
        else:
            lengths[length] += 1
    return number, lengths


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements in row-major order. One length may be -1."""
    node = tensor(x).node
    entries = list(shape) if isinstance(shape, tuple | list) else [shape]
    unknown = [k for k, entry in enumerate(entries) if isinstance(entry, int) and entry == -1]
    dims = list(as_shape([1 if unknown[:1] == [k] else entry for k, entry in enumerate(entries)]))
    if unknown and 0 in dims:
        fail("a length of -1 cannot be inferred beside a length of 0")
    old, lengths = _element_count(node.shape)
    if unknown:
        new, used = _element_count(dims)
        spare = [d for d in node.shape if isinstance(d, Node) and d not in dims]
        if all(map(is_fixed, node.shape)):
            dims[unknown[0]] = distance(0, math.prod((lengths - used).elements(), start=old // max(new, 1)))
        else:
            dims[unknown[0]] = spare[0] if spare else old // max(new, 1)
    wanted = tuple(dims)
    if factors(wanted) == factors(node.shape) or _element_count(wanted) != (old, lengths):
        return Tensor(build.reshape(node, wanted))
    # A dynamic length is joined with another axis, or parted from one.
    return Tensor(build.broadcast(build.take(node, unflattened(build.coordinates(wanted), wanted, node.shape)), wanted))


def transpose(x: Any, permutation: Sequence[int] | None = None) -> Tensor:
    """Axis `k` of the result is axis `permutation[k]` of `x`. By default the axes are reversed."""
    x = tensor(x)
    if permutation is None:
        return x.T
    order = [axis_of(axis, x.ndim) for axis in permutation]
    if sorted(order) != list(range(x.ndim)):
        fail(f"{tuple(permutation)} is not a permutation of the {x.ndim} axes")
    return Tensor(build.view(x.node, order))


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two of its axes exchanged."""
    x = tensor(x)
    a, b = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """That many equal parts along an axis, or the parts between those static places."""
    x, cuts = tensor(x), indices_or_sections
    axis = axis_of(axis, x.ndim)
    if not isinstance(length := x.shape[axis], int):
        fail("split needs an axis whose length is known at compile time: take slices")
    if isinstance(cuts, int | np.integer):
        if cuts < 1 or length % cuts:
            fail(f"a length of {length} cannot be split into {cuts} equal parts")
        cuts = [part * length // cuts for part in range(1, cuts)]
    if not isinstance(cuts, tuple | list) or not all(isinstance(cut, int | np.integer) for cut in cuts):
        fail(f"split takes a number of parts or a list of places, known at compile time, not {cuts!r}")
    parts = (range(length)[begin:end] for begin, end in zip([0, *cuts], [*cuts, length]))
    return [x[(slice(None),) * axis + (Domain(part.start, part.stop),)] for part in parts]


def repeat(x: Any, repeats: int, axis: int | None = None) -> Tensor:
    """Each element `repeats` times over along an axis; with no axis, of the flattened tensor."""
    if not isinstance(repeats, int | np.integer) or repeats < 0:
        fail(f"repeats must be one Python integer, not negative, but it is {repeats!r}")
    x = reshape(x, -1) if axis is None else tensor(x)
    axis, count = axis_of(axis or 0, x.ndim), int(repeats)
    places = indices(x.shape[axis] * count) // max(count, 1)
    return Tensor(build.take_along(x.node, axis, places.node))


def flip(x: Any, axis: int | tuple[int, ...] | None = None) -> Tensor:
    """`x` in reverse order along the given axes, or along all."""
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
    """Joins tensors along an axis that they have. Their other lengths must agree, and their types are promoted."""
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
    """`x` with `fill` around it. `widths` holds (before, after) for each axis; one number or one pair serves all."""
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
