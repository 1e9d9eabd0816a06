"""Let each thread keep its own terms while a loop runs, and join them once, behind it.

    total = for chunk, carrying total:              terms = for chunk, carrying terms = 0:
      yield total + sum(f(chunk), axes)      ->       yield terms + f(chunk)
                                                    total = total + sum(terms, axes)

A reduction across threads costs more than most terms do, and its barriers keep the next step's loads from starting.
Nothing else reads the total while the loop runs, so only the order of the additions changes. So it is with extremes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.matrices import has_large_product, sides
from lowering.analysis.placement import Stage
from lowering.analysis.work import elements, trips
from lowering.ir.nodes import Node, Program, Region, count_uses, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL, INDEX, Type
from lowering.ops import control
from lowering.ops.contraction import label_sizes, labels, relabelled
from lowering.ops.functions import neutral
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


def _late_sums(loop: Node, uses: Counter[Node], in_order: Container[Node]) -> Iterator[tuple[int, _LateSum]]:
    (body,) = loop.regions
    for position, (total, step) in enumerate(zip(body.params[1:], body.results)):
        if step.op not in (ops.ADD, ops.MAXIMUM, ops.MINIMUM) or total not in step.args:
            continue
        if step.op is ops.ADD and not loop.op_as(ops.Loop).may_reorder:
            continue
        added = step.args[step.args[0] is total]
        is_private = uses[total] == uses[step] == uses[added] == 1 and added not in in_order
        is_wide = not total.dtype.is_narrow and total.dtype not in (BOOL, INDEX)
        found = _taken_apart(added) if is_private and is_wide and added.type == total.type else None
        if found and found.combine is step.op:
            yield position, found


class _Postponer(Rewriter):
    def __init__(self, known: Known, chosen: dict[Node, dict[int, _LateSum]]) -> None:
        super().__init__(known)
        self.chosen = chosen

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.chosen:
            return super().control(node)
        (old,), late, initial = node.regions, self.chosen[node], self.all(control.initial(node))
        yielded = tuple(late[k].terms if k in late else x for k, x in enumerate(old.results))
        changed = Region(old.params, old.effects, yielded)

        def body(counter: Node, *carried: Node) -> list[Node]:
            results = self.inline(changed, [counter, *carried])
            return [late[k].combine(carried[k], x) if k in late else x for k, x in enumerate(results)]

        def nothing(own: _LateSum) -> Node:
            return build.full(Type(own.terms.dtype, own.terms.shape), neutral(own.combine, own.terms.dtype))

        def joined(own: _LateSum, before: Node, terms: Node) -> Node:
            return own.combine(before, build.reduce(terms, own.combine, own.axes))

        first = [nothing(late[k]) if k in late else x for k, x in enumerate(initial)]
        results = build.control(node.op, [*self.all(control.head(node)), *first], [body])
        return [joined(late[k], initial[k], x) if k in late else x for k, x in enumerate(results)]


class _LateSums(StageRewriter):
    def __init__(self, plan: Program, scheduler: Scheduler) -> None:
        super().__init__(plan, scheduler.blocking.alignment)
        self.room = scheduler.blocking.elements
        self.in_order = sums_in_exponents(plan) if scheduler.options.repeats_scores else set()

    def rewrite(self, stage: Stage) -> None:
        if has_large_product(stage.body.roots, self.side):
            return self.keep(stage)
        uses, chosen = count_uses(stage.body), {}
        for loop in postorder(stage.body.roots):
            is_long = isinstance(loop.op, ops.Loop) and trips(loop) >= PIECES
            late = dict(_late_sums(loop, uses, self.in_order)) if is_long else {}
            if 0 < sum(elements(own.terms.shape) for own in late.values()) <= self.room:
                chosen[loop] = late
        if not chosen:
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: _Postponer(known, chosen).effects(stage.body), stage.is_cold)


def postpone_sums(program: Program, scheduler: Scheduler) -> Program:
    return _LateSums(program, scheduler).run()
