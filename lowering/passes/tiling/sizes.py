"""Give every sweep and fold the `step` that `schedule.sizes` chooses. Any step gives the same result.

sweep over 1000      ->      sweep over 1000, step 64
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ops import control
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.sizes import choose_steps


class _Sizer(Rewriter):
    def __init__(self, steps: dict[Node, int]) -> None:
        super().__init__()
        self.steps = steps

    def control(self, node: Node) -> Sequence[Node]:
        if not isinstance(node.op, ops.Chunked):
            return super().control(node)
        op = dataclasses.replace(node.op, step=self.steps[node])
        return build.control(op, self.all(node.args), list(map(self.body, node.regions)))


def apply_sizes(program: Program, scheduler: Scheduler) -> Program:
    steps = choose_steps(program, scheduler)
    largest: dict[str, int] = {}
    for loop, step in steps.items():
        kind = "tile" if control.role(loop) is ops.Role.TILE else "chunk"
        largest[kind] = max(largest.get(kind, 0), step)
    return _Sizer(steps).program(program, settings={**program.settings, **largest})
