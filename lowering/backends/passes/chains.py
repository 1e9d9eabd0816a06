"""Add the parts of a long score one after another, and in parts of one size, in both passes of a gradient.

    fold over 4096: summarize q[:, part] @ k[:, part].T      ->      sweep over 4096, step 512: total += ...

The passes choose their blocks apart, and a weight is off by the factor `exp` of any difference in its score. Unlike a
fold, a sweep is never split among workers. Only the order of the additions changes.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ops import control
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.streams import adds_up, is_matrix_product


class _Chains(Rewriter):
    def __init__(self, sums: set[Node], step: int, accumulates: bool) -> None:
        super().__init__()
        self.sums, self.step, self.accumulates = sums, step, accumulates

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Fold) or not adds_up(node, self.sums):
            return super().control(node)
        summarize, combine = node.regions
        is_free = self.accumulates and all(map(is_matrix_product, self.sums.intersection(summarize.results)))

        def step(start: Node, size: Node, *totals: Node) -> list[Node]:
            return self.inline(combine, [*totals, *self.inline(summarize, [start, size])])

        op = ops.Sweep(fields=control.fields(node), role=ops.Role.SUM, step=0 if is_free else self.step)
        return build.control(op, self.all(node.args), [step])


def chain_scores(program: Program, scheduler: Scheduler, step: int, accumulates: bool) -> Program:
    """A matrix unit that `accumulates` adds each term to the running total, so its parts may have any size."""
    sums = sums_in_exponents(program) if scheduler.options.repeats_scores else set()
    return _Chains(sums, step, accumulates).program(program) if sums else program
