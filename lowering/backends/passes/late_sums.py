"""Let each lane or thread keep its own terms while a loop runs, and join them once, behind it.

    total = for chunk, carrying total:              terms = for chunk, carrying terms = 0:
      yield total + sum(f(chunk), axes)      ->       yield terms + f(chunk)
                                                    total = total + sum(terms, axes)

A reduction across lanes costs more than most terms do, and on a GPU its barriers keep the next loads from starting.
Nothing else reads the total while the loop runs, so only the order of the additions changes. So it is with extremes.
A score keeps its order, since another plan must find the same bits.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.matrices import has_large_product, sides
from lowering.analysis.placement import Stage
from lowering.analysis.work import elements, trips
from lowering.ir.nodes import Node, Program, Region, constant, count_uses, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL, INDEX
from lowering.ops import control
from lowering.ops.contraction import label_sizes, labels, relabelled
from lowering.ops.functions import neutral
from lowering.rewriting.nests import nodes_with
from lowering.rewriting.stages import Known, StageRewriter
from lowering.schedule.sites import Scheduler
from lowering.thresholds import PIECES


class _LateSum(NamedTuple):
    """`reduce(terms, combine, axes)` is what one step adds."""

    terms: Node
    combine: ops.Function
    axes: Sequence[int]


def _taken_apart(node: Node) -> _LateSum | None:
    if isinstance(node.op, ops.Reduce):
        return _LateSum(node.args[0], node.op.combine, node.op.axes)
    if not isinstance(node.op, ops.Contract) or min(sides(node)) > 1:
        return None
    (left, right, out), sizes = labels(node), label_sizes(node)
    order = max(left, right, key=len)
    if set(order) != set(sizes) or "".join(label for label in order if label in out) != out:
        return None
    term = node.op.term(*(relabelled(x, own, order) for x, own in zip(node.args, (left, right) * 2)))
    axes = [axis for axis, label in enumerate(order) if label not in out]
    return _LateSum(build.broadcast(term, tuple(sizes[label] for label in order)), ops.ADD, axes)


def _late_sums(loop: Node, in_order: Container[Node]) -> Iterator[tuple[int, _LateSum]]:
    (body,) = loop.regions
    for position, (total, step) in enumerate(zip(body.params[1:], body.results)):
        if step.op not in (ops.ADD, ops.MAXIMUM, ops.MINIMUM) or total not in step.args:
            continue
        if step.op is ops.ADD and not loop.op_as(ops.Loop).may_reorder:
            continue
        added = step.args[step.args[0] is total]
        if (found := _taken_apart(added)) is None or found.combine is not step.op or added.type != total.type:
            continue
        uses = count_uses(body)
        is_private = uses[total] == uses[step] == uses[added] == 1 and added not in in_order
        if is_private and not total.dtype.is_narrow and total.dtype not in (BOOL, INDEX):
            yield position, found


class _Postponer(Rewriter):
    def __init__(self, chosen: dict[Node, dict[int, _LateSum]], known: Known | None = None) -> None:
        super().__init__(known)
        self.chosen = chosen

    def control(self, node: Node) -> Sequence[Node]:
        if not (late := self.chosen.get(node)):
            return super().control(node)
        (old,), first, before = node.regions, self.all(control.initial(node)), dict[int, Node]()
        for k, own in late.items():
            start, unit = first[k], neutral(own.combine, own.terms.dtype)
            goes_on = start.op == ops.Reduce(own.combine, tuple(own.axes)) and start.args[0].type == own.terms.type
            first[k] = start.args[0] if goes_on else build.full(own.terms.type, unit)
            if not goes_on and constant(start) != unit:
                before[k] = start
        changed = Region(
            old.params, old.effects, tuple(late[k].terms if k in late else x for k, x in enumerate(old.results))
        )

        def body(counter: Node, *carried: Node) -> list[Node]:
            results = self.inline(
                changed, [counter, *(old.params[1 + k] if k in late else x for k, x in enumerate(carried))]
            )
            return [late[k].combine(x, carried[k]) if k in late else x for k, x in enumerate(results)]

        results = build.control(node.op, [*self.all(control.head(node)), *first], [body])
        totals = [build.reduce(x, late[k].combine, late[k].axes) if k in late else x for k, x in enumerate(results)]
        return [late[k].combine(before[k], x) if k in before else x for k, x in enumerate(totals)]


class _LateSums(StageRewriter):
    def __init__(self, plan: Program, scheduler: Scheduler) -> None:
        super().__init__(plan, scheduler.blocking.alignment)
        self.room = scheduler.blocking.elements
        self.in_order = sums_in_exponents(plan) if scheduler.options.repeats_scores else set()

    def rewrite(self, stage: Stage) -> None:
        if has_large_product(stage.body.roots, self.side):
            return self.keep(stage)
        chosen = {}
        for loop in postorder(stage.body.roots):
            is_long = isinstance(loop.op, ops.Loop) and trips(loop) >= PIECES
            late = dict(_late_sums(loop, self.in_order)) if is_long else {}
            if 0 < sum(elements(own.terms.shape) for own in late.values()) <= self.room:
                chosen[loop] = late
        if not chosen:
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: _Postponer(chosen, known).effects(stage.body), stage.is_cold)


def postpone_sums(program: Program, scheduler: Scheduler) -> Program:
    return _LateSums(program, scheduler).run()


def postpone_lane_sums(plan: Program, scheduler: Scheduler) -> Program:
    """For vector code, where a turn reduces one vector."""

    def one_vector(loop: Node, in_order: Container[Node]) -> dict[int, _LateSum]:
        return {k: own for k, own in _late_sums(loop, in_order) if own.terms.shape == (scheduler.machine.lanes,)}

    loops = [loop for loop in nodes_with(plan, ops.Loop) if one_vector(loop, ())]
    scores = sums_in_exponents(plan) if loops else set()
    return _Postponer({loop: one_vector(loop, scores) for loop in loops}).program(plan) if loops else plan
