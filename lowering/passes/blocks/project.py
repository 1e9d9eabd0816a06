"""Turn sweeps into loops over numbered blocks, and their guards into ranges of blocks.

    sweep keys, step 64:                      for block in [0, tile):         full, with the mask taken as true
      if any(query >= key): step      ->      for block in [tile, tile + 1):  mixed

Intervals give two conditions on a block: that the predicate may hold somewhere in it, and that it must hold everywhere.
Where both solve to ranges, the ranges become loops. Otherwise one loop tests each block.
A processor tests the blocks of a very long axis a group at a time first.

The derivative of a fold may come as loops over numbered blocks already. Their ranges are found in the same way.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.analysis.boxes import Boxes
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import nest_of
from lowering.analysis.predicates import assuming, does_nothing, given
from lowering.analysis.ranges import Range, Solver
from lowering.analysis.work import estimate, share_of_partition
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, Region, constant, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.types import BOOL
from lowering.machine import Machine
from lowering.ops import Blocks, control
from lowering.ops.dynamic import symbol_of
from lowering.passes.blocks.folds import describe
from lowering.passes.tiling.distribute import chunk_of
from lowering.schedule.sites import Scheduler
from lowering.thresholds import ENOUGH_ITEMS, LONG_AXIS, PIECES, VECTOR

Advance = Callable[..., Sequence[Node]]


def _guard(body: Region) -> Node | None:
    """The `if` that makes up a guarded body. An inner sweep of one chunk leaves a like one, which may guard less."""
    nodes = {*body.effects, *(result.args[0] for result in body.results if isinstance(result.op, ops.Result))}
    found = [node for node in nodes if isinstance(node.op, ops.If) and node.args[0].op is ops.HINT]
    if len(found) != 1 or not (hint := found[0].args[0]).free.isdisjoint(body.bound - {*body.params[:2]}):
        return None
    return found[0] if does_nothing(body, body.params[2:], {hint: build.const(False, BOOL)}) else None


def _predicates(condition: Node) -> list[Node]:
    if condition.op in (ops.HINT, ops.AND):
        return [part for arg in condition.args for part in _predicates(arg)]
    return [condition.args[0] if isinstance(condition.op, ops.Reduce) and condition.op.combine is ops.OR else condition]


def _unhinted(predicate: Node) -> Node:
    """Of `mask | hint(rows)`, the mask. A block is full only where that holds, so full blocks need not compute it."""
    is_hinted = predicate.op is ops.OR and predicate.args[1].op is ops.HINT
    return predicate.args[0] if is_hinted else predicate


def _somewhere(predicates: Sequence[Node]) -> Node:
    """Whether each holds for some element. A mask is tested apart from its hinted rows, since heads may share it."""
    sides = (own.args if _unhinted(own) is not own else (own,) for own in predicates)
    tests = (functools.reduce(operator.or_, (build.reduce(side, ops.OR) for side in own)) for own in sides)
    return functools.reduce(operator.and_, tests)


def _edges(some: Range, every: Range) -> tuple[Node, Node, Node, Node]:
    """Where the mixed blocks begin, the full ones begin and end, and the mixed ones end."""
    end = build.maximum(some.end, some.begin)
    first = build.minimum(build.maximum(every.begin, some.begin), end)
    last = build.maximum(build.minimum(every.end, end), first)
    if every.begin is some.begin:
        first, last = some.begin, build.maximum(build.minimum(every.end, some.end), some.begin)
    elif every.end is some.end:
        last = end
    return some.begin, first, last, some.end


def _hint_of_steps(loop: Node) -> Node | None:
    """Of an ordered loop from 0: the one guard that depends on its counter, and on nothing else that changes."""
    if not isinstance(loop.op, ops.Loop) or not loop.types or loop.op.blocks or constant(loop.args[0]) != 0:
        return None
    (body,) = loop.regions
    hints = {node.args[0] for node in body.nodes if isinstance(node.op, ops.If) and node.args[0].op is ops.HINT}
    found = [hint for hint in hints if hint.free - loop.free == {body.params[0]}]
    return found[0] if len(found) == 1 else None


class _Projector(Rewriter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Sweep):
            hint = _hint_of_steps(node)
            return (hint is not None and self.in_ranges(node, hint)) or super().control(node)
        (length, *carried), step, old = self.all(node.args), node.op.step, node.regions[0]
        count = build.ceil_div(length, step)
        if control.is_grid(node) or (control.role(node) is ops.Role.TILE and _guard(old) is None):

            def each(block: Node, *values: Node) -> list[Node]:
                block.name = "tile"
                return self.inline(old, [*chunk_of(block, step, length), *values])

            if constant(count) == 1 and not control.is_grid(node):
                return self.inline(old, [build.index(0), length, *carried])
            op = ops.Loop(grid=node.op.grid, parallel=node.op.parallel, fields=node.op.fields, unordered=bool(carried))
            return build.loop(0, count, carried, each, op)
        return _Sweep(self, node, length).run(carried)

    def in_ranges(self, loop: Node, hint: Node) -> Sequence[Node] | None:
        """None unless the guard solves to ranges. A skipped step still runs what stands outside the guard."""
        (body,), (zero, count, *carried), predicates = loop.regions, self.all(loop.args), _predicates(hint)
        lengths = {d for own in predicates for d in own.shape if isinstance(d, Node) and body.params[0] in d.free}
        if not all(isinstance(length.op, ops.Extent) for length in lengths):
            return None
        whole = {length: build.index(length.op_as(ops.Extent).capacity) for length in lengths}
        fits = [length.args[0] >= capacity for length, capacity in whole.items()]
        number, boxes = control.counter(zero, count), Boxes()
        placed = self.inline(Region(body.params[:1], (), tuple(substitute([*predicates, *fits], whole))), [number])
        must = functools.reduce(operator.and_, (boxes.of(own)[0] for own in placed))
        may = functools.reduce(operator.and_, (boxes.of(own)[1] for own in placed[: len(predicates)]))
        solver = Solver(number, count)
        some, every = solver.where(may), solver.where(must)
        if not some.exact or not every.exact:
            return None
        self.notes.append(f"{describe(predicates[0])} is solved for ranges of skipped, full and mixed blocks")
        taken = {hint: build.const(True, BOOL)}
        full = given(given(body, functools.reduce(operator.or_, (assuming(p, True) for p in predicates), taken)), whole)
        skipped = given(body, {hint: build.const(False, BOOL)})
        begin, first, last, end = _edges(some, every)
        runs = [(begin, first, body, Blocks.MIXED), (first, last, full, Blocks.FULL), (last, end, body, Blocks.MIXED)]
        around = (zero, begin, skipped, None), (build.maximum(begin, end), count, skipped, None)
        chunks = ops.Count.AT_RUN_TIME if constant(count) is None else constant(count)
        for low, high, own, kind in (
            runs if does_nothing(skipped, body.params[1:], {}) else (around[0], *runs, around[1])
        ):
            if constant(low < high) is not False:
                op = dataclasses.replace(loop.op_as(ops.Loop), blocks=kind, chunks=chunks if kind else None)
                carried, chunks = list(build.loop(low, high, carried, self.body(own), op)), None if kind else chunks
        return carried


class _Sweep:
    def __init__(self, projector: _Projector, node: Node, length: Node) -> None:
        self.projector, self.length, self.step = projector, length, node.op_as(ops.Chunked).step
        self.body, self.guard = node.regions[0], _guard(node.regions[0])
        self.count, self.whole = build.ceil_div(length, self.step), length // self.step
        has_tail = constant(length) and self.whole is not self.count
        if has_tail and has_large_product(self.body.roots, projector.machine.matrix_rows):
            # Alone in its loop, the last chunk would have a short shape of its own, which a matrix unit may not take.
            self.whole = build.maximum(self.whole - 1, 0)
        if 1 < self.step <= VECTOR and projector.machine.near_bytes and share_of_partition(length):
            # A processor guesses wrong where each loop over a short row ends, which costs more than masks for all.
            self.whole = build.index(0)
        self.counted = control.role(node) is not ops.Role.SUM or self.guard is not None
        self.op = ops.Loop(fields=node.op_as(ops.Sweep).fields, unordered=not self.counted)
        self.first = True
        # A last chunk of a dynamic length is padded to a whole one. In pieces, it wastes less.
        is_cut = bool(symbol_of(length)) and not projector.machine.matrix_rows and self.step >= PIECES * VECTOR
        self.piece = self.step // PIECES if is_cut else self.step

    def block(self, body: Region, is_whole: bool) -> Advance:
        def step(number: Node, *carried: Node) -> Sequence[Node]:
            if is_whole and upper(number) >= upper(self.whole) > 0:
                number = build.minimum(number, upper(self.whole) - 1)  # the same number, but provably within bounds
            start, size = chunk_of(number, self.step, self.length)
            return self.projector.inline(body, [start, build.index(self.step) if is_whole else size, *carried])

        return step

    def in_pieces(self, body: Region) -> Advance:
        """For the short last block."""

        def step(number: Node, *carried: Node) -> Sequence[Node]:
            start, size = chunk_of(number, self.step, self.length)

            def piece(count: Node, *carried: Node) -> Sequence[Node]:
                offset, length = chunk_of(count, self.piece, size)
                return self.projector.inline(body, [start + offset, length, *carried])

            return build.loop(0, build.ceil_div(size, self.piece), carried, piece, self.op)

        return step if self.piece < self.step else self.block(body, False)

    def loop(self, begin: Node, end: Node, carried: Sequence[Node], step: Advance, kind: Blocks) -> Sequence[Node]:
        if constant(begin < end) is False:
            return carried
        op = self.op
        if self.counted:
            chunks = ops.Count.AT_RUN_TIME if constant(self.count) is None else constant(self.count)
            cuts = (symbol_of(self.length), self.step) if symbol_of(self.length) else None
            op = dataclasses.replace(op, blocks=kind)
            op = dataclasses.replace(op, chunks=chunks, cuts=cuts) if self.first else op
        self.first = False

        def named(number: Node, *values: Node) -> Sequence[Node]:
            number.name = "chunk"
            return step(number, *values)

        return build.loop(begin, end, carried, named, op)

    def run(self, carried: Sequence[Node]) -> Sequence[Node]:
        zero = build.index(0)
        if self.guard is None:
            carried = self.loop(zero, self.whole, carried, self.block(self.body, True), Blocks.FULL)
            return self.loop(self.whole, self.count, carried, self.in_pieces(self.body), Blocks.FULL)
        hint = self.guard.args[0]
        predicates, taken = _predicates(hint), {hint: build.const(True, BOOL)}
        strict = list(map(_unhinted, predicates))
        mixed = self.block(given(self.body, taken), False)
        everywhere = functools.reduce(operator.or_, (assuming(p, True) for p in (*predicates, *strict)), taken)
        full = self.block(given(self.body, everywhere), True)

        number = control.counter(zero, self.count)
        start = number * self.step
        size = build.index(self.step) if self.whole is self.count else build.minimum(self.length - start, self.step)
        boxes = Boxes()
        placed = self.projector.inline(Region(self.body.params[:2], (), (*strict, *predicates)), [start, size])
        must = functools.reduce(operator.and_, (boxes.of(p)[0] for p in placed[: len(strict)]))
        may = functools.reduce(operator.and_, (boxes.of(p)[1] for p in placed[len(strict) :]))
        if self.whole is not self.count:
            must = must & (number < self.whole)
        solver = Solver(number, self.count)
        some, every = solver.where(may), solver.where(must)
        what = describe(predicates[0])
        if some.exact and every.exact:
            self.projector.notes.append(f"{what} is solved for ranges of skipped, full and mixed blocks")
            begin, first, last, end = _edges(some, every)
            carried = self.loop(begin, first, carried, mixed, Blocks.MIXED)
            carried = self.loop(first, last, carried, full, Blocks.FULL)
            return self.loop(last, end, carried, mixed, Blocks.MIXED)

        self.projector.notes.append(f"{what} is tested block by block")
        # Where only hinted rows stand in the way of ranges, a test of every element would find nothing more.
        masks = placed[: len(strict)]
        is_nearly_exact = strict != predicates and all(solver.where(boxes.of(mask)[1]).exact for mask in masks)
        somewhere = build.const(True, BOOL) if is_nearly_exact else _somewhere(predicates)

        def tested(position: Node, *values: Node) -> Sequence[Node]:
            start, size = chunk_of(position, self.step, self.length)
            (exactly,) = self.projector.inline(Region(self.body.params[:2], (), (somewhere,)), [start, size])
            may_here, must_here = substitute([may, must], {number: position})

            def partly() -> Sequence[Node]:
                return build.branch(
                    exactly, lambda: mixed(position, *values), lambda: values, ops.If(blocks=(Blocks.MIXED, None))
                )

            def visited() -> Sequence[Node]:
                return build.branch(
                    must_here, lambda: full(position, *values), partly, ops.If(blocks=(Blocks.FULL, None))
                )

            return build.branch(may_here, visited, lambda: values)

        group = min(PIECES * LONG_AXIS // self.step, ENOUGH_ITEMS)
        is_long = group >= PIECES and estimate(self.length) > VECTOR * group * self.step
        reads_all = any(isinstance(x.op, ops.Reduce) and x.dtype is BOOL for x in postorder([may]))
        if not self.projector.machine.near_bytes or not is_long or reads_all:
            return self.loop(some.begin, some.end, carried, tested, Blocks.TESTED)

        def tested_group(position: Node, *values: Node) -> Sequence[Node]:
            masks = self.projector.inline(
                Region(self.body.params[:2], (), tuple(predicates)), chunk_of(position, group * self.step, self.length)
            )
            ends = build.maximum(position * group, some.begin), build.minimum((position + 1) * group, some.end)
            return build.branch(
                functools.reduce(operator.and_, (boxes.of(mask)[1] for mask in masks)),
                lambda: self.loop(*ends, values, tested, Blocks.TESTED),
                lambda: values,
            )

        return self.loop(some.begin // group, build.ceil_div(some.end, group), carried, tested_group, Blocks.TESTED)


class _FixedGrids(Rewriter):
    """A grid starts at 0, and has room for the bucket's longest lengths. Then a loop of no step or one does an item."""

    def control(self, node: Node) -> Sequence[Node]:
        if not control.is_grid(node):
            return super().control(node)
        self.enter(nest_of(node), [])
        return ()

    def enter(self, loops: Sequence[Node], items: Sequence[Node]) -> None:
        if len(items) == len(loops):
            return self.work(loops, items, [])
        loop = loops[len(items)]
        most = upper(control.length(loop))
        build.loop(0, most, (), lambda item: self.enter(loops, [*items, item]), loop.op_as(ops.Loop))

    def work(self, loops: Sequence[Node], items: Sequence[Node], counters: Sequence[Node]) -> None:
        if len(counters) == len(loops):
            params = tuple(loop.regions[0].params[0] for loop in loops)
            self.inline(Region(params, loops[-1].regions[0].effects, ()), counters)
            return
        (begin, end), item = loops[len(counters)].args, items[len(counters)]

        def step(counter: Node) -> None:
            self.work(loops, items, [*counters, counter])

        if constant(begin) is not None and constant(end) is not None:
            step(begin + item)
        else:
            build.loop(begin + item, build.minimum(begin + item + 1, end), (), step)


def project(program: Program, scheduler: Scheduler) -> Program:
    projected = _Projector(scheduler.machine).program(program)
    is_shifted = any(control.is_grid(node) and constant(node.args[0]) != 0 for node in projected.body.reached)
    return _FixedGrids().program(projected) if program.buckets or is_shifted else projected
