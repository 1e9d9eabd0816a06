"""Reshapes, moved towards the operands. Libraries split and merge heads, and no tile can be followed through that."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator
from typing import Any, cast

from lowering import build, ops
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node
from lowering.ir.shapes import varying
from lowering.ir.types import Shape
from lowering.rewriting.slicing import Slicer

MatchedAxes = tuple[range, range]
"""Dimensions of the old shape, and those of the new one that hold the same elements."""
_SPLIT = ops.Elementwise, ops.Broadcast, ops.View, ops.Reduce, ops.Contract


def _groups(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[MatchedAxes]:
    first = last = (0, 0)
    while last != (len(old), len(new)):
        i, j = last
        held = math.prod(old[first[0] : i]), math.prod(new[first[1] : j])
        last = (i + 1, j) if i < len(old) and (held[0] <= held[1] or j == len(new)) else (i, j + 1)
        if math.prod(old[first[0] : last[0]]) == math.prod(new[first[1] : last[1]]):
            yield range(first[0], last[0]), range(first[1], last[1])
            first = last


def _stretched(x: Node, old: tuple[int, ...], new: tuple[int, ...]) -> Node:
    """Reshapes a value that broadcasts to `old`, and leaves it as small as it can stay."""
    if not x.rank:
        return x
    before: list[int] = []
    after: list[int] = []
    for dims, new_dims in _groups(old, new):
        is_flat = all(x.shape[k] == 1 for k in dims)
        before += [1 if is_flat else old[k] for k in dims]
        after += [1 if is_flat else new[k] for k in new_dims]
    return reshaped(build.broadcast(x, tuple(before)), tuple(after))


def _has_flat_group(x: Node, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    stretched = (dims for dims, _ in _groups(old, new) if any(old[k] > 1 for k in dims))
    return any(all(x.shape[k] == 1 for k in dims) for dims in stretched)


def reshaped(x: Node, shape: Shape) -> Node:
    plain = build.reshape(x, shape)
    old, new = tuple(d for d in x.shape if isinstance(d, int)), tuple(d for d in shape if isinstance(d, int))
    if not isinstance(plain.op, ops.Reshape) or (old, new) != (x.shape, shape):
        return plain
    if (reshaped, shape) not in x.cache:
        if isinstance(x.op, ops.Elementwise):
            plain = build.emit(x.op, *[_stretched(arg, old, new) for arg in x.args])
        elif isinstance(x.op, ops.Broadcast) and _has_flat_group(x.args[0], old, new):
            plain = _stretched(x.args[0], old, new)
        elif isinstance(x.op, _SPLIT) and not is_light(x):
            for dims, new_dims in _groups(old, new):
                axes, lengths = [k for k in dims if old[k] > 1], [new[k] for k in new_dims if new[k] > 1]
                if len(axes) == 1 < len(lengths):
                    return reshaped(_split(x, axes[0], lengths[-1]), shape)
        x.cache[reshaped, shape] = build.broadcast(plain, shape)
    return x.cache[reshaped, shape]


def _split(x: Node, axis: int | None, inner: int) -> Node:
    """`x` with an axis as two, of which the second has this length. It is computed so from its operands on."""
    if axis is None or not x.rank:
        return x
    if (key := (_split, axis, inner)) not in x.cache:
        length, op = cast(int, x.shape[axis]), x.op
        shape = (*x.shape[:axis], *((1, 1) if length == 1 else (length // inner, inner)), *x.shape[axis + 1 :])
        if length == 1 or not isinstance(op, _SPLIT) or (axes := op.flow(x, axis)) is None:
            return reshaped(x, shape)
        args, own = [_split(arg, k, inner) for arg, k in zip(x.args, axes)], axes[0] or 0
        match op:
            case ops.Broadcast():
                op = op.with_shape(shape)
            case ops.View():
                dims = [None if k is None else k + (k > own) for k in op.dims]
                op = ops.View((*dims[: axis + 1], own + 1, *dims[axis + 1 :]))
            case ops.Reduce():
                op = ops.Reduce(op.combine, tuple(k + (k > own) for k in op.axes))
            case ops.Contract():
                label, spare = op.labels[2][axis], next(k for k in string.ascii_letters if k not in op.spec)
                op = ops.Contract(op.spec.replace(label, label + spare), op.dtype)
        with build.setting(source=x.source):
            x.cache[key] = build.emit(op, *args)
    return x.cache[key]


def _merges(x: Node, axis: int) -> Iterator[int]:
    """The lengths of the last axes that are merged into this one, where a sum was computed with them apart."""
    for node, own in Slicer(build.span(0, x.shape[axis]), [(x, axis)]).reached:
        if isinstance(node.op, ops.Reshape) and not is_light(node):
            old, new = cast(Any, (node.args[0].shape, node.shape))
            for dims, new_dims in _groups(old, new):
                if len(lengths := [old[k] for k in dims if old[k] > 1]) > 1 and new[own] == math.prod(lengths):
                    yield from lengths[-1:] if own in new_dims else ()


def unmerged(x: Node) -> Node:
    """The same elements in the same order, with the axes apart that any of its sums has apart."""
    for axis in varying(x.shape):
        if inner := next(_merges(x, axis), None):
            return unmerged(_split(x, axis, inner))
    return x
