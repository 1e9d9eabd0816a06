"""Move short records whole, where a tile works on them a field at a time, with a record in each lane.

    y[rows, 0] = x[rows, 0] - x[rows, 5]              block = x[rows, :].T
    y[rows, 1] = x[rows, 2] * y[rows, 0]      ->      t[rows, 0] = block[0] - block[5]
                                                      t[rows, 1] = block[2] * t[rows, 0]
                                                      y[rows, :] = t[rows, :]

A field would be gathered or scattered, and whole records are transposed in registers. `slots` then lays the temporary
out field by field. No other iteration touches these rows, so it changes nothing to write them late, and all of each.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.work import elements, trips
from lowering.ir.nodes import Node, Program, Region, buffer_of, buffers, constant, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.shapes import joint_shape, varying
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import access, access_shape
from lowering.rewriting.conflicts import separates
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, counters_of, reopen
from lowering.schedule.sites import Scheduler, Site
from lowering.simplify.linear import affine
from lowering.thresholds import NEAR, PIECES, SHORT_AXIS


@dataclass(frozen=True)
class _Records:
    """The accesses of a tile to a buffer, all of which take the same `rows`, and some fields of each."""

    buffer: Buffer
    rows: tuple[Node, ...]
    accesses: tuple[Node, ...]

    @property
    def fields(self) -> tuple[int, ...]:
        return self.buffer.shape[len(self.rows) :]

    @property
    def rank(self) -> int:
        return max((row.rank for row in self.rows), default=0)

    @property
    def takes_single_fields(self) -> bool:
        indices = (index for node in self.accesses for index in access(node)[1][len(self.rows) :])
        return not any(x.rank for x in indices) and {len(access_shape(x)) for x in self.accesses} == {self.rank}

    def whole(self) -> list[Node]:
        """The indices of all their fields."""
        rank = self.rank + len(self.fields)
        rows = (build.unreduce(row, range(self.rank, rank)) if row.rank else row for row in self.rows)
        return [*rows, *(build.along(build.span(0, n), k, rank) for k, n in enumerate(self.fields, self.rank))]

    def assembled(self, body: Region) -> Node | None:
        """Their value, if they are so short that it is picked from the fields, each of which the tile stores once."""
        is_plain = (x.op == ops.Store(self.buffer) and constant(x.args[1]) is True for x in self.accesses)
        if not self.takes_single_fields:
            return None
        if len(self.fields) > 1 or self.fields[0] > NEAR or not all(is_plain) or {*self.accesses} - {*body.effects}:
            return None
        values = [x.args[0] for k in range(self.fields[0]) for x in self.accesses if constant(x.args[-1]) == k]
        if not len(values) == len({x.args[-1] for x in self.accesses}) == len(self.accesses) == self.fields[0]:
            return None
        found, *others = (build.unreduce(x, [self.rank]) if x.rank else x for x in values)
        for field, value in enumerate(others, 1):
            found = build.select(build.equal(self.whole()[-1], field), value, found)
        return found


def _trimmed(row: Node) -> Node:
    """Without the last dimensions of 1, which stand beside fields."""
    return build.view(row, range(max(varying(row.shape), default=-1) + 1))


def _fields_taken(node: Node, rows: int) -> int:
    return elements(joint_shape(index.shape for index in access(node)[1][rows:]))


def _times(region: Region) -> Iterator[tuple[Node, float]]:
    """Each access, and roughly how often it runs. One that a loop moves is taken with that loop's length."""
    loops = {x.regions[0].params[0]: trips(x) for x in postorder(region.roots) if isinstance(x.op, ops.Loop)}
    for node in postorder(region.roots):
        if isinstance(node.op, ops.Memory):
            yield node, math.prod(loops.get(own, 1) for own in node.free)


def _tile_of(statement: Node) -> tuple[list[Level], Region]:
    """The parallel loops that a statement begins with, and what is inside them."""
    nest, body = list[Level](), Region((), (statement,), ())
    while len(body.effects) == 1 and control.is_parallel(loop := body.effects[0]) and Level.of(loop).is_static:
        nest, body = [*nest, Level.of(loop)], loop.regions[0]
    return nest, body


def _records(nest: Sequence[Level], body: Region) -> Iterator[_Records]:
    """Those of which the tile takes a good part."""
    if not nest or nest[-1].role is not ops.Role.TILE or any(map(control.is_parallel, postorder(body.roots))):
        return
    by_buffer, counters = dict[Buffer, dict[Node, float]](), counters_of(nest)
    for node, times in _times(body):
        by_buffer.setdefault(buffer_of(node), {})[node] = times
    for buffer, accesses in by_buffer.items():
        first = access(next(iter(accesses)))[1]
        count = max((k for k, index in enumerate(first, 1) if not index.free.isdisjoint(nest[-1].params)), default=0)
        if len(found := {tuple(map(_trimmed, access(node)[1][:count])) for node in accesses}) > 1 or buffer.symbols:
            continue
        own = _Records(buffer, found.pop(), tuple(accesses))
        is_plain = all(affine(row) and row.free <= counters and row.rank in (0, own.rank) for row in own.rows)
        if not is_plain or not all(any(separates(level, row, counters) for row in own.rows) for level in nest):
            continue
        size, taken = math.prod(own.fields), (_fields_taken(node, count) for node in accesses)
        is_used = 1 < size <= SHORT_AXIS and sum(map(operator.mul, taken, accesses.values())) > max(size / PIECES, 1)
        if buffer.writable:
            is_short = all(_fields_taken(node, count) <= min(NEAR, size - 1) for node in accesses)
            is_short = is_short and (size > NEAR or buffer.dtype.bits > 8)  # bytes are as quick with masks
        else:
            is_short = own.takes_single_fields and size > NEAR  # fewer are shuffled as they are loaded
        if own.rank and is_used and is_short:
            yield own


class _Redirect(Substitution):
    def __init__(self, known: dict[Node, Node], homes: dict[Buffer, Buffer], read: Sequence[_Records]) -> None:
        super().__init__(known)
        self.homes, self.read = homes, {node: own for own in read for node in own.accesses}

    def visit(self, node: Node) -> Node:
        if (own := self.read.get(node)) is not None:
            valid, indices = access(node)
            block = build.load(own.buffer, self.all(own.whole()))
            turned = build.view(block, (*range(own.rank, block.rank), *range(own.rank)))
            return build.take(turned, self.all(indices[len(own.rows) :]), self(valid))
        if isinstance(node.op, ops.Memory) and node.op.buffer in self.homes:
            return self.remake(node, self.all(node.args), node.op.moved_to(self.homes[node.op.buffer]))
        return super().visit(node)


class _Mover(Materialiser):
    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler, self.outputs = scheduler, program.outputs
        self.found = {statement: list(_records(*_tile_of(statement))) for statement in program.body.effects}
        self.written: set[Buffer] = set()
        """By the statements so far."""

    def statement(self, statement: Node) -> None:
        found = list(filter(self.wants, self.found[statement]))
        self.move(statement, found) if found else self.lookup(statement)
        self.written.update(buffers([statement], ops.Store))

    def wants(self, own: _Records) -> bool:
        """A temporary is left to `slots`."""
        if own.buffer.writable and own.buffer not in self.outputs:
            return False
        return self.scheduler.agrees(Site.of("fields", f"the records of '{own.buffer.name}'", [own.buffer]), True)

    def move(self, statement: Node, found: Sequence[_Records]) -> None:
        nest, body = _tile_of(statement)
        earlier = {effect: self.lookup(effect) for effect in statement.regions[0].free}
        read = [own for own in found if not own.buffer.writable]
        assembled = {own: value for own in found if (value := own.assembled(body)) is not None}
        written = [own for own in found if own not in read and own not in assembled]
        homes = {own.buffer: self.temporary(own.buffer.name, own.buffer.dtype, own.buffer.shape) for own in written}

        def tile(mapped: Substitution, _: list[Level]) -> None:
            def copy(own: _Records, source: Buffer, target: Buffer) -> None:
                indices = mapped.all(own.whole())
                build.store(target, indices, build.load(source, indices))

            for own in written:
                if own.buffer.initial is not None or own.buffer in self.written:
                    copy(own, own.buffer, homes[own.buffer])
            known = earlier | {param: mapped(param) for param in counters_of(nest)}
            effects = tuple(x for x in body.effects if not any(x in own.accesses for own in assembled))
            values = _Redirect(known, homes, read).inline(Region((), effects, tuple(assembled.values())), ())
            for own, value in zip(assembled, values):
                build.store(own.buffer, mapped.all(own.whole()), value)
            for own in written:
                copy(own, homes[own.buffer], own.buffer)

        reopen(nest, tile)


def move_records(program: Program, scheduler: Scheduler) -> Program:
    mover = _Mover(program, scheduler)
    return mover.program(program) if any(mover.found.values()) else program
