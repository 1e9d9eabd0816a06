"""Combine the elements of a chunk in a tree, so that an author's own monoid runs on whole vectors.

    for i in range(size):                     x = combine(x[0::2], x[1::2])
      total = combine(total, x[i])    ->      x = combine(x[0::2], x[1::2])      and so on, until one is left

`combine` is associative, neighbours keep their order, and what a short chunk lacks is filled with the identity.
On a CPU, a long chunk is first transposed, so that each lane combines a run of neighbours by itself.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.machine import Machine
from lowering.ops import control
from lowering.ops.movement import aligned
from lowering.rewriting.batching import Batcher, Divergent, elements_at
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.sizes import wants_tree


def _for_each(region: Region, batches: Sequence[Node], count: int) -> list[Node]:
    """A region's results for a batch of each of its parameters."""
    batcher = Batcher(dict(zip(region.params, batches)), (count,))
    return [batcher.whole(result) for result in region.results]


def _tree(fold: Node, machine: Machine, start: Node, size: Node) -> Sequence[Node]:
    combine, count = fold.regions[1], 1 << max(fold.op_as(ops.Fold).step - 1, 1).bit_length()
    places = [build.span(0, count // 2) * 2 + side for side in (0, 1)]

    def filled(place: Node) -> list[Node]:
        is_real, batcher = place < size, Batcher({}, place.shape)
        return [
            build.select(aligned(is_real, place.shape, empty.rank), own, batcher.lifted(empty))
            for own, empty in zip(elements_at(fold, start + place, is_real), control.initial(fold))
        ]

    def total(sides: Iterable[list[Node]]) -> list[Node]:
        return _levels(combine, _for_each(combine, [x for side in sides for x in side], count // 2), count // 2)

    # A whole chunk needs no filling, so what is the same for all its elements stays a constant.
    def whole() -> list[Node]:
        if machine.spreads_ops or count < machine.lanes**2:
            return total(elements_at(fold, start + place) for place in places)
        return _in_runs(fold, start, count // machine.lanes, machine.lanes)

    return build.branch(size < count, lambda: total(map(filled, places)), whole)


def _held(fields: Iterable[Node]) -> list[Node]:
    return [build.emit(ops.Copy(), field) if constant(field) is None else field for field in fields]


def _in_runs(fold: Node, start: Node, runs: int, length: int) -> list[Node]:
    """Each lane takes a run of neighbours. After one transposition, the first levels need no shuffle and no memory."""
    combine, shape = fold.regions[1], (runs, length)
    held = _held(elements_at(fold, start + (build.coordinate(shape, 0) * length + build.coordinate(shape, 1))))
    turned = [build.view(x, (1, 0, *range(2, x.rank))) for x in held]
    parts = [[build.take(x, [build.index(k)], inside=True) for x in turned] for k in range(length)]
    while len(parts) > 1:
        parts = [_for_each(combine, [*a, *b], runs) for a, b in zip(parts[::2], parts[1::2])]
    return _levels(combine, parts[0], runs)


def _levels(combine: Region, fields: Sequence[Node], count: int) -> list[Node]:
    while count > 1:
        count //= 2
        held = _held(fields)
        sides = [build.take_along(x, 0, build.span(0, count) * 2 + side) for side in (0, 1) for x in held]
        fields = _for_each(combine, sides, count)
    return [build.view(field, range(1, field.rank)) for field in fields]


class _Trees(Rewriter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine

    def control(self, node: Node) -> Sequence[Node]:
        if not wants_tree(node, self.machine):
            return super().control(node)
        try:
            summarize = build.region(control.chunk_params(node.args[0]), functools.partial(_tree, node, self.machine))
        except Divergent:
            return super().control(node)
        return build.control(node.op, self.all(node.args), [self.body(summarize), self.body(node.regions[1])])


def combine_in_trees(program: Program, scheduler: Scheduler) -> Program:
    is_wanted = any(wants_tree(node, scheduler.machine) for node in postorder(program.body.roots))
    return _Trees(scheduler.machine).program(program) if is_wanted else program
