"""Where ragged groups add into memory, give each worker a fixed *window* of the rows, and the groups that meet it.

    parallel g:                                    sweep window of rows, parallel g that meets it:
      y[first[g] : last[g]] += f(g)       ->         y[window] += f(g), where first[g] <= window < last[g]

Nothing proves that the groups lie apart, so one worker would otherwise have to take them all. The rows may also be
those of a table of indices, as in `y[tokens[first[g] : last[g]]]`. The statement does nothing else to the buffer, so
only the order of the additions changes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.matrices import reads_memory
from lowering.analysis.placement import may_not_end
from lowering.ir.nodes import Node, Program, buffer_of, constant, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.shapes import joint_shape
from lowering.ir.types import INDEX
from lowering.ops.access import access, access_shape
from lowering.rewriting.batching import Batcher, Divergent
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, can_follow, reopen, sums_of
from lowering.rewriting.slicing import Slicer, gather


@dataclass(frozen=True)
class _RaggedStore:
    """A store that takes `length` of `count` rows, from `first` on, along one of its axes."""

    store: Node
    levels: list[Level]
    args: list[Node]
    axis: int
    first: Node
    length: Node
    count: int

    def meets(self, start: Node, size: Node) -> Node:
        return build.minimum(start + size, self.first + self.length) > build.maximum(start, self.first)

    def around(self, level: Level, start: Node, size: Node) -> Level:
        """The loop in any order. If it counts the groups, from the first that meets the window to the last."""
        if isinstance(level.op, ops.Sweep):
            return level.in_any_order()
        meets, (begin, end) = self.meets(start, size), level.args
        if level.is_static and meets.free - {start, size} == {level.params[0]}:
            with contextlib.suppress(Divergent):
                groups = build.span(begin, constant(level.length))
                flags = Batcher({level.params[0]: groups}, groups.shape).whole(meets)
                least = build.reduce(build.select(flags, groups, end), ops.MINIMUM, [0])
                most = build.reduce(build.select(flags, groups + 1, begin), ops.MAXIMUM, [0])
                begin, end = build.maximum(least, begin), build.minimum(most, end)
        return Level(level.op, (begin, end), level.params).in_any_order()

    def window(self, start: Node, size: Node) -> None:
        start.name, size.name = "window", "tile"

        def group(mapped: Substitution, _: list[Level]) -> None:
            meets = build.cast(mapped(self.meets(start, size)), INDEX)
            build.parallel(start, start + meets, functools.partial(self.add, mapped, start, size))

        reopen([self.around(level, start, size) for level in self.levels], group)

    def add(self, mapped: Substitution, start: Node, size: Node, again: Node) -> None:
        """`again` equals `start`. The terms depend on it, which keeps them inside the loop that it counts."""
        (value, valid, *indices), (first, length) = mapped.all(self.args), mapped.all([self.first, self.length])
        axis, rank = self.axis, len(access_shape(self.store))
        positions = build.span(again - first, size)
        # A row that is not the group's repeats one that is, and is then left out.
        slicer = Slicer(build.maximum(build.minimum(positions, length - 1), 0), [(value, axis), (valid, axis)])
        is_own = build.along((positions >= 0) & (positions < length), axis, rank)

        def in_window(index: Node) -> Node:
            picks = build.coordinates(index.shape)
            picks[axis : axis + 1] = [build.along(build.span(start - first, size), axis, rank)]
            return gather(index, picks, rank)

        build.restate(self.store, [slicer.cut(value, axis), slicer.cut(valid, axis) & is_own, *map(in_window, indices)])


def _rows(store: Node, indices: Sequence[Node], length: Node) -> tuple[Node, int] | None:
    """Where a run of that length starts, and how many rows it is taken from, if the indices follow nothing else."""
    along = [(x, count) for x, count in zip(indices, buffer_of(store).shape) if length in x.shape]
    parts = list(postorder([x for x, _ in along], within=lambda node: length in node.shape))
    spans = [node for node in parts if isinstance(node.op, ops.Span)]
    is_plain = all(isinstance(x.op, ops.Span | ops.View | ops.Elementwise | ops.Load) for x in parts)
    if len(spans) != 1 or not is_plain or not reads_memory(spans[0].args[0]):
        return None
    # A masked load may pass the end of its table, which then says nothing of the number of rows.
    (span,), loads = spans, (x for x in parts if isinstance(x.op, ops.Load) and constant(access(x)[0]) is True)
    if any(not span.args[0].free.isdisjoint(x.free) for x in indices if length not in x.shape):
        return None  # another index tells the groups apart
    tables = [own for load in loads for own in zip(access(load)[1], buffer_of(load).shape)]
    counts = (count for x, count in along + tables if span in (x, *x.args[: isinstance(x.op, ops.View)]))
    return next(((span.args[0], count) for count in counts), None)


def _ragged(store: Node, nest: Sequence[Level | None]) -> _RaggedStore | None:
    """A sweep over the group is taken in one piece."""
    levels = [level for level in nest if level is not None]
    params = {param for level in levels for param in level.params}
    if len(levels) < len(nest) or not store.free <= {store, *params} or may_not_end(store):
        return None
    sweeps = [level for level in levels if isinstance(level.op, ops.Sweep) and not level.is_static]
    whole = Substitution({old: new for own in sweeps for old, new in zip(own.params, (build.index(0), own.length))})
    args, kept = whole.all(store.args), [level for level in levels if level not in sweeps]
    if not all(level.is_static for level in kept):
        return None
    tiles = {param for level in kept for param in level.params}
    shape = joint_shape(x.shape for x in args)
    ragged = [(axis, length) for axis, length in enumerate(shape) if isinstance(length, Node) and length not in tiles]
    if len(ragged) != 1 or len(shape) != len(access_shape(store)):
        return None
    ((axis, length),) = ragged
    rows = _rows(store, args[2:], length) if all(own.params[1] is access_shape(store)[axis] for own in sweeps) else None
    return rows and _RaggedStore(store, kept, args, axis, rows[0], length, rows[1])


class _RowWindows(Materialiser):
    def statement(self, statement: Node) -> None:
        sums = ((store, nest) for store, nest in sums_of(statement) if can_follow(statement, [store]))
        found = [own for store, nest in sums if (own := _ragged(store, nest))]
        self.memo.update((own.store, own.store) for own in found)
        self.lookup(statement)
        for own in found:
            with build.setting(source=own.store.source):
                build.control(ops.Sweep(parallel=True, role=ops.Role.TILE), [build.index(own.count)], [own.window])


def add_in_windows(program: Program) -> Program:
    if not any(node.lengths for node in postorder(program.body.roots)):
        return program
    return _RowWindows().program(program)
