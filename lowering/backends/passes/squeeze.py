"""Make plain matrices of the blocks beside large products, which is the form that the passes for a matrix unit know.

    p: f32[1, 1, 128, 64] = exp(s[None, None, :, :])      ->      p: f32[128, 64] = exp(s)

A tile of one sequence and one head leaves such dimensions behind. Only layouts change, and no value does.
"""

from __future__ import annotations

from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Stage
from lowering.ir.nodes import Program
from lowering.rewriting.layouts import PlainLayouts
from lowering.rewriting.stages import StageRewriter
from lowering.schedule.sites import Scheduler


class _Squeezer(StageRewriter):
    def rewrite(self, stage: Stage) -> None:
        if not has_large_product(stage.body.roots, self.side):
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: PlainLayouts(known).effects(stage.body))


def squeeze(program: Program, scheduler: Scheduler) -> Program:
    return _Squeezer(program, scheduler.machine.matrix_rows).run()
