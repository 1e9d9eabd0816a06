"""Where the cotangents of buffers live in the backward program."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lowering.ir import build
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program
from lowering.ir.shapes import access
from lowering.ir.types import Buffer, accumulator
from lowering.rewriting.nests import Level, statements
from lowering.schedule.grids import separates
from lowering.transforms.gradients.rules import added, widened


def _overwritten(program: Program) -> set[Buffer]:
    """The buffers in which a store may replace a value that mattered."""
    found: set[Buffer] = set()
    stores: dict[Buffer, list[Node]] = {}
    for effect, nest in statements(program.body):
        if effect.op == "load":
            found.add(effect.attrs["buffer"])
        elif effect.op == "while":
            found.update(
                inner.attrs["buffer"]
                for region in effect.regions
                for inner, _ in statements(region)
                if "buffer" in inner.attrs
            )
        elif effect.op == "store":
            stores.setdefault(effect.attrs["buffer"], []).append(effect)
            levels: list[Level] = [level for level in nest if level is not None]
            for k, level in enumerate(levels):
                inner = frozenset(param for own in levels[k:] for param in own.params) | {
                    p for p in effect.free if p.op != "param" or p.attrs["bounds"] is None
                }
                apart = level.attrs.get("parallel") or any(
                    separates(level, index, inner) for index in access(effect)[1]
                )
                if not apart and effect.attrs["combine"] != "add":
                    found.add(effect.attrs["buffer"])
    for buffer, own in stores.items():
        for a, b in itertools.combinations(own, 2):
            ranges = zip(map(bounds, access(a)[1]), map(bounds, access(b)[1]))
            if b.attrs["combine"] != "add" and not any(x[1] < y[0] or y[1] < x[0] for x, y in ranges):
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
            return Buffer(name, accumulator(buffer.dtype) if writable else buffer.dtype, buffer.shape, writable)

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
        buffer = load.attrs["buffer"].home
        build.store(self.results.get(buffer) or self.working[buffer], indices, cotangent, valid, "add")

    def undo(self, store: Node, indices: Sequence[Node], valid: Node) -> Node:
        """The cotangent of a stored value."""
        buffer, combine = store.attrs["buffer"], store.attrs["combine"]
        if buffer in self.changing:
            found = build.load(self.working[buffer], indices, valid)
            if combine != "add":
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
    build.store(target, whole, widened(build.load(source, whole)), combine="add")
