"""Loads and stores in device memory, and gathers from values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lowering import ops
from lowering.backends.accelerator.memory import Held, Indexable
from lowering.backends.accelerator.places import Place
from lowering.backends.accelerator.stages import Launch
from lowering.backends.gpu.triton.arithmetic import Arithmetic
from lowering.backends.gpu.triton.code import Expr, Kind
from lowering.backends.gpu.triton.values import TritonValue, full
from lowering.ir.nodes import buffer_of
from lowering.ir.types import BOOL, U8, U32, Buffer, DType


def stored_as(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype


def _offsets(arrays: Arithmetic, place: Place, strides: Sequence[int], dtype: Any) -> TritonValue:
    """They may wrap on the way, and where the access is not live."""
    total = full(arrays.code, (), 0, dtype)
    for index, stride in zip(place.indices, strides):
        if stride and (index.multiple or index.steps):
            total = total + index.array(arrays, place.shape).astype(dtype) * stride
    return total


def _is_spread(live: TritonValue, place: Place) -> bool:
    """Whether a mask may be one condition for many elements."""
    return math.prod(place.shape) > 1 and (math.prod(live.shape) == 1 or live.term.kind is Kind.NOTATION)


class Global(Indexable):
    """A buffer, flattened. Triton finds the contiguous runs of an address and coalesces them."""

    arrays: Arithmetic

    def __init__(self, arrays: Arithmetic, buffer: Buffer, pointer: Expr, is_ordered: bool) -> None:
        super().__init__(arrays, buffer.dtype)
        self.buffer, self.pointer, self.is_ordered = buffer, pointer, is_ordered

    def obstacles(self, place: Place, combine: ops.Function | None) -> Iterator[int]:
        return place.colliding() if combine else iter(())

    def address(self, place: Place) -> Expr:
        dtype = np.int32 if self.buffer.size < 1 << 31 else np.int64
        offsets = _offsets(self.arrays, place, self.buffer.strides, dtype).stretched(place.shape)
        if offsets.number == 0 and math.prod(place.shape) == 1:
            return self.pointer
        return self.arrays.code.term(Kind.NOTATION, "{} + {:7}", [self.pointer, offsets.term])

    def get(self, place: Place, live: TritonValue | None) -> TritonValue:
        if live is not None and self.is_ordered and _is_spread(live, place):
            # Triton would load again at a later choice by the same condition, even behind a store.
            live = live.astype(np.int32).stretched(place.shape) > 0
        code, masks = self.arrays.code, [] if live is None else [live.within(place.shape)]
        term = code.term(Kind.STATED, "tl.load({}, {}, 0)" if masks else "tl.load({})", [self.address(place), *masks])
        found = TritonValue(code, term, stored_as(self.dtype).numpy, place.shape)
        return found > 0 if self.dtype is BOOL else found

    def barrier(self) -> None:
        """The threads of one program see each other's stores only across one."""
        if self.is_ordered:
            self.arrays.code.statement("tl.debug_barrier()")

    def set(
        self, place: Place, value: TritonValue, live: TritonValue | None, combine: ops.Function | None, state: Any
    ) -> None:
        if combine is not None:
            value = self.arrays.apply(combine, self.dtype, self.get(place, live), value)
        operands = [value.astype(stored_as(self.dtype).numpy), *([] if live is None else [live])]
        terms = [self.address(place), *(x.within(place.shape) for x in operands)]
        self.barrier()
        self.arrays.code.statement(f"tl.store({', '.join(['{}'] * len(terms))})", *terms)
        self.barrier()


class LookedUp(Global):
    """A buffer that the kernel only reads, by an instruction that Triton takes for arithmetic and leaves in place."""

    def get(self, place: Place, live: TritonValue | None) -> TritonValue:
        offsets = _offsets(self.arrays, place, self.buffer.strides, np.int32).stretched(place.shape)
        # Arithmetic has no mask, and may be moved out of a branch.
        last = full(self.arrays.code, (), self.buffer.size - 1, np.uint32)
        inside = self.arrays.apply(ops.MINIMUM, U32, offsets.astype(np.uint32), last)
        call = f"_fetch{self.dtype.bits}({{}} + {{:7}})"
        term = self.arrays.code.term(Kind.PURE, call, [self.pointer, inside.term])
        bits = TritonValue(self.arrays.code, term, np.dtype(f"int{self.dtype.bits}"), place.shape)
        return self.masked(bits.bits_as(self.dtype.numpy), live)


class Gathered(Held):
    """A value of which any elements can be read at once, through shared memory."""

    arrays: Arithmetic

    def read(self, place: Place, live: TritonValue | None) -> TritonValue:
        if next(self.obstacles(place, None), None) is None:
            return super().read(place, live)
        strides = [0 if k is None else math.prod(self.x.shape[k + 1 :]) for k in self.dims]
        found = self.arrays.gather(self.x, _offsets(self.arrays, place, strides, np.int32))
        return self.masked(found, live).stretched(place.shape)


def ordered(launch: Launch) -> set[Buffer]:
    """The buffers in which one program may touch an element twice."""
    touches = [node for node in launch.nodes if isinstance(node.op, ops.Memory) and node.effect]
    twice = {buffer for buffer, count in Counter(map(buffer_of, touches)).items() if count > 1}
    joined = {buffer_of(node) for node in touches if isinstance(node.op, ops.Store) and node.op.combine}
    nested = {buffer_of(node) for node in touches if node not in launch.body.effects}
    return (twice | joined | nested) - launch.filled
