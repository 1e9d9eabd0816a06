"""Give a stage of their own to the stores whose loops over large products no other store shares.

    grid tile:                                grid tile:  dq[tile] = loop over keys
      dq[tile] = loop over keys       ->      grid tile:  dk[tile] = loop over queries
      dk[tile] = loop over queries

In one kernel the sums of both loops would take registers at once. The grid's items are independent, and the stores of
each keep their order wherever it matters.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowering import ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Stage
from lowering.ir.nodes import Node, Program, postorder
from lowering.rewriting.nests import replay
from lowering.rewriting.stages import StageRewriter
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.groups import groups_of


class _Parter(StageRewriter):
    def __init__(self, plan: Program, side: int) -> None:
        super().__init__(plan)
        self.side = side

    def loops_over_products(self, stores: Sequence[Node]) -> bool:
        loops = (node for node in postorder(stores) if isinstance(node.op, ops.Loop))
        return any(has_large_product(loop.regions[0].nodes, self.side) for loop in loops)

    def rewrite(self, stage: Stage) -> None:
        effects = stage.body.effects
        groups = groups_of(effects) if all(isinstance(own.op, ops.Store) for own in effects) else []
        if sum(map(self.loops_over_products, groups)) < 2:
            return self.keep(stage)
        for group in groups:
            self.launch(stage.coordinates, functools.partial(replay, group))


def set_apart(program: Program, scheduler: Scheduler) -> Program:
    return _Parter(program, scheduler.machine.matrix_rows).run()
