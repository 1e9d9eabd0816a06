"""Find the axes along which stores can be computed piece by piece, and make each a parallel sweep.

    out[0:Q, 0:D] = f(q[0:Q, 0:D])      ->      sweep (start, size) over Q, parallel:
                                                  out[start : start + size, 0:D] = f(q[start : start + size, 0:D])

The slicer keeps every element's value, so any axis is sound. `schedule.axes` chooses among them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import substitute
from lowering.passes.prune import Pruner
from lowering.rewriting.nests import Level, NestRewriter, replay
from lowering.schedule.axes import Cut, Separate, Stage, Tile, choose_axis, groups_of
from lowering.schedule.scheduler import Scheduler


class _Axes(NestRewriter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def effects(self, region: Region) -> None:
        for are_stores, run in itertools.groupby(region.effects, lambda effect: isinstance(effect.op, ops.Store)):
            effects = list(run)
            if are_stores and not any(level.role is ops.Role.CHUNK for level in self.nest):
                args = [self.all(store.args) for store in effects]

                def stores() -> None:
                    for store, own in zip(effects, args):
                        build.restate(store, own)

                self.write(build.region((), stores))
            else:
                self.all(effects)

    def write(self, region: Region) -> None:
        for group in groups_of(region.effects):
            self.tile(group)

    def tile(self, stores: Sequence[Node]) -> None:
        match choose_axis(stores, self, self.scheduler):
            case Tile(cut, serial):
                self.sweep(cut, serial)
            case Stage(_, values):
                self.staged(stores, values)
            case Separate():
                for store in stores:
                    self.tile([store])
            case None:
                replay(stores)

    def staged(self, stores: Sequence[Node], chosen: set[Node]) -> None:
        together: dict[Node, list[Node]] = {}
        for value in (value for value in postorder(stores) if value in chosen):
            together.setdefault(value.args[0] if isinstance(value.op, ops.Result) else value, []).append(value)
        loads: dict[Node, Node] = {}
        for group in together.values():
            loads.update(zip(group, self.stage(substitute(group, loads), self.write)))
        self.write(build.region((), lambda: replay(stores, loads)))

    def sweep(self, cut: Cut, serial: bool) -> None:
        op = ops.Sweep(parallel=True, role=ops.Role.TILE, serial=serial)

        def body(*params: Node) -> None:
            params[0].name, params[1].name = "tile_start", "tile"
            pruner = Pruner(cut.region)
            pruner.leave_captures(cut.region)
            with self.within([*self.nest, Level(op, (build.index(cut.length),), params)]):
                self.write(build.region((), lambda: pruner.inline(cut.region, params)))

        build.control(op, [build.index(cut.length)], [body])


def find_axes(program: Program, scheduler: Scheduler) -> Program:
    return _Axes(scheduler).program(program)
