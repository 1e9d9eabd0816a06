"""Accesses as XLA's operations. One to a box of an array is a slice and a reshape, and never a gather or a scatter.

    x[tiles[:, None] * 64 + span(0, 64)[None, :]]      ->      x[first * 64 :+ 4 * 64].reshape(4, 64)

A batch of neighbouring tiles is such a box. One that may overhang its array is moved inside, and its contents are
shifted back. Any other access gathers or scatters slices that are as large as they can be.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import build, ops
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, constant
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ops.access import access, access_shape
from lowering.simplify.linear import affine

_SCATTERS = {
    None: lax.scatter,
    ops.ADD: lax.scatter_add,
    ops.MUL: lax.scatter_mul,
    ops.MAXIMUM: lax.scatter_max,
    ops.MINIMUM: lax.scatter_min,
}


@dataclass(frozen=True)
class _BoxSide:
    """Of a box, along one dimension of its array."""

    axes: list[int]
    """The dimensions of the access that run along it, the slowest first."""
    size: int
    start: int | Array
    room: int
    """The start and the size of the nearest slice that lies inside the array."""
    shift: int | Array | None
    """From that slice to the box. None if they are surely the same."""


@dataclass(frozen=True)
class _RepeatedSlice:
    """A slice of the array, at each of some starting points."""

    starts: list[Array]
    landing: dict[int, int]
    """For each sliced dimension of the array, its dimension of the access."""
    batch: list[int]
    """The other dimensions of the access, along which the start changes."""
    inside: Array
    """Where the start is within bounds."""

    def points(self, starts: Sequence[Array], shape: Sequence[int]) -> Array:
        full = [n if k in self.batch else 1 for k, n in enumerate(shape)]
        return jnp.stack([jnp.broadcast_to(x, full).reshape([shape[k] for k in self.batch]) for x in starts], -1)


def _shifted(x: Array, dim: int, shift: int | Array, size: int, fill: Array) -> Array:
    """So many elements from `shift` on, with `fill` for those that `x` lacks."""

    def padded(before: int, after: int) -> Array:
        edges = [(before, after, 0) if k == dim else (0, 0, 0) for k in range(x.ndim)]
        return lax.pad(x, jnp.asarray(fill, x.dtype), edges)

    if isinstance(shift, int):
        before, after = max(-shift, 0), max(shift + size - x.shape[dim], 0)
        return lax.slice_in_dim(padded(before, after), shift + before, shift + before + size, axis=dim)
    return lax.dynamic_slice_in_dim(padded(size, size), shift + size, size, dim, allow_negative_indices=False)


class Slices:
    """One access to an array. `value` computes a node."""

    def __init__(self, node: Node, array: Array, value: Callable[[Node], Array]) -> None:
        self.node, self.array, self.value = node, array, value
        self.shape, (self.valid, indices) = cast(Sequence[int], access_shape(node)), access(node)
        whole = array.shape[len(indices) :]
        self.indices = (*indices, *build.coordinates(whole))
        self.index_type = np.int32 if max(array.shape, default=0) < 1 << 31 else np.int64

    def side(self, index: Node, length: int) -> _BoxSide | None:
        if (pattern := affine(index)) is None or 0 in (length, *self.shape):
            return None
        axes, size = sorted(pattern.steps, key=pattern.steps.__getitem__), 1
        for axis in axes:
            if pattern.steps[axis] != size:
                return None
            size *= self.shape[axis]
        base, room = pattern.base.node(), min(size, length)
        low, high = bounds(base)
        if low >= 0 and high + size <= length:
            return _BoxSide(axes[::-1], size, low if low == high else self.value(base), room, None)
        if low == high:
            first = min(max(low, -size), length)
            start = min(max(first, 0), length - room)
        else:
            first = jnp.clip(self.value(base).astype(np.int64), -size, length)
            first = first.astype(np.int32) if length + 2 * size < 1 << 31 else first
            start = jnp.clip(first, 0, length - room)
        return _BoxSide(axes[::-1], size, start, room, first - start)

    def box(self) -> list[_BoxSide] | None:
        box = list(filter(None, map(self.side, self.indices, self.array.shape)))
        axes = [axis for side in box for axis in side.axes]
        return box if len(box) == self.array.ndim and len(set(axes)) == len(axes) else None

    def starts(self, box: Sequence[_BoxSide]) -> list[Array]:
        return [jnp.asarray(side.start, self.index_type) for side in box]

    def slice(self, box: Sequence[_BoxSide]) -> Array:
        return lax.dynamic_slice(self.array, self.starts(box), [x.room for x in box], allow_negative_indices=False)

    def repeated(self, *masks: Node) -> _RepeatedSlice:
        """No slice runs along an axis along which one of the `masks` changes."""
        starts, landing, inside = [], {}, True
        for dim, (index, length) in enumerate(zip(self.indices, self.array.shape)):
            pattern, (low, high), axes = affine(index), bounds(index), varying(index.shape)
            others = [*self.indices[:dim], *self.indices[dim + 1 :], *masks]
            alone = len(axes) == 1 and all(axes[0] not in varying(other.shape) for other in others)
            if pattern and alone and pattern.steps == {axes[0]: 1} and low >= 0 and high < length:
                landing[dim], index = axes[0], pattern.base.node()
            start = self.value(index)
            if low < 0 or high >= length:
                inside, start = inside & (start >= 0) & (start < length), jnp.clip(start, 0, length - 1)
            starts.append(start.astype(self.index_type))
        return _RepeatedSlice(starts, landing, [k for k in range(len(self.shape)) if k not in landing.values()], inside)

    def gather(self, fill: Array) -> Array:
        own, shape, dims = self.repeated(), self.shape, tuple(range(self.array.ndim))
        dropped = tuple(dim for dim in dims if dim not in own.landing)
        numbers = lax.GatherDimensionNumbers(tuple(range(len(own.batch), len(shape))), dropped, dims)
        sizes = [shape[own.landing[dim]] if dim in own.landing else 1 for dim in dims]
        found = lax.gather(self.array, own.points(own.starts, shape), numbers, sizes, mode="clip")
        found = found.transpose(np.argsort([*own.batch, *own.landing.values()]).tolist())
        return found if own.inside is True else jnp.where(own.inside, found, jnp.asarray(fill, found.dtype))

    def scatter(self, value: Array, combine: ops.Function | None) -> Array:
        """One more leading dimension gives every array an index that can be sent out of bounds, and so dropped."""
        own, dims = self.repeated(self.valid), tuple(range(self.array.ndim + 1))
        gate = jnp.where(self.value(self.valid) & own.inside, 0, 1).astype(self.index_type)
        dropped = tuple(dim for dim in dims if dim - 1 not in own.landing)
        numbers = lax.ScatterDimensionNumbers(tuple(range(len(own.batch), len(self.shape))), dropped, dims)
        points, order = own.points([gate, *own.starts], self.shape), [*own.batch, *own.landing.values()]
        return _SCATTERS[combine](self.array[None], points, value.transpose(order), numbers, mode="drop")[0]

    def elements(self) -> Array:
        """Those that a read would give without its mask."""
        shape, fill = self.shape, math.nan if self.node.dtype.is_float else 0
        if (box := self.box()) is None:
            return self.gather(fill)
        found = self.slice(box)
        for dim, side in enumerate(box):
            found = found if side.shift is None else _shifted(found, dim, side.shift, side.size, fill)
        axes = [axis for side in box for axis in side.axes]
        found = found.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
        return jnp.broadcast_to(found.reshape([n if k in axes else 1 for k, n in enumerate(shape)]), shape)

    def written(self, value: Array, combine: ops.Function | None, unfused: Callable[[Array], Array]) -> Array:
        """The new array. A block that updates it in place first goes through `unfused`."""
        box, shape, value = self.box(), self.shape, value.astype(self.array.dtype)
        axes = [axis for side in box or () for axis in side.axes]
        if box is None or sorted(axes) != varying(tuple(shape)):
            return self.scatter(jnp.broadcast_to(value, shape), combine)

        def placed(x: Array) -> Array:
            x = jnp.broadcast_to(x, shape).transpose([*axes, *(k for k in range(len(shape)) if k not in axes)])
            x = x.reshape([side.size for side in box])
            for dim, side in enumerate(box):
                x = x if side.shift is None else _shifted(x, dim, -side.shift, side.room, 0)
            return x

        block = placed(value) if combine is None else combine.evaluate(jnp, self.slice(box), placed(value))
        if constant(self.valid) is not True or any(side.shift is not None for side in box):
            block = jnp.where(placed(self.value(self.valid)), block, self.slice(box))
        return lax.dynamic_update_slice(self.array, unfused(block), self.starts(box), allow_negative_indices=False)
