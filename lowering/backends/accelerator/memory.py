"""Any gather or scatter, as loops around the accesses that a memory can make directly.

An index that is in the way becomes a scalar by a loop over its positions, or over the values that it can take,
whichever are fewer. The loops run in order, so a scatter's sums have the same bits on every run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lowering import ops
from lowering.backends.accelerator.arrays import Arrays, both
from lowering.backends.accelerator.places import Place
from lowering.ir.op import Array
from lowering.ir.shapes import varying
from lowering.ir.types import I32, INDEX, DType


def _positions(place: Place, dim: int) -> tuple[int, int]:
    """The axis to loop over first, and the iterations that make the index a scalar or a slice."""
    index = place.indices[dim]
    axes = sorted(index.axes, key=lambda axis: (index.steps.get(axis) == 1 and axis not in index.scattered, axis))
    keeps = len(axes) > 1 and index.steps.get(axes[-1]) == 1 and axes[-1] not in index.scattered
    return axes[0], math.prod(place.shape[axis] for axis in axes[: len(axes) - keeps])


def _targets(place: Place, dim: int) -> int:
    low, high = place.indices[dim].bounds(place.shape)
    return min(high + 1, place.lengths[dim]) - max(low, 0)


class Indexable:
    """An array that is indexed. `state` is its contents, where those are a value."""

    def __init__(self, arrays: Arrays, dtype: DType) -> None:
        self.arrays, self.dtype = arrays, dtype

    def obstacles(self, place: Place, combine: ops.Function | None) -> Iterator[int]:
        """The dimensions whose indices `get` or `set` cannot take."""
        raise NotImplementedError

    def get(self, place: Place, live: Array | None) -> Array:
        """Elements that are not `live` are zero. One that is live and out of bounds may be anything."""
        raise NotImplementedError

    def set(self, place: Place, value: Array, live: Array | None, combine: ops.Function | None, state: Any) -> Any:
        raise NotImplementedError

    def zero(self) -> Array:
        return self.arrays.constant(0, self.dtype, wide=True)

    def masked(self, x: Array, live: Array | None) -> Array:
        return x if live is None else self.arrays.where(live, x, self.zero())

    def span(self, place: Place, dim: int, live: Array | None) -> tuple[Array, Array, Array]:
        """An index, and the range of its values that are live and in bounds."""
        arrays, index = self.arrays, place.indices[dim].array(self.arrays, place.shape).astype(np.int32)
        ends = []
        for combine, idle in ((ops.MINIMUM, place.lengths[dim]), (ops.MAXIMUM, -1)):
            own = index if live is None else arrays.where(live, index, arrays.number(idle))
            ends.append(arrays.reduced(own, combine, range(len(own.shape)), I32))
        first = arrays.apply(ops.MAXIMUM, I32, ends[0], arrays.number(0))
        return index, first, arrays.apply(ops.MINIMUM, I32, ends[1], arrays.number(place.lengths[dim] - 1)) + 1

    def read(self, place: Place, live: Array | None) -> Array:
        arrays, dtype = self.arrays, self.dtype
        dim = next(self.obstacles(place, None), None)
        if dim is None:
            return arrays.broadcast(self.get(place, live), place.shape)
        axis, count = _positions(place, dim)
        start = arrays.broadcast(self.zero(), place.shape)
        if count <= _targets(place, dim):
            found = arrays.gathered(
                place.shape[axis], axis, lambda k: self.read(place.at(arrays, axis, k), None), start, dtype
            )
            return self.masked(found, live)
        index, begin, end = self.span(place, dim, live)

        def step(target: Array, found: Array) -> Array:
            piece = self.read(place.aimed(dim, target).trimmed(), None)
            return arrays.packed(arrays.where(index == target, piece, arrays.unpacked(found, dtype)), dtype)

        found = arrays.repeat(begin, end, step, arrays.entering(arrays.packed(start, dtype)))
        return self.masked(arrays.unpacked(found, dtype), live)

    def merged(
        self, place: Place, value: Array, live: Array | None, combine: ops.Function | None
    ) -> tuple[Array, Array | None]:
        """One element for each address, along the axes that no index follows. Of plain stores the last wins."""
        arrays = self.arrays
        for axis in reversed(place.unused):
            if combine is not None:
                value = value if live is None else arrays.where(live, value, arrays.neutral(combine, value, self.dtype))
                whole = list(value.shape or (1,) * len(place.shape))
                whole[axis] = place.shape[axis]
                value = arrays.reduce(arrays.broadcast(value, whole), combine, [axis], self.dtype)
            numbers = arrays.iota(place.shape, axis)
            numbers = numbers if live is None else arrays.where(live, numbers, arrays.number(-1))
            last = arrays.reduce(numbers, ops.MAXIMUM, [axis], I32)
            value, live = arrays.pick(value, axis, last), None if live is None else last >= 0
        return value, live

    def write(
        self, place: Place, value: Array, live: Array | None, combine: ops.Function | None, state: Any = None
    ) -> Any:
        """Elements that are out of bounds must not be `live`."""
        arrays = self.arrays
        (value, live), place = self.merged(place, value, live, combine), place.trimmed()
        dim = next(self.obstacles(place, combine), None)
        if dim is None:
            return self.set(place, value, live, combine, state)
        axis, count = _positions(place, dim)
        if count <= _targets(place, dim):

            def at(k: Array, state: Any) -> Any:
                own = None if live is None else arrays.pick(live, axis, k)
                return self.write(place.at(arrays, axis, k), arrays.pick(value, axis, k), own, combine, state)

            return arrays.repeat(0, place.shape[axis], at, arrays.entering(state))
        index, begin, end = self.span(place, dim, live)

        def aimed(target: Array, state: Any) -> Any:
            return self.write(place.aimed(dim, target), value, both(live, index == target), combine, state)

        return arrays.repeat(begin, end, aimed, arrays.entering(state))


def value_obstacles(place: Place) -> Iterator[int]:
    """A value gives up single positions and whole axes."""
    irregular = set(place.irregular())
    for dim, (index, length) in enumerate(zip(place.indices, place.lengths)):
        is_whole = index.run is not None and index.low == index.high == 0 and place.shape[index.run] == length
        if index.axes and (dim in irregular or not is_whole):
            yield dim


class Held(Indexable):
    """A value in registers, as seen through a view: dimension k is `x`'s `dims[k]`. An `index` must be wide."""

    def __init__(self, arrays: Arrays, dtype: DType, x: Array, dims: Sequence[int | None]) -> None:
        super().__init__(arrays, dtype)
        self.x, self.dims = arrays.resized(x, True) if dtype is INDEX else x, dims

    def obstacles(self, place: Place, combine: ops.Function | None) -> Iterator[int]:
        return value_obstacles(place)

    def get(self, place: Place, live: Array | None) -> Array:
        x, landing = self.x, {}
        for axis, index in zip(self.dims, place.indices):
            if axis is not None and index.run is None:
                x = self.arrays.pick(x, axis, index.base)
            elif axis is not None:
                landing[index.run] = axis
        return self.masked(self.arrays.view(x, [landing.get(k) for k in range(len(place.shape))]), live)

    def set(self, place: Place, value: Array, live: Array | None, combine: ops.Function | None, state: Any) -> Any:
        assert combine is not None
        arrays, own = self.arrays, dict(zip(self.dims, place.indices))
        dims = [own[axis].run if axis in own else None for axis in range(len(state.shape))]
        value, live = (x if x is None or not x.shape else arrays.view(x, dims) for x in (value, live))
        scalars = [axis for axis in varying(state.shape) if dims[axis] is None]
        live = functools.reduce(both, (arrays.iota(state.shape, axis) == own[axis].base for axis in scalars), live)
        changed = arrays.apply(combine, self.dtype, state, value)
        return changed if live is None else arrays.where(live, changed, state)
