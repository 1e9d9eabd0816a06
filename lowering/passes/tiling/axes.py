"""Find the axes along which stores can be computed piece by piece, and make each a parallel sweep.

    out[0:Q, 0:D] = f(q[0:Q, 0:D])      ->      sweep (start, size) over Q, parallel:
                                                  out[start : start + size, 0:D] = f(q[start : start + size, 0:D])

The slicer keeps every element's value, so any axis is sound. `schedule.space.axes` chooses among them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.work import elements
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import Rewriter, Substitution, substitute
from lowering.ops.access import access_shape
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.cuts import Cut, stores_of
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, replay
from lowering.rewriting.pruning import Pruner
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.axes import Staging, Tile, Uncut, choose_axis
from lowering.schedule.space.groups import choose_cut_through, choose_shared_cut, families_of, groups_of, heavy_work


def _only_stores(effect: Node) -> bool:
    """Whether it is an ordered loop whose effects are all stores."""
    is_ordered = isinstance(effect.op, ops.Loop) and not effect.op.parallel
    return is_ordered and all(isinstance(own.op, ops.Store) for own in effect.regions[0].effects)


def _can_be_cut(run: Sequence[Node], region: Region) -> bool:
    others = [root for root in region.roots if root not in run]
    return isinstance(run[-1].op, ops.Store) or (_only_stores(run[0]) and not any(run[0] in x.free for x in others))


def _runs(region: Region) -> list[list[Node]]:
    """Consecutive stores, each with the tensor loads or the loop before them that nothing else uses. And the rest."""
    runs: list[list[Node]] = []
    used = set[Node]().union(*(result.free for result in region.results))
    is_open = False
    for effect in reversed(region.effects):
        if isinstance(effect.op, ops.Store):
            joins = is_open and isinstance(runs[-1][0].op, ops.Store)
        elif isinstance(effect.op, ops.Load):
            joins = is_open and effect.rank > 0 and effect not in used and not runs[-1][0].regions
        else:
            is_feeding = is_open and all(isinstance(x.op, ops.Store) and effect in x.free for x in runs[-1])
            joins = is_feeding and _only_stores(effect) and effect not in used
        if joins:
            runs[-1].insert(0, effect)
            continue
        used.update(*(own.free - {own} for own in (runs[-1] if runs else ())))
        runs.append([effect])
        is_open = isinstance(effect.op, ops.Store)
    return runs[::-1]


def _apart(rewriter: Rewriter, effects: Sequence[Node]) -> Region:
    """The effects, rebuilt in a region of their own."""

    def body() -> None:
        rewriter.all(effects)

    return build.region((), body)


class _Axes(Materialiser):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        for run in _runs(region):
            if not _can_be_cut(run, region) or self.stays_whole(run, region):
                self.all(run)
            else:
                self.write(_apart(self, run))

    def stays_whole(self, run: Sequence[Node], region: Region) -> bool:
        """Pieces would compute again what the loop around them needs whole anyway, or they are a chunk's already."""
        if any(level.role is ops.Role.CHUNK for level in self.nest) or self.is_step_of_scan(run, region):
            return True
        if self.reads_state(run, region):
            return True
        is_shared = not heavy_work(region.results).isdisjoint(heavy_work(x for own in run for x in own.args))
        lengths = (length for store in stores_of(run) for length in access_shape(store))
        return is_shared and all(is_fixed(own) or self(build.index(own)) in self.tiles for own in lengths)

    def reads_state(self, run: Sequence[Node], region: Region) -> bool:
        """Whether small stores come from what their loop carries. Left whole, they let the loop itself be cut."""
        state = {param for param in region.params[1:] if param.rank}
        sizes = (math.prod(map(upper, access_shape(store))) for store in stores_of(run))
        is_small = self.scheduler.machine.near_bytes and max(sizes, default=0) <= self.scheduler.blocking.elements
        return bool(is_small) and all(not state.isdisjoint(store.free) for store in stores_of(run))

    def is_step_of_scan(self, run: Sequence[Node], region: Region) -> bool:
        """Each step of it is to be a tile of its own."""
        machine, blocking = self.scheduler.machine, self.scheduler.blocking
        if not machine.is_wide or not region.results or not has_large_product(region.roots, blocking.alignment):
            return False
        return all(elements(access_shape(store)) <= blocking.elements for store in stores_of(run))

    def write(self, region: Region, is_shared: bool = False) -> None:
        """`is_shared` says that these stores were cut together, and should stay in one stage if they can."""
        effects = region.effects
        stores = list(itertools.takewhile(lambda effect: isinstance(effect.op, ops.Store), effects[::-1]))[::-1]
        if before := effects[: len(effects) - len(stores)]:
            can_move = all(isinstance(own.op, ops.Load) for own in before) or (
                len(before) == 1 and _only_stores(before[0])
            )
            if can_move and (cut := choose_cut_through(effects, self, self.scheduler)):
                return self.sweep(cut)
            copies = Substitution()
            copies.entered.update(effects)
            copies.all(before)
            stores = list(_apart(copies, stores).effects)
            # Pieces of light stores would only take their parts from the blocks that were just loaded.
            values = (arg for store in stores for arg in store.args)
            is_shared |= can_move and bool(self.nest) and not before[0].regions and not heavy_work(values)
        if is_shared and stores and Uncut(stores, self, self.scheduler).fits:
            return replay(stores)
        for family in families_of(stores):
            match choose_shared_cut(family, self, self.scheduler):
                case Cut() as cut:
                    self.sweep(cut, is_shared=True)
                case list() as sums:
                    self.sums_first(family, sums)
                case None:
                    for group in groups_of(family):
                        self.tile(group)

    def sums_first(self, stores: Sequence[Node], sums: Sequence[Node]) -> None:
        """Each sum is added into a temporary, beside the stores that do not need it. The others follow."""
        later = [store for store in stores if not set(sums).isdisjoint(postorder(store.args))]
        loads = {}

        def first() -> None:
            replay([store for store in stores if store not in later])
            for total in sums:
                home = self.home(total, ())
                home.store(total, adds=True)
                loads[total] = home.load()

        self.write(build.region((), first))
        self.write(build.region((), lambda: replay(later, loads)))

    def tile(self, stores: Sequence[Node]) -> None:
        match choose_axis(stores, self, self.scheduler):
            case Tile(cut, serial):
                self.sweep(cut, serial)
            case Staging(_, values):
                self.staged(stores, values)
            case "apart":
                for store in stores:
                    self.tile([store])
            case "whole":
                replay(stores)

    def staged(self, stores: Sequence[Node], chosen: set[Node]) -> None:
        together: dict[Node, list[Node]] = {}
        for value in (value for value in postorder(stores) if value in chosen):
            together.setdefault(value.args[0] if isinstance(value.op, ops.Result) else value, []).append(value)
        loads: dict[Node, Node] = {}
        for group in together.values():
            loads.update(zip(group, self.materialise(substitute(group, loads), self.write)))
        self.write(build.region((), lambda: replay(stores, loads)))

    def sweep(self, cut: Cut, serial: bool = False, is_shared: bool = False) -> None:
        op = ops.Sweep(parallel=True, role=ops.Role.TILE, serial=serial)

        def body(*params: Node) -> None:
            params[0].name, params[1].name = "tile_start", "tile"
            pruner = Pruner(cut.region)
            pruner.leave_captures(cut.region)
            with self.within([*self.nest, Level(op, (build.index(cut.length),), params)]):
                self.write(build.region((), lambda: pruner.inline(cut.region, params)), is_shared)

        build.control(op, [build.index(cut.length)], [body])


def find_axes(program: Program, scheduler: Scheduler) -> Program:
    return _Axes(scheduler).program(program)
