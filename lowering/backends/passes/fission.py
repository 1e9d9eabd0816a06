"""Loop fission: one stage with large products becomes several.

    grid tile:                                grid tile:  dq[tile] = loop over keys
      dq[tile] = loop over keys       ->      grid tile:  dk[tile] = loop over queries
      dk[tile] = loop over queries

In one kernel the sums of both loops would take registers at once. The grid's items are independent, and the stores of
each keep their order wherever it matters.

    grid tile:                                grid tile:  rows[tile] = w[labels[tile]]
      out[tile] = f(w[labels[tile]])  ->      grid tile:  out[tile] = f(rows[tile])

A scatter or a gather may have no form in a kernel. The back end leaves its stage to XLA, and keeps the products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, reads_memory
from lowering.analysis.placement import Stage
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.shapes import varying
from lowering.ops.access import access, adds
from lowering.rewriting.materialise import MOST_STORED
from lowering.rewriting.nests import replay
from lowering.rewriting.stages import Known, StageRewriter
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.groups import groups_of


class _Parter(StageRewriter):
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


def _is_indirect(node: Node) -> bool:
    return any(varying(index.shape) and reads_memory(index) for index in access(node)[1])


class _Isolator(StageRewriter):
    def __init__(self, plan: Program, side: int, loads_anywhere: bool) -> None:
        super().__init__(plan, side)
        self.loads_anywhere = loads_anywhere

    def chosen(self, stage: Stage) -> tuple[list[Node], list[Node]]:
        """The gathers and the scatters."""

        def can_move(node: Node, value: Node, parts: Sequence[Node]) -> bool:
            is_free = all(x.free <= set(stage.coordinates) and is_light(x) for x in parts)
            fits = math.prod(stage.grid) * elements(value.shape) <= MOST_STORED
            return is_free and fits and _is_indirect(node)

        touches = [node for node in postorder(stage.body.effects) if isinstance(node.op, ops.Memory)]
        ordered = {buffer_of(node) for node in touches if node.effect and not adds(node)}
        loads = (node for node in touches if isinstance(node.op, ops.Load) and not self.loads_anywhere)
        sums = (own for own in stage.body.effects if adds(own) and buffer_of(own) not in ordered)
        return [x for x in loads if can_move(x, x, [x])], [x for x in sums if can_move(x, x.args[0], x.args[1:])]

    def rewrite(self, stage: Stage) -> None:
        gathers, scatters = self.chosen(stage) if has_large_product(stage.body.effects, self.side) else ([], [])
        if not scatters and not gathers:
            return self.keep(stage)
        loads = {load: home.load() for load, home in self.hoist(gathers, stage.coordinates).items()}
        homes = {store: self.block_home(store.args[0], stage.coordinates) for store in scatters}

        def compute(known: Known) -> None:
            rebuilt = Rewriter({**known, **dict(zip(loads, substitute(loads.values(), known)))})
            rebuilt.entered.update(stage.body.effects)
            for effect in stage.body.effects:
                homes[effect].store(rebuilt(effect.args[0]), rebuilt) if effect in homes else rebuilt.lookup(effect)

        def scatter(known: Known) -> None:
            for store, home in homes.items():
                build.restate(store, substitute([home.load(), *store.args[1:]], known))

        self.launch(stage.coordinates, compute)
        if scatters:
            self.launch(stage.coordinates, scatter)


def isolate(program: Program, scheduler: Scheduler, loads_anywhere: bool = True) -> Program:
    """`loads_anywhere` says whether one load may take its elements from any places in memory."""
    may_use_xla = scheduler.options.backend is None
    return _Isolator(program, scheduler.machine.matrix_rows, loads_anywhere).run() if may_use_xla else program
