"""Where the cotangents of buffers live in the backward program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.digits import Unseen
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.types import Buffer, accumulator
from lowering.ops.access import access, adds
from lowering.ops.elementwise import widened
from lowering.rewriting.conflicts import separates
from lowering.rewriting.nests import Level, statements
from lowering.transforms.gradients.cotangents import added


def _overwritten(program: Program) -> set[Buffer]:
    """The buffers in which a store may replace a value that mattered."""
    found: set[Buffer] = set()
    stores: dict[Buffer, list[Node]] = {}
    for effect, nest in statements(program.body):
        if isinstance(effect.op, ops.Load):
            found.add(buffer_of(effect))
        elif isinstance(effect.op, ops.While):
            found.update(
                buffer_of(inner)
                for region in effect.regions
                for inner, _ in statements(region)
                if isinstance(inner.op, ops.Memory)
            )
        elif isinstance(effect.op, ops.Store):
            stores.setdefault(buffer_of(effect), []).append(effect)
            levels: list[Level] = [level for level in nest if level is not None]
            for k, level in enumerate(levels):
                inner = frozenset(param for own in levels[k:] for param in own.params) | {
                    p for p in effect.free if not isinstance(p.op, ops.Param) or p.op.limits is None
                }
                apart = level.op.parallel or any(separates(level, index, inner) for index in access(effect)[1])
                if not apart and effect.op.combine is not ops.ADD:
                    found.add(buffer_of(effect))
    for buffer, own in stores.items():
        for a, b in itertools.combinations(own, 2):
            ranges = zip(map(bounds, access(a)[1]), map(bounds, access(b)[1]))
            if not adds(b) and not any(x[1] < y[0] or y[1] < x[0] for x, y in ranges):
                found.add(buffer)
    return found


class Cotangents:
    def __init__(self, program: Program, active: Sequence[Buffer], given: Sequence[Buffer]) -> None:
        names = {buffer.name for buffer in (*program.inputs, *program.outputs, *program.temporaries)}

        def fresh(buffer: Buffer, writable: bool) -> Buffer:
            name = "d_" + buffer.name
            while name in names:
                name += "_"
            names.add(name)
            kind = Unseen if buffer.dtype.is_narrow_float else Buffer
            return kind(name, accumulator(buffer.dtype) if writable else buffer.dtype, buffer.shape, writable)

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
        parts = [
            widened(build.load(side[buffer], indices, valid)) if buffer in side else None
            for side in (self.given, self.finished)
        ]
        total = added(*parts)
        assert total is not None
        return total


def _add_whole(target: Buffer, source: Buffer) -> None:
    whole = [build.coordinate(target.shape, k) for k in range(len(target.shape))]
    build.store(target, whole, widened(build.load(source, whole)), combine=ops.ADD)
