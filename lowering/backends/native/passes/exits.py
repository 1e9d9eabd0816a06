"""Leave a loop once nothing is left to do. A `break` in a short loop only sets a flag, and the steps run on idly.

    for t in range(n), carrying done:             t = 0
      if not done: step                  ->       while t < n and not all(done): step; t += 1

The simplifier proves that with the flag set everywhere, a step stores nothing and changes no carried value.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.predicates import does_nothing
from lowering.analysis.work import trips
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.types import BOOL, F32
from lowering.ops import control
from lowering.rewriting.nests import nodes_with, sums_of
from lowering.thresholds import VECTOR


def exit_flag(body: Region) -> int | None:
    """Which of a loop's carried values says that it is done."""
    carried = body.params[1:]
    for position, flag in enumerate(carried):
        known = {flag: build.full(flag.type, True)} if flag.dtype is BOOL else {}
        if known and does_nothing(body, substitute(carried, known), known):
            return position
    return None


def goes_on(done: Node) -> Node:
    return build.reduce(~done, ops.OR)


class _Leaver(Rewriter):
    def __init__(self, flags: dict[Node, int]) -> None:
        super().__init__()
        self.flags = flags

    def control(self, node: Node) -> Sequence[Node]:
        if node not in self.flags:
            return super().control(node)
        begin, end, *first = self.all(node.args)

        def test(counter: Node, *carried: Node) -> list[Node]:
            return [(counter < end) & goes_on(carried[self.flags[node]])]

        def step(counter: Node, *carried: Node) -> list[Node]:
            place = build.minimum(build.maximum(counter, begin), end - 1)  # the same number, but with its bounds
            return [counter + 1, *self.inline(node.regions[0], [place, *carried])]

        return build.control(ops.While(), [begin, *first], [test, step])[1:]


def _may_leave(loop: Node) -> bool:
    """A loop that sums in memory keeps its length, by which `widen` counts the terms."""
    if control.is_parallel(loop) or trips(loop) <= VECTOR:
        return False
    return not any(store.args[0].dtype is F32 for store, _ in sums_of(loop))


def leave_early(program: Program) -> Program:
    """A fold keeps its loops, since one with a `while` is not spread over lanes or workers."""
    in_folds = {node for fold in nodes_with(program, ops.Fold) for region in fold.regions for node in region.nodes}
    loops = (loop for loop in nodes_with(program, ops.Loop) if loop not in in_folds and _may_leave(loop))
    flags = {loop: flag for loop in loops if (flag := exit_flag(loop.regions[0])) is not None}
    return _Leaver(flags).program(program) if flags else program
