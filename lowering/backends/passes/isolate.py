"""Give a scatter, or a gather, a stage of its own if it stands beside large products and has no parallel form.

    grid tile:                                  grid tile:  rows[tile] = w[labels[tile]]
      out[tile] = f(w[labels[tile]])    ->      grid tile:  out[tile] = f(rows[tile])

The back end can then leave that stage to XLA, and keep the products in a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, reads_memory
from lowering.analysis.placement import Stage
from lowering.analysis.work import is_light
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.shapes import varying
from lowering.ops.access import access, adds
from lowering.rewriting.stages import Known, StageRewriter, Table, extents
from lowering.schedule.sites import Scheduler

_MOST_STORED = 1 << 27


def _is_scattered(node: Node) -> bool:
    return any(varying(index.shape) and reads_memory(index) for index in access(node)[1])


def _place(value: Node, coordinates: Sequence[Node]) -> list[Node]:
    return [*coordinates, *(build.coordinate(value.shape, axis) for axis in varying(value.shape))]


class _Isolator(StageRewriter):
    def __init__(self, plan: Program, side: int, loads_anywhere: bool) -> None:
        super().__init__(plan)
        self.side, self.loads_anywhere = side, loads_anywhere

    def rewrite(self, stage: Stage) -> None:
        effects = stage.body.effects
        if not has_large_product(effects, self.side):
            return self.keep(stage)
        touches = (node for node in postorder(effects) if isinstance(node.op, ops.Memory) and node.effect)
        ordered = {buffer_of(node) for node in touches if not adds(node)}
        scatters = [own for own in effects if adds(own) and buffer_of(own) not in ordered and _is_scattered(own)]
        scatters = [own for own in scatters if all(x.free <= set(stage.coordinates) for x in own.args[1:])]
        scatters = [own for own in scatters if all(map(is_light, own.args[1:])) and self.fits(own.args[0], stage)]
        loads = (node for node in postorder(effects) if isinstance(node.op, ops.Load) and not self.loads_anywhere)
        gathers = [x for x in loads if x.free <= set(stage.coordinates) and _is_scattered(x) and self.fits(x, stage)]
        gathers = list(filter(is_light, gathers))
        if not scatters and not gathers:
            return self.keep(stage)
        gathered = {load: self.home(load, stage) for load in gathers}
        values = {store: self.home(store.args[0], stage) for store in scatters}

        def gather(known: Known) -> None:
            for load, table in gathered.items():
                table.store(_place(load, list(known.values())), *substitute([load], known))

        def compute(known: Known) -> None:
            item = list(known.values())
            rebuilt = Rewriter({**known, **{load: table.load(_place(load, item)) for load, table in gathered.items()}})
            rebuilt.entered.update(effects)
            for effect in effects:
                if effect in values:
                    values[effect].store(_place(effect.args[0], item), rebuilt(effect.args[0]))
                else:
                    rebuilt.lookup(effect)

        def scatter(known: Known) -> None:
            for store, table in values.items():
                value = table.load(_place(store.args[0], list(known.values())))
                build.restate(store, [value, *substitute(store.args[1:], known)])

        for body in (*[gather] * bool(gathers), compute, *[scatter] * bool(scatters)):
            self.launch(stage.coordinates, body)

    def lengths(self, value: Node, stage: Stage) -> tuple[int, ...]:
        return (*extents(stage.coordinates), *(cast(int, value.shape[axis]) for axis in varying(value.shape)))

    def fits(self, value: Node, stage: Stage) -> bool:
        return math.prod(self.lengths(value, stage)) <= _MOST_STORED

    def home(self, value: Node, stage: Stage) -> Table:
        return self.table(value.name or "staged", value.dtype, self.lengths(value, stage))


def isolate(program: Program, scheduler: Scheduler, loads_anywhere: bool = True) -> Program:
    """`loads_anywhere` says whether one load may take its elements from any places in memory."""
    may_use_xla = scheduler.options.backend is None
    return _Isolator(program, scheduler.machine.matrix_rows, loads_anywhere).run() if may_use_xla else program
