"""Emits the loops of a group of nests: over its rows, and innermost along the lanes.

A reduction keeps its totals in registers through the innermost loops that stay at the same results. If a loop
further out adds to them too, they wait in its stored value meanwhile.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from lowering import ops
from lowering.backends.native.fusion import LoopNest
from lowering.backends.native.groups import Group, shared_dims
from lowering.backends.native.lanes import width
from lowering.backends.native.llvm import Register, Variable
from lowering.backends.native.nests import Nests, fields_of
from lowering.backends.native.points import ORIGIN, Allocate, Point, Position, Storage, element_of
from lowering.backends.native.running import Running
from lowering.backends.native.sums import Sum
from lowering.backends.native.versions import versioned


def _own(nest: LoopNest, point: Point) -> Point:
    """A place in the group, as one of its nests counts the dimensions."""
    dims = shared_dims(nest)
    at = tuple(point.at[dims.index(d)] if d in dims else ORIGIN for d in range(len(nest.shape)))
    return point._replace(at=at, lane=None if point.lane is None else dims[point.lane])


def _summed(nest: LoopNest) -> set[int]:
    return {k for k, d in enumerate(shared_dims(nest)) if d >= nest.outer_rank}


class SharedLoops:
    def __init__(self, nests: Nests, group: Group, homes: Mapping[LoopNest, Storage], allocate: Allocate) -> None:
        """`homes` are for the values that something else reads."""
        self.nests, self.reader, self.f, self.group, self.homes = nests, nests.reader, nests.f, group, homes
        self.lanes = width(group.shape[group.lane], nests.cpu)
        self.sums = {nest: Sum(nests, nest, nest.node, self.lanes) for nest in group.nests if nest.summed is not None}
        self.cuts = self.layout()
        self.totals: dict[LoopNest, dict[Point, list[Variable]]] = {nest: {} for nest in self.sums}
        cumulating = (nest for nest in group.nests if isinstance(nest.node.op, ops.Cumulate))
        self.running = {nest: Running(nests, nest, allocate) for nest in cumulating}
        self.scalars: dict[LoopNest, Register] = {}
        """The results that have no dimensions."""

    def layout(self) -> list[tuple[int, int]]:
        """Each dimension, and the side of a block along it. Sums down long rows take several rows at once."""
        shape, lane = self.group.shape, self.group.lane
        copies = max(nest.copies for nest in self.sums) if self.sums else min(nest.copies for nest in self.group.nests)
        rows, vectors = [d for d in range(len(shape)) if d != lane], -(-shape[lane] // self.lanes)
        down = [max(own) for own in map(_summed, self.sums) if lane not in own and own]
        if copies > 1 and (fields := fields_of(shape, lane)):
            sides = {d: shape[d] for d in fields} | {lane: self.lanes}
        elif down and vectors >= 2 * copies:
            sides = {down[0]: copies, lane: self.lanes}
        else:
            sides = {d: max(copies // vectors, 1) for d in rows[-1:] if self.sums} | {lane: self.lanes * copies}
        return [(d, sides.get(d, 1)) for d in (*rows, lane)]

    def row_cut(self, nest: LoopNest) -> tuple[int, int] | None:
        """The innermost cut across rows, as a nest counts the dimensions."""
        return next(((shared_dims(nest)[d], side) for d, side in self.cuts[-2:-1]), None)

    def depth(self, nest: LoopNest) -> int:
        """From which cut on a reduction's results stay the same."""
        summed, shape = _summed(nest), self.group.shape
        moving = [k for k, (d, side) in enumerate(self.cuts, 1) if d not in summed and shape[d] >= 2 * side]
        return max(moving, default=0)

    def is_resumed(self, nest: LoopNest) -> bool:
        return any(d in _summed(nest) and self.group.shape[d] > side for d, side in self.cuts[: self.depth(nest)])

    def emit(self) -> None:
        for nest in filter(self.is_resumed, self.sums):
            self.clear(nest, self.homes[nest])
        self.enter(0, {}, {})

    def clear(self, nest: LoopNest, home: Storage) -> None:
        def unit(point: Point) -> None:
            self.reader.keep(home, point, self.sums[nest].unit_of(point.lanes))

        self.nests.each(nest.shape[: nest.outer_rank], home.lane, unit)

    def enter(self, depth: int, starts: dict[int, Position], lengths: dict[int, int]) -> None:
        def piece(start: dict[int, Position], length: dict[int, int], _: list[Register]) -> None:
            self.enter(depth + 1, starts | start, lengths | length)

        shape, cuts = self.group.shape, self.cuts[depth : depth + 1]
        reverse = any(self.group.directions.get(dim) for dim, _ in cuts)
        if not cuts:
            points = self.nests.points(len(shape), starts, lengths, self.group.lane, self.lanes)
            places = [(nest, _own(nest, point)) for nest in self.group.nests for point in points]
            versioned(self.reader, places, lambda: self.block(points))
        elif cuts[0][0] != self.group.lane:
            self.nests.blocks(shape, cuts, piece, reverse=reverse)
        else:
            ((lane, side),) = cuts
            breaks = self.nests.breaks([nest.node for nest in self.group.nests], shape[lane], side)
            self.nests.blocks(shape, cuts, piece, breaks=breaks, reverse=reverse)
            for running in self.running.values():
                running.end_lines()
        for nest in (nest for nest in self.sums if self.depth(nest) == depth):
            self.finish(nest)

    def block(self, points: list[Point]) -> None:
        for nest in self.group.nests:
            own = [_own(nest, point) for point in points]
            if nest in self.sums:
                self.add(nest, own)
            elif isinstance(nest.node.op, ops.Store):
                self.store(nest, own)
            else:
                self.compute(nest, own[:: -1 if nest in self.running and self.running[nest].op.reverse else 1])

    def compute(self, nest: LoopNest, points: list[Point]) -> None:
        reader, node = self.reader, nest.node
        for point in points:
            value = self.running[nest].advance(point) if nest in self.running else reader.compute(node, point)
            reader.known[node, point] = value = reader.resized(value, element_of(node))
            if nest in self.homes:
                reader.keep(self.homes[nest], point, value)

    def store(self, nest: LoopNest, points: list[Point]) -> None:
        assert nest.lane is not None
        for row, own in itertools.groupby(points, Point.row):
            with self.nests.unless_left_out(nest.node, nest.lane, row):
                for point in own:
                    self.reader.store(nest.node, point)

    def add(self, nest: LoopNest, points: list[Point]) -> None:
        """Neighbouring terms of one result go to different totals, so that none waits for the last."""
        total, terms = self.sums[nest], dict[Point, list[Point]]()
        for point in points:
            terms.setdefault(point.seen_by(nest.node, nest.summed_dims), []).append(point)
        for result, own in terms.items():
            totals = self.totals[nest].setdefault(result, [])
            ways = len(own) if self.depth(nest) < len(self.cuts) else 1
            totals += [self.f.variable(total.unit) for _ in range(ways - len(totals))]
            for variable, point in zip(itertools.cycle(totals), own):
                variable.set(total.added(variable.get(), [point]))

    def finish(self, nest: LoopNest) -> None:
        reader, total, node = self.reader, self.sums[nest], nest.node
        for result, totals in self.totals[nest].items():
            value = total.merged([variable.take() for variable in totals])
            if self.is_resumed(nest):
                value = reader.combine(total.op, node.dtype, reader.fetch(self.homes[nest], result), value)
            if node.rank:
                reader.keep(self.homes[nest], result, value)
            else:
                self.scalars[nest] = value
        self.totals[nest].clear()
