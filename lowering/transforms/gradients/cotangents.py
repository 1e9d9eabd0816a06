"""Adding cotangents up: those of values, and those of buffers, which have buffers of their own."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.digits import Unseen
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, buffer_of, constant
from lowering.ir.types import Buffer, Shape, accumulator
from lowering.ops.access import access, adds
from lowering.ops.dynamic import true_shape
from lowering.ops.elementwise import widened
from lowering.ops.movement import unviewed
from lowering.rewriting.conflicts import separates
from lowering.rewriting.nests import counters_of, statements


def added(a: Node | None, b: Node) -> Node:
    if a is None:
        return b
    view = b.op if isinstance(b.op, ops.View) else ops.View(tuple(range(b.rank)))
    put = unviewed(b)
    if not isinstance(put.op, ops.Put) or constant(put.args[0]) != 0 or a.shape != b.shape:
        return a + b
    # Adding a few elements must not cost a pass over all of them.
    return build.view(build.emit(put.op, build.view(a, view.inverse(put.rank)), *put.args[1:]), view.dims)


def summed_to(x: Node, whole: Shape, shape: Shape) -> Node:
    """The transpose of stretching `shape` to `whole`."""
    axes = [k for k, length in enumerate(whole) if not shape or (shape[k] == 1 and length != 1)]
    total = build.reduce(build.broadcast(x, whole), ops.ADD, axes)
    return build.unreduce(total, axes) if shape else total


def _overwritten(program: Program) -> set[Buffer]:
    """The buffers in which a store may replace a value that mattered."""
    found: set[Buffer] = set()
    stores: dict[Buffer, list[Node]] = {}
    for effect, nest in statements(program.body):
        if isinstance(effect.op, ops.Load):
            found.add(buffer_of(effect))
        elif isinstance(effect.op, ops.While):
            inside = (own for region in effect.regions for own, _ in statements(region))
            found.update(buffer_of(own) for own in inside if isinstance(own.op, ops.Memory))
        elif isinstance(effect.op, ops.Store):
            stores.setdefault(buffer_of(effect), []).append(effect)
            levels = [level for level in nest if level is not None]
            changing = {x for x in effect.free if not isinstance(x.op, ops.Param) or x.op.limits is None}
            for k, level in enumerate(levels):
                inner = counters_of(levels[k:]) | changing
                apart = level.op.parallel or any(separates(level, index, inner) for index in access(effect)[1])
                if not apart and effect.op.combine is not ops.ADD:
                    found.add(buffer_of(effect))
    for buffer, own in stores.items():
        for a, b in itertools.combinations(own, 2):
            ranges = zip(map(bounds, access(a)[1]), map(bounds, access(b)[1]))
            if not adds(b) and not any(x[1] < y[0] or y[1] < x[0] for x, y in ranges):
                found.add(buffer)
    return found


def new_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


class Cotangents:
    def __init__(self, program: Program, active: Sequence[Buffer], given: Sequence[Buffer]) -> None:
        names = {buffer.name for buffer in (*program.inputs, *program.outputs, *program.temporaries)}

        def fresh(buffer: Buffer, writable: bool) -> Buffer:
            name = new_name("d_" + buffer.name, names)
            kind = Unseen if buffer.dtype.is_narrow_float else Buffer
            dtype = accumulator(buffer.dtype) if writable else buffer.dtype
            return kind(name, dtype, buffer.shape, writable, symbols=buffer.symbols)

        self.results = {buffer: fresh(buffer, True) for buffer in active}
        self.given = {buffer: fresh(buffer, False) for buffer in given}
        kept = {b for b in program.outputs + program.temporaries if b.writable and b.initial in active}
        self.changing = {buffer for buffer in _overwritten(program) | kept if buffer.dtype.is_float}
        """Their cotangents change as the stores are undone, last first."""
        staged = {buffer.home for buffer in program.temporaries if not buffer.writable}
        ordered = [b for b in program.outputs + program.temporaries if b in self.changing or b in staged]
        self.working = {buffer: fresh(buffer, True) for buffer in ordered}
        self.finished = {buffer: own.finished() for buffer, own in self.working.items()}

    def begin(self) -> None:
        for buffer, source in self.given.items():
            if buffer in self.changing:
                _add_whole(self.working[buffer], source)

    def end(self) -> None:
        for buffer in self.working:
            if buffer.initial in self.results:
                _add_whole(self.results[buffer.initial], self.finished[buffer])

    def reaches(self, buffer: Buffer) -> bool:
        return buffer in self.given or buffer in self.working

    def add(self, load: Node, indices: Sequence[Node], valid: Node, cotangent: Node) -> None:
        buffer = buffer_of(load).home
        build.store(self.results.get(buffer) or self.working[buffer], indices, cotangent, valid, ops.ADD)

    def undo(self, store: Node, indices: Sequence[Node], valid: Node) -> Node:
        """The cotangent of a stored value."""
        buffer, combine = buffer_of(store), store.op_as(ops.Store).combine
        if buffer in self.changing:
            found = build.load(self.working[buffer], indices, valid)
            if combine is not ops.ADD:
                build.store(self.working[buffer], indices, build.const(0, found.dtype), valid, combine)
            return found
        parts = (side[buffer] for side in (self.given, self.finished) if buffer in side)
        return functools.reduce(ops.ADD, (widened(build.load(part, indices, valid)) for part in parts))


def _add_whole(target: Buffer, source: Buffer) -> None:
    whole = build.coordinates(true_shape(target))
    build.store(target, whole, widened(build.load(source, whole)), combine=ops.ADD)
