"""Test a fold's blocks in earlier stages, so that its loops have no branches and can fetch ahead.

    for chunk in range(0, n), tested:             kinds[tile, chunk] = skipped, mixed or full
      if may: if must: full               ->      runs[tile, :]      = where each run begins, turns full, and ends
              else:    mixed                      for run in range(0, count[tile]):
                                                    for chunk in range(begin, middle): mixed
                                                    for chunk in range(middle, end):   full

A *run* is some mixed blocks and then some full ones, with no gap. The blocks keep their order. Grid items that the
tests do not tell apart, such as heads, share one table. Where only some of the tests do, the others are still shared.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Stage, may_not_end
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, Region, constant, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.types import BOOL, I32, INDEX, DType
from lowering.ops import Blocks
from lowering.rewriting.materialise import stored_dtype
from lowering.rewriting.stages import Known, StageRewriter, Table, extents
from lowering.schedule.sites import Scheduler
from lowering.scoping import assigned

_CODES = {Blocks.MIXED: 1, Blocks.FULL: 2}
"""A skipped block has 0."""
_MOST_CHUNKS, _MOST_ENTRIES = 1 << 13, 1 << 24

Path = dict[Node, int]
"""For each branch on the way to a block, which of its regions is taken."""


def _paths(region: Region, path: Path) -> Iterator[tuple[Blocks, Path]]:
    """The ways through the branches with which `project` tests a block."""
    owners = [*region.effects, *(x.args[0] for x in region.results if isinstance(x.op, ops.Result))]
    for branch in dict.fromkeys(owner for owner in owners if isinstance(owner.op, ops.If)):
        for position, kind in enumerate(branch.op_as(ops.If).blocks or (None, None)):
            taken = {**path, branch: position}
            yield from [(kind, taken)] if kind else _paths(branch.regions[position], taken)


def _holds(path: Path) -> Node:
    tests = (~branch.args[0] if position else branch.args[0] for branch, position in path.items())
    return functools.reduce(operator.and_, tests, build.const(True, BOOL))


@dataclass(frozen=True)
class _Tested:
    """A loop that tests its blocks."""

    loop: Node
    paths: dict[Blocks, Path]
    coordinates: tuple[Node, ...]
    """Those of the grid, and the counters of the loops around it, on which the tests depend."""

    @property
    def counter(self) -> Node:
        return self.loop.regions[0].params[0]

    @property
    def chunks(self) -> int:
        return extents([self.counter])[0]

    @property
    def kind(self) -> Node:
        begin, end = self.loop.args[:2]
        code = build.const(0, I32)
        for kind, path in self.paths.items():
            code = build.select(_holds(path), build.const(_CODES[kind], I32), code)
        return build.select((begin <= self.counter) & (self.counter < end), code, 0)

    def coordinates_of(self, test: Node) -> list[Node]:
        return [own for own in self.coordinates if own in test.free]

    def tests(self) -> list[Node]:
        """What gets a table: `kind`, or the tests that it is made of, if each is shared by several grid items."""

        def is_for_one_item(node: Node) -> bool:
            return node.free >= set(self.coordinates)

        def is_tabled(node: Node) -> bool:
            if self.counter not in node.free or node is self.counter:
                return False
            if not isinstance(node.op, ops.Function | ops.Cast) and node.op is not ops.SELECT:
                return True
            return not is_for_one_item(node) and any(part.rank for part in postorder([node]))

        def combined(node: Node) -> Sequence[Node]:
            return node.args if self.counter in node.free and not is_tabled(node) else ()

        found = list(filter(is_tabled, postorder([self.kind], combined)))
        return [self.kind] if any(map(is_for_one_item, found)) else found


def _word(test: Node) -> DType:
    """The type of its table. A TPU keeps scalars only in 32 bits."""
    return I32 if test.dtype is BOOL else stored_dtype(test)


def _fixed_counters(stage: Stage) -> Iterator[Node]:
    """Of the loops that always run from 0 to one end, as one over the heads that share a key does."""
    for node in postorder(stage.body.roots):
        if isinstance(node.op, ops.Loop) and constant(node.args[0]) == 0 and constant(node.args[1]):
            yield node.regions[0].params[0]


def _tested(loop: Node, stage: Stage) -> _Tested | None:
    """None if earlier stages cannot make the tests, or their table would be too large."""
    found = list(_paths(loop.regions[0], {}))
    tested = _Tested(loop, dict(found), ())
    if not found or len(tested.paths) < len(found) or bounds(tested.counter)[0] < 0:
        return None
    tests = [*loop.args[:2], *(branch.args[0] for _, path in found for branch in path)]
    free = frozenset().union(*(test.free for test in tests))
    step = () if stage.repeat is None else stage.repeat.regions[0].params
    outer = [*stage.coordinates, *(own for own in _fixed_counters(stage) if own is not tested.counter)]
    if not free <= {tested.counter, *outer, *step} or any(map(may_not_end, tests)):
        return None
    coordinates = tuple(own for own in outer if own in free)
    fits = tested.chunks <= _MOST_CHUNKS and math.prod(extents(coordinates)) * tested.chunks <= _MOST_ENTRIES
    return dataclasses.replace(tested, coordinates=coordinates) if fits else None


@dataclass(frozen=True)
class _Runs:
    tested: _Tested
    count: Table
    ends: tuple[Table, Table, Table]
    """For each run: its first chunk, its first full one, and the chunk after its last."""


class _Untester(Rewriter):
    def __init__(self, known: Known, tables: dict[Node, _Runs]) -> None:
        super().__init__(known)
        self.tables = tables
        self.path: Path = {}

    def control(self, node: Node) -> Sequence[Node]:
        if node in self.path:
            return self.inline(node.regions[self.path[node]], ())
        if node not in self.tables:
            return super().control(node)
        runs, op = self.tables[node], node.op_as(ops.Loop)
        item, (first, last) = self.all(runs.tested.coordinates), bounds(runs.tested.counter)

        def read(table: Table, place: Sequence[Node], least: int) -> Node:
            """The limits change nothing, and show that every chunk is within bounds."""
            return build.minimum(build.maximum(build.cast(table.load(place), INDEX), least), last + 1)

        def run(number: Node, *carried: Node) -> Sequence[Node]:
            number.name = "run"
            begin, middle, end = (read(table, [*item, number], first) for table in runs.ends)
            for kind, limits in ((Blocks.MIXED, (begin, middle)), (Blocks.FULL, (middle, end))):
                if kind in runs.tested.paths:
                    step = functools.partial(self.block, node.regions[0], runs.tested.paths[kind])
                    carried = build.loop(*limits, carried, step, ops.Loop(fields=op.fields, blocks=kind))
            return carried

        return build.loop(0, read(runs.count, item, 0), self.all(node.args[2:]), run, op)

    def block(self, body: Region, path: Path, *params: Node) -> list[Node]:
        with assigned(self, path={**self.path, **path}):
            return self.inline(body, params)


class _Tabulator(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        loops = (node for node in postorder(stage.body.roots) if isinstance(node.op, ops.Loop))
        wanted = (loop for loop in loops if loop.op_as(ops.Loop).blocks is Blocks.TESTED)
        found = (_tested(loop, stage) for loop in wanted if has_large_product(loop.regions[0].roots, self.side))
        tables = {tested.loop: self.runs(tested, self.tabulated(tested)) for tested in found if tested}
        if not tables:
            return self.keep(stage)
        self.notes.append("earlier stages test the blocks, and list the runs of those that are not skipped")
        self.launch(stage.coordinates, lambda known: _Untester(known, tables).effects(stage.body))

    def tabulated(self, tested: _Tested) -> dict[Node, Table]:
        """One stage for the tests that depend on the same coordinates."""
        groups: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
        for test in tested.tests():
            groups[(*tested.coordinates_of(test), tested.counter)].append(test)
        name = "kinds" if tested.tests() == [tested.kind] else "tests"
        tables = {x: self.table(name, _word(x), extents(own)) for own, group in groups.items() for x in group}

        def body(group: Sequence[Node], known: Known) -> None:
            for test, value in zip(group, substitute(group, known)):
                tables[test].store(list(known.values()), build.cast(value, _word(test)))

        for counters, group in groups.items():
            self.launch(counters, functools.partial(body, group))
        return tables

    def runs(self, tested: _Tested, tables: Mapping[Node, Table]) -> _Runs:
        items, chunks = extents(tested.coordinates), build.span(0, tested.chunks)
        count = self.table("runs", I32, items)
        begins, middles, ends = (
            self.table(name, I32, (*items, tested.chunks), is_filled=False) for name in ("begin", "middle", "end")
        )

        def how_many(mask: Node) -> Node:
            return build.reduce(build.cast(mask, I32), ops.ADD)

        def kinds(known: Known, places: Node) -> Node:
            """Of a vector of chunks. One before the first is skipped."""
            results = {}
            for test, table in tables.items():
                item = [known[own] for own in tested.coordinates_of(test)]
                results[test] = build.cast(table.load([*item, places], places >= 0), test.dtype)
            (codes,) = substitute([tested.kind], {**known, **results, tested.counter: places})
            return build.broadcast(build.select(places >= 0, codes, 0), places.shape)

        def body(known: Known) -> None:
            item = [known[own] for own in tested.coordinates]
            kind, before = kinds(known, chunks), kinds(known, chunks - 1)
            starts = (kind > 0) & (build.equal(before, 0) | (before > kind))
            numbers = build.cumulate(build.cast(starts, I32), ops.ADD, 0) - 1

            def each(run: Node) -> None:
                run.name = "run"
                inside = (kind > 0) & build.equal(numbers, build.cast(run, I32))
                begin = how_many(numbers < build.cast(run, I32))
                begins.store([*item, run], begin)
                middles.store([*item, run], begin + how_many(inside & build.equal(kind, _CODES[Blocks.MIXED])))
                ends.store([*item, run], begin + how_many(inside))

            count.store(item, how_many(starts))
            build.parallel(0, build.minimum(build.cast(how_many(starts), INDEX), tested.chunks), each)

        self.launch(tested.coordinates, body)
        return _Runs(tested, count, (begins, middles, ends))


def list_runs(program: Program, scheduler: Scheduler) -> Program:
    return _Tabulator(program, scheduler.machine.matrix_rows).run()
