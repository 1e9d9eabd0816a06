"""Let a loop that reduces one vector in each turn carry a vector, and reduce across its lanes once, at the end.

    total = for k, carrying total = 0:            lanes = for k, carrying lanes = zeros(16):
      total + sum(x[k * 16 :+ 16])        ->        lanes + x[k * 16 :+ 16]
                                                  total = sum(lanes)

Nothing else in the loop reads the total, so only the order of the terms changes. A score keeps its order, since another
plan must find the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.ir.nodes import Node, Program, Region, constant, count_uses
from lowering.ir.rewrite import Rewriter
from lowering.ops import control
from lowering.ops.functions import neutral
from lowering.ops.reductions import reduces_by
from lowering.rewriting.nests import nodes_with
from lowering.schedule.sites import Scheduler


def _reductions(loop: Node, lanes: int) -> dict[int, Node]:
    """By position, the reduction of a vector that each turn joins to a carried scalar."""
    (body,), found = loop.regions, {}
    for position, ((total,), step) in enumerate(zip(control.carried(loop), body.results)):
        if total.rank or step.op not in (ops.ADD, ops.MINIMUM, ops.MAXIMUM) or total not in step.args:
            continue
        if step.op is ops.ADD and not loop.op_as(ops.Loop).may_reorder:
            continue
        term = step.args[step.args[0] is total]
        if not reduces_by(term, step.op_as(ops.Function)) or term.dtype.is_narrow:
            continue
        (x,), uses = term.args, count_uses(body)
        if x.shape == (lanes,) and x.dtype is term.dtype and uses[total] == uses[step] == uses[term] == 1:
            found[position] = term
    return found


class _Carrier(Rewriter):
    def __init__(self, found: dict[Node, dict[int, Node]]) -> None:
        super().__init__()
        self.found = found

    def control(self, node: Node) -> Sequence[Node]:
        if not (terms := self.found.get(node)):
            return super().control(node)
        (old,), first, left = node.regions, self.all(control.initial(node)), dict[int, Node]()
        functions = {k: term.op_as(ops.Reduce).combine for k, term in terms.items()}
        for k, term in terms.items():
            start, vector, unit = first[k], term.args[0].type, neutral(functions[k], term.dtype)
            continues = reduces_by(start, functions[k]) and start.args[0].type == vector
            first[k] = start.args[0] if continues else build.full(vector, unit)
            if not continues and constant(start) != unit:
                left[k] = start
        results = tuple(terms[k].args[0] if k in terms else own for k, own in enumerate(old.results))
        turn = Region(old.params, old.effects, results)

        def body(counter: Node, *carried: Node) -> list[Node]:
            unread = [old.params[1 + k] if k in terms else own for k, own in enumerate(carried)]
            values = self.inline(turn, [counter, *unread])
            return [functions[k](carried[k], own) if k in terms else own for k, own in enumerate(values)]

        last = build.control(node.op, [*self.all(control.head(node)), *first], [body])
        totals = [build.reduce(own, functions[k]) if k in terms else own for k, own in enumerate(last)]
        return [functions[k](left[k], own) if k in left else own for k, own in enumerate(totals)]


def reduce_across_last(plan: Program, scheduler: Scheduler) -> Program:
    found = {loop: own for loop in nodes_with(plan, ops.Loop) if (own := _reductions(loop, scheduler.machine.lanes))}
    scores = sums_in_exponents(plan) if found else set()
    found = {loop: own for loop, own in found.items() if scores.isdisjoint(own.values())}
    return _Carrier(found).program(plan) if found else plan
