"""On a GPU or a TPU, an access to a box of an array is a slice and a reshape, and never a gather or a scatter.

    x[tiles[:, None] * 64 + span(0, 64)[None, :]]      ->      x[first * 64 :+ 4 * 64].reshape(4, 64)

A batch of neighbouring tiles is such a box. One that may overhang its array is moved inside, and its contents are
shifted back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from lowering import ops
from lowering.analysis.placement import Step
from lowering.backends.xla.operations import Operations, all_indices, out_of_bounds
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, constant
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.simplify.linear import affine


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


def _shifted(x: Array, dim: int, shift: int | Array, size: int, fill: Array) -> Array:
    """So many elements from `shift` on, with `fill` for those that `x` lacks."""

    def padded(before: int, after: int) -> Array:
        edges = [(before, after, 0) if k == dim else (0, 0, 0) for k in range(x.ndim)]
        return lax.pad(x, jnp.asarray(fill, x.dtype), edges)

    if isinstance(shift, int):
        before, after = max(-shift, 0), max(shift + size - x.shape[dim], 0)
        return lax.slice_in_dim(padded(before, after), shift + before, shift + before + size, axis=dim)
    return lax.dynamic_slice_in_dim(padded(size, size), shift + size, size, dim, allow_negative_indices=False)


def _starts(box: Sequence[_BoxSide], array: Array) -> list[Array]:
    return [jnp.asarray(side.start, np.int32 if max(array.shape) < 1 << 31 else np.int64) for side in box]


def _slice(array: Array, box: Sequence[_BoxSide]) -> Array:
    return lax.dynamic_slice(array, _starts(box, array), [side.room for side in box], allow_negative_indices=False)


class Slices(Operations):
    def by_platform(self, on_cpu: Callable[[], Array], elsewhere: Callable[[], Array]) -> Array:
        """A plan for an accelerator can still be run on a CPU."""
        return lax.platform_dependent(cpu=on_cpu, default=elsewhere)

    def control(self, step: Step) -> list[Array]:
        results = super().control(step)
        if control.is_parallel(step.node):
            # XLA would interleave the copies of an unrolled loop, and hold the values of them all.
            self.state = dict(zip(self.state, lax.optimization_barrier(list(self.state.values()))))
        return results

    def side(self, index: Node, shape: Sequence[int], length: int) -> _BoxSide | None:
        if (pattern := affine(index)) is None:
            return None
        axes, size = sorted(pattern.steps, key=pattern.steps.__getitem__), 1
        for axis in axes:
            if pattern.steps[axis] != size:
                return None
            size *= shape[axis]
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

    def box(self, node: Node, array: Array) -> list[_BoxSide] | None:
        shape = cast(Sequence[int], access_shape(node))
        if not array.ndim or 0 in (*shape, *array.shape):
            return None
        sides = [self.side(index, shape, length) for index, length in zip(all_indices(node, array), array.shape)]
        box = [side for side in sides if side is not None]
        axes = [axis for side in box for axis in side.axes]
        return box if len(box) == len(sides) and len(set(axes)) == len(axes) else None

    def elements(self, node: Node, array: Array) -> Array:
        if (box := self.box(node, array)) is None:
            return super().elements(node, array)
        found = _slice(array, box)
        for dim, side in enumerate(box):
            found = found if side.shift is None else _shifted(found, dim, side.shift, side.size, out_of_bounds(node))
        axes = [axis for side in box for axis in side.axes]
        found = found.reshape([node.shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())
        return jnp.broadcast_to(found.reshape([n if k in axes else 1 for k, n in enumerate(node.shape)]), node.shape)

    def write(self, node: Node, array: Array, value: Array, combine: ops.Function | None) -> Array:
        box, valid, shape = self.box(node, array), access(node)[0], access_shape(node)
        axes = [axis for side in box or () for axis in side.axes]
        if box is None or sorted(axes) != varying(shape):
            return super().write(node, array, value, combine)

        def placed(x: Array) -> Array:
            x = jnp.broadcast_to(x, shape).transpose([*axes, *(k for k in range(len(shape)) if k not in axes)])
            x = x.reshape([side.size for side in box])
            for dim, side in enumerate(box):
                x = x if side.shift is None else _shifted(x, dim, -side.shift, side.room, 0)
            return x

        block = placed(value.astype(array.dtype))
        block = block if combine is None else combine.evaluate(jnp, _slice(array, box), block)
        if constant(valid) is not True or any(side.shift is not None for side in box):
            block = jnp.where(placed(self.value(valid)), block, _slice(array, box))
        starts = _starts(box, array)
        return lax.dynamic_update_slice(array, self.unfused(node, block), starts, allow_negative_indices=False)
