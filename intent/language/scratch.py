"""Local buffers. Each is a temporary of the program, with a slot for each iteration of the open parallel loops."""

from __future__ import annotations

import itertools
import math
from typing import Any

from intent.tracing.domain import as_shape
from intent.tracing.indexing import Reference
from intent.tracing.scopes import fail, trace
from intent.tracing.tensor import DTypeLike, as_dtype, storage
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node
from lowering.ir.shapes import show
from lowering.ir.types import BOOL, Buffer, DType
from lowering.ops.dynamic import buffer_for, is_fixed, symbol_of

_MOST_SLOT_BYTES = 1 << 27
"""A parallel loop whose slots would need more runs in order, on one slot."""


class Scratch(Reference):
    def __init__(self, buffer: Buffer, declared: DType, slot: tuple[Node, ...]) -> None:
        super().__init__(buffer, declared, slot)
        self._scope = trace().scopes[-1]

    def check_reach(self) -> None:
        super().check_reach()
        if not self._scope.open:
            fail(f"a buffer made in the {self._scope.what} at {self._scope.source} cannot be used outside it")


def _slots(size: int) -> dict[Node, int]:
    """The positions in the open parallel loops that get a slot each, and how many there are."""
    slots: dict[Node, int] = {}
    for loop in (scope.parallel for scope in trace().scopes if scope.parallel):
        count = upper(loop.length)
        mostly_unused = bool(slots) and not is_fixed(loop.length)
        if mostly_unused or size * count > _MOST_SLOT_BYTES:
            loop.runs_in_order = True
        if not loop.runs_in_order:
            slots[loop.position] = count
            size *= count
    return slots


def buffer(shape: Any, dtype: DTypeLike, init: Any = None) -> Reference:
    """An array to store into, private to the parallel iteration that makes it. It starts as `init`, or as zeros."""
    state, declared, dims = trace(), as_dtype(dtype), as_shape(shape)
    if inner := next((scope for scope in state.scopes if scope.pure), None):
        fail(f"{inner.what} cannot store, so it cannot make a buffer: use values")
    if not all(isinstance(length, int) or symbol_of(length) for length in dims):
        fail(f"a buffer's shape must be known at compile time, but it is {show(dims)}: give the most that it can need")
    stored = storage(declared)
    slots = _slots(max(math.prod(map(upper, dims)), 1) * stored.bytes)
    name = next(name for name in (f"buffer{k or ''}" for k in itertools.count()) if name not in state.buffer_names)
    state.buffer_names.add(name)
    scratch = Scratch(buffer_for(name, stored, (*slots.values(), *dims), writable=True), declared, tuple(slots))
    scratch[...] = (False if declared is BOOL else 0) if init is None else init
    return scratch
