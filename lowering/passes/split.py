"""Spread a long fold over the workers when the loops around it cannot keep them busy.

    s = fold over 8192      ->      for part in parallel(8): partial[part] = fold over its 1024
                                    s = combine(partial[0], ..., partial[7]), in order

`combine` is associative, and the parts keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Substitution, inline
from lowering.ops import control
from lowering.rewriting.nests import Level, NestRewriter, replay
from lowering.schedule.parts import choose_parts
from lowering.schedule.scheduler import Scheduler


class _Splitter(NestRewriter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def control(self, node: Node) -> Sequence[Node]:
        results = super().control(node)
        if not isinstance(node.op, ops.Fold) or not results:
            return results
        owners = {x.args[0] if isinstance(x.op, ops.Result) else None for x in results}
        fold = owners.pop()
        if owners or fold is None or not isinstance(fold.op, ops.Fold) or not all(map(self.can_stage, results)):
            return results
        if (count := choose_parts(fold, self, self.scheduler)) == 1:
            return results
        self.notes.append(f"the fold at {node.source} is split into {count} parts, which run in parallel")
        return self.split(fold, count)

    def split(self, fold: Node, count: int) -> Sequence[Node]:
        (summarize, combine), length, step = fold.regions, fold.args[0], fold.op_as(ops.Chunked).step
        each = build.ceil_div(length, count * step) * step
        bounds = build.index(0), build.index(count)
        part = control.counter(*bounds)
        part.name = "part"
        bodies = [lambda start, size: inline(summarize, [part * each + start, size]), lambda *x: inline(combine, x)]
        own = build.maximum(build.minimum(length - part * each, each), 0)
        partial = build.control(fold.op, [own, *control.initial(fold)], bodies)
        with self.within([*self.nest, Level(ops.Loop(parallel=True), bounds, (part,))]):
            loads = self.stage(partial, lambda region: replay(region.effects))

        def joined(position: Node, *carried: Node) -> list[Node]:
            return inline(combine, [*carried, *Substitution({part: position}).all(loads)])

        return build.loop(0, count, control.initial(fold), joined, ops.Loop(fields=control.fields(fold)))


def split_folds(program: Program, scheduler: Scheduler) -> Program:
    has_folds = any(isinstance(node.op, ops.Fold) for node in postorder(program.body.roots))
    return _Splitter(scheduler).program(program) if has_folds and scheduler.target.workers > 1 else program
