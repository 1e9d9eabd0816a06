"""Spread a long fold over the workers when the loops around it cannot keep them busy.

    s = fold over 8192      ->      for part in parallel(8): partial[part] = fold over its 1024
                                    s = combine(partial[0], ..., partial[7]), in order

`combine` is associative, and the parts keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering.analysis.work import Work, estimate
from lowering.ir import build, control
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Substitution, inline
from lowering.options import Options
from lowering.rewriting.nests import Level, NestRewriter, replay
from lowering.targets import Target

_WORTH_A_PART = 1 << 17


class _Splitter(NestRewriter):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.workers = target.workers

    def control(self, node: Node) -> Sequence[Node]:
        results = super().control(node)
        fold = next((x.args[0] for x in results if x.op == "result"), None) if node.op == "fold" else None
        if fold is None or fold.op != "fold" or self.items >= self.workers or not all(map(self.can_stage, results)):
            return results
        tiles = {level.params[1]: level.attrs["step"] for level in self.nest if level.op == "sweep"}
        chunks = -(-estimate(fold.args[0]) // fold.attrs["step"])
        # More parts than workers, since a mask may leave some parts nothing to do.
        count = min(4 * self.workers // self.items, chunks // 4, int(Work(results, tiles).total) // _WORTH_A_PART)
        if count < 2 or any(x.op != "result" or x.args[0] is not fold for x in results):
            return results
        self.notes.append(f"the fold at {node.source} is split into {count} parts, which run in parallel")
        return self.split(fold, count)

    def split(self, fold: Node, count: int) -> Sequence[Node]:
        (summarize, combine), length, step = fold.regions, fold.args[0], fold.attrs["step"]
        each = build.ceil_div(length, count * step) * step
        bounds = build.index(0), build.index(count)
        part = control.counter(*bounds)
        part.name = "part"
        bodies = [lambda start, size: inline(summarize, [part * each + start, size]), lambda *x: inline(combine, x)]
        own = build.maximum(build.minimum(length - part * each, each), 0)
        partial = build.control("fold", [own, *control.initial(fold)], bodies, **fold.attrs)
        with self.within([*self.nest, Level("loop", bounds, (part,), {"parallel": True})]):
            loads = self.stage(partial, lambda region: replay(region.effects))

        def joined(position: Node, *carried: Node) -> list[Node]:
            return inline(combine, [*carried, *Substitution({part: position}).all(loads)])

        return build.loop(0, count, control.initial(fold), joined, fields=fold.attrs["fields"])


def split_folds(program: Program, target: Target, options: Options) -> Program:
    if target.workers == 1 or options.chunk or not any(node.op == "fold" for node in postorder(program.body.roots)):
        return program
    return _Splitter(target).program(program)
