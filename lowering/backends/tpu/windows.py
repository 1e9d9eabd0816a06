"""A TPU's memory: how a buffer lies in HBM, and the copies that bring a window of it into VMEM and back.

A copy must follow the tiles of the last two dimensions. So those hold the dimensions along which an access runs, and
an access that starts within a tile takes the tiles around it, and is rotated into place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from lowering import ops
from lowering.backends.accelerator.arrays import Lengths, both
from lowering.backends.accelerator.memory import Indexable
from lowering.backends.accelerator.places import Index, Place
from lowering.backends.tpu import pairs
from lowering.backends.tpu.pairs import iota
from lowering.backends.tpu.registers import TpuRegisters
from lowering.ir.op import Array
from lowering.ir.types import BF16, BOOL, I8, INDEX, U32, Buffer

LANES = 128
_STILL = Index(0, {}, 0, 0, 0)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def tiled_bytes(shape: Sequence[int], itemsize: int = 4) -> int:
    *leading, rows, lanes = (1, 1, *shape)
    return math.prod(leading) * round_up(rows, 32 // itemsize) * round_up(lanes, LANES) * itemsize


def to_words(x: Array, buffer: Buffer) -> Array:
    """An `index` gains a leading dimension, for its two words."""
    if buffer.dtype is INDEX:
        return jnp.stack([x >> 32, x]).astype(np.int32)
    return lax.bitcast_convert_type(x, np.int32) if buffer.dtype is U32 else x


def from_words(x: Array, buffer: Buffer) -> Array:
    if buffer.dtype is INDEX:
        return x[0].astype(np.int64) << 32 | x[1].astype(np.int64) & 0xFFFFFFFF
    return lax.bitcast_convert_type(x, np.uint32) if buffer.dtype is U32 else x.astype(buffer.dtype.numpy)


@dataclass(frozen=True)
class WindowSide:
    """One dimension of a window: it has `size` elements, of which the access wants `count`."""

    index: Index
    count: int
    size: int
    unit: int
    """A divisor of the window's start."""
    is_shifted: bool
    """Whether the wanted elements may start anywhere in the window."""


def _count(index: Index, place: Place) -> int:
    return 1 if index.run is None else place.shape[index.run]


def _last_start(index: Index, length: int) -> int:
    """The greatest base at which a run still touches the array."""
    return max(min(index.high, length - 1) // (index.multiple or 1) * index.multiple, 0)


@dataclass(frozen=True)
class Layout:
    buffer: Buffer
    order: tuple[int | None, ...]
    """The buffer's dimension at each position, or None for a new one of length 1."""
    shape: Lengths
    """With padding."""
    dtype: np.dtype[Any]

    @staticmethod
    def of(buffer: Buffer, places: Sequence[Place]) -> Layout:
        """One that suits the largest of the accesses, and allows them all."""
        main = max(places, key=lambda place: math.prod(place.shape))
        runs = [dim for dim, index in enumerate(main.indices) if 1 in index.steps.values() and not index.scattered]
        runs.sort(key=lambda dim: (dim == len(buffer.shape) - 1, _count(main.indices[dim], main)))
        runs = sorted(runs[-2:])
        last: list[int | None] = [None, None, *(runs or range(len(buffer.shape))[-1:])][-2:]
        order = (*(dim for dim in range(len(buffer.shape)) if dim not in last), *last)
        is_packed = buffer.dtype in (BF16, I8) and len(runs) == 2
        dtype = buffer.dtype.numpy if is_packed else np.dtype(np.float32 if buffer.dtype.is_float else np.int32)

        def padded(dim: int | None, tile: int) -> int:
            if dim is None:
                return 1
            length = buffer.shape[dim]
            own = [(place.indices[dim], _count(place.indices[dim], place)) for place in places]
            if length == 1 or all(not index.multiple and count == length for index, count in own):
                return length
            ends = [_last_start(x, length) + round_up(n, tile) if x.multiple % tile == 0 else n for x, n in own]
            return round_up(max(length, *ends), tile)

        return Layout(buffer, order, tuple(map(padded, order, _tiles(len(order), dtype))), dtype)

    @property
    def planes(self) -> Lengths:
        return (2,) if self.buffer.dtype is INDEX else ()

    @property
    def _moves(self) -> list[int]:
        first = len(self.planes)
        return [*range(first), *(first + dim for dim in self.order if dim is not None)]

    @property
    def _unpadded(self) -> Lengths:
        return (*self.planes, *(1 if dim is None else self.buffer.shape[dim] for dim in self.order))

    def arrange(self, x: Array) -> Array:
        """In XLA, before the kernel. Nothing moves if the buffer already lies this way."""
        x = to_words(x, self.buffer).astype(self.dtype).transpose(self._moves).reshape(self._unpadded)
        return jnp.pad(x, [(0, whole - n) for whole, n in zip(self.planes + self.shape, x.shape)])

    def restore(self, x: Array) -> Array:
        whole = self.planes + self.buffer.shape
        x = lax.slice(x, [0] * x.ndim, self._unpadded).reshape([whole[k] for k in self._moves])
        return from_words(x.transpose(np.argsort(self._moves).tolist()), self.buffer)

    def cuts(self, place: Place) -> list[WindowSide | None]:
        """None for a dimension in which no window holds the run."""
        found: list[WindowSide | None] = []
        for dim, padded, tile in zip(self.order, self.shape, _tiles(len(self.order), self.dtype)):
            index = _STILL if dim is None else place.indices[dim]
            count, last = _count(index, place), _last_start(index, 1 if dim is None else place.lengths[dim])
            size = min(round_up(count, tile), padded)
            starts_inside = index.low >= 0 or index.multiple % count == 0
            if count > padded:
                found.append(None)
            elif index.multiple % tile == 0 and starts_inside and last + size <= padded:
                found.append(WindowSide(index, count, size, tile, False))
            elif count == 1:
                found.append(WindowSide(index, 1, padded if padded % tile else tile, tile, padded > 1))
            elif tile > 1 and padded % tile == 0:
                found.append(WindowSide(index, count, min(round_up(count + tile - 1, tile), padded), tile, True))
            else:
                found.append(None)
        return found

    def obstacles(self, place: Place) -> Iterator[int]:
        yield from place.irregular()
        yield from (dim for dim, cut in zip(self.order, self.cuts(place)) if cut is None and dim is not None)

    def window_shape(self, place: Place) -> Lengths:
        return (*self.planes, *(cut.size if cut else 1 for cut in self.cuts(place)))


def _tiles(rank: int, dtype: np.dtype[Any]) -> list[int]:
    return [1] * (rank - 2) + [32 // dtype.itemsize, LANES]


class Window:
    """The part of a buffer that holds one direct access."""

    def __init__(self, arrays: TpuRegisters, layout: Layout, ref: Any, place: Place) -> None:
        self.arrays, self.layout, self.place = arrays, layout, place
        self.sides: list[tuple[WindowSide, Array]] = []
        """The dimensions that the window has as a value, each with where the wanted elements start."""
        self.at: list[Any] = []
        """The index that gives that value."""
        slices: list[Any] = [slice(None)] * len(layout.planes)
        for dim, (cut, padded) in enumerate(zip(layout.cuts(place), layout.shape)):
            assert cut is not None
            start = base = cut.index.base
            if cut.size == padded or not cut.index.multiple:
                start = 0
            else:
                start = base & -cut.unit if cut.is_shifted else base
                if cut.index.low < 0 or cut.index.high > padded - cut.size:
                    start = jnp.minimum(jnp.maximum(start, 0), padded - cut.size)
                start = pl.multiple_of(start, cut.unit) if cut.unit > 1 else start
            slices.append(slice(None) if cut.size == padded else pl.ds(start, cut.size))
            if is_kept := cut.size > 1 or dim >= len(layout.shape) - 2:
                self.sides.append((cut, base - start if cut.is_shifted else None))
            self.at.append(slice(None) if is_kept else 0)
        self.ref, self.shape = ref.at[tuple(slices)], [cut.size for cut, _ in self.sides]

    def loaded(self, scratch: Any) -> Array:
        dtype = self.layout.buffer.dtype
        if dtype is INDEX:
            return pairs.Pair(scratch[0, *self.at], scratch[1, *self.at])
        return self.arrays.unpacked(scratch[*self.at].astype(np.float32 if dtype.is_float else np.int32), dtype)

    def keep(self, scratch: Any, x: Array) -> None:
        if isinstance(x, pairs.Pair):
            scratch[0, *self.at], scratch[1, *self.at] = x
        else:
            scratch[*self.at] = self.arrays.packed(x, self.layout.buffer.dtype).astype(self.layout.dtype)

    def wanted(self, x: Array) -> Array:
        """The access's elements, out of the window's."""
        for axis, (cut, shift) in enumerate(self.sides):
            if cut.is_shifted and cut.count == 1:
                x = self.arrays.pick(x, axis, shift)
                continue
            if cut.is_shifted:
                x = self.arrays.moved(x, functools.partial(_rotated, by=-shift, axis=axis))
            if cut.count < cut.size:
                x = self.arrays.moved(x, lambda part: lax.slice_in_dim(part, 0, cut.count, axis=axis))
        landing = {cut.index.run: axis for axis, (cut, _) in enumerate(self.sides)}
        return self.arrays.view(x, [landing.get(k) for k in range(len(self.place.shape))])

    def spread(self, x: Array) -> Array:
        """The inverse of `wanted`, with anything in the rest of the window."""
        if not x.shape:
            return self.arrays.broadcast(x, self.shape)
        x = self.arrays.view(x, [cut.index.run for cut, _ in self.sides])
        for axis, (cut, _) in enumerate(self.sides):
            if 1 < x.shape[axis] < cut.size:
                widths = [(0, cut.size - cut.count if own == axis else 0) for own in range(len(x.shape))]
                x = self.arrays.moved(x, functools.partial(jnp.pad, pad_width=widths))
        x = self.arrays.broadcast(x, self.shape)
        for axis, (cut, shift) in enumerate(self.sides):
            if cut.is_shifted and cut.count > 1:
                x = self.arrays.moved(x, functools.partial(_rotated, by=shift, axis=axis))
        return x

    def covered(self) -> Array | None:
        """Which of the window's elements belong to the access."""
        mask = None
        for axis, (cut, shift) in enumerate(self.sides):
            if cut.is_shifted:
                mask = both(mask, (iota(self.shape, axis) >= shift) & (iota(self.shape, axis) < shift + cut.count))
            elif cut.count < cut.size:
                mask = both(mask, iota(self.shape, axis) < cut.count)
        return mask


def _rotated(x: Array, by: Array, axis: int) -> Array:
    length = np.int32(x.shape[axis])
    return pltpu.roll(x, lax.rem(lax.rem(by, length) + length, length), axis)


class Tiled(Indexable):
    """A buffer in HBM. If its window has `arrived` in VMEM, there is nothing to wait for."""

    arrays: TpuRegisters

    def __init__(self, arrays: TpuRegisters, layout: Layout, ref: Any, arrived: Any = None) -> None:
        super().__init__(arrays, layout.buffer.dtype)
        self.layout, self.ref, self.arrived = layout, ref, arrived

    def obstacles(self, place: Place, combine: ops.Function | None) -> Iterator[int]:
        return self.layout.obstacles(place)

    def scoped(self, place: Place, body: Any) -> Any:
        scratch = pltpu.VMEM(self.layout.window_shape(place), self.layout.dtype)
        return pl.run_scoped(body, scratch, pltpu.SemaphoreType.DMA)

    def get(self, place: Place, live: Array | None) -> Array:
        window = Window(self.arrays, self.layout, self.ref, place)
        if self.arrived is not None:
            return self.masked(window.wanted(window.loaded(self.arrived)), live)

        def fetched(scratch: Any, semaphore: Any) -> Array:
            _copy(window.ref, scratch, semaphore)
            return self.arrays.packed(window.wanted(window.loaded(scratch)), self.dtype)

        return self.masked(self.arrays.unpacked(self.scoped(place, fetched), self.dtype), live)

    def set(self, place: Place, value: Array, live: Array | None, combine: ops.Function | None, state: Any) -> None:
        arrays, window = self.arrays, Window(self.arrays, self.layout, self.ref, place)
        value, mask = window.spread(value), both(window.covered(), None if live is None else window.spread(live))

        def update(scratch: Any, semaphore: Any) -> None:
            new = value
            if combine is not None or mask is not None:
                _copy(window.ref, scratch, semaphore)
                old = window.loaded(scratch)
                new = new if combine is None else arrays.apply(combine, self.dtype, old, new)
                new = new if mask is None else arrays.where(mask, new, old)
            window.keep(scratch, new)
            _copy(scratch, window.ref, semaphore)

        self.scoped(place, update)


def _copy(source: Any, destination: Any, semaphore: Any) -> None:
    copy = pltpu.make_async_copy(source, destination, semaphore)
    copy.start()
    copy.wait()


class Scalars(Indexable):
    """A small buffer, flattened in scalar memory before the kernel starts."""

    def __init__(self, arrays: TpuRegisters, buffer: Buffer, ref: Any) -> None:
        super().__init__(arrays, buffer.dtype)
        self.buffer, self.ref = buffer, ref

    @staticmethod
    def arrange(x: Array, buffer: Buffer) -> Array:
        return to_words(x, buffer).astype(np.float32 if buffer.dtype.is_float else np.int32).reshape(-1)

    def obstacles(self, place: Place, combine: ops.Function | None) -> Iterator[int]:
        return (dim for dim, index in enumerate(place.indices) if index.axes)

    def get(self, place: Place, live: Array | None) -> Array:
        at: Any = 0
        for index, length, stride in zip(place.indices, place.lengths, self.buffer.strides):
            is_inside = index.low >= 0 and index.high < length
            at = at + (index.base if is_inside else jnp.minimum(jnp.maximum(index.base, 0), length - 1)) * stride
        if self.dtype is INDEX:
            return self.masked(pairs.Pair(self.ref[at], self.ref[at + self.buffer.size]), live)
        return self.masked(self.ref[at] != 0 if self.dtype is BOOL else self.ref[at], live)
