"""Along which axis some stores are cut next, or what must be done first.

Any axis is sound; the question is what its pieces would repeat. An axis is free if nearly all the work shrinks with it.
Another is taken only under pressure for memory or for parallel work, and then what it would repeat is staged: computed
once, by an earlier statement.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from lowering import ops
from lowering.analysis.work import elements, estimate
from lowering.ir.nodes import Node, buffer_of, buffers, children, postorder
from lowering.ops.access import access, access_shape
from lowering.ops.dynamic import is_fixed, symbol_of
from lowering.rewriting.cuts import Cut, cuts, stores_of
from lowering.rewriting.materialise import Materialiser, place_of
from lowering.rewriting.nests import NestRewriter
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.schedule.space.storing import room
from lowering.thresholds import (
    ENOUGH_ITEMS,
    LARGE_BLOCK,
    LONG_AXIS,
    SHORT_AXIS,
    TOLERATED_SHARE,
    VECTOR,
    WORTH_A_WORKER,
)


def _repeated_share(cut: Cut) -> float:
    """The part of the work that every piece would repeat."""
    work = Work(cut.region.effects)
    repeated = sum(map(work.of, cut.whole))
    return repeated and repeated / work.total


def is_free(cut: Cut) -> bool:
    """Whether its pieces repeat little, even if each is one vector long."""
    most = min(TOLERATED_SHARE, VECTOR / max(estimate(cut.length), 1))
    return not cut.repeats_contraction and _repeated_share(cut) <= most


class Uncut:
    """What some statements would hold if they were cut no further, with every tile and chunk at its shortest."""

    def __init__(self, effects: Sequence[Node], around: NestRewriter, scheduler: Scheduler) -> None:
        machine, blocking = scheduler.machine, scheduler.blocking
        self.work = work = Work(effects)
        chunks = around.tiles | {param for param, owner in work.owners.items() if isinstance(owner.op, ops.Chunked)}
        shapes = [*map(access_shape, stores_of(effects)), *(node.shape for node in work.nodes if node.op.is_heavy)]
        rows = {shape[-1] for shape in map(access_shape, stores_of(effects)) if len(shape) > 1}
        least = {size: VECTOR if size in rows else 1 for size in chunks}
        if machine.widest_sum:  # registers hold the block, and a tile along which memory runs is never cut to 1
            lasts = (index for node in work.nodes if isinstance(node.op, ops.Memory) for index in access(node)[1][-1:])
            least |= {d: max(least[d], blocking.alignment) for index in lasts for d in index.shape if d in around.tiles}
        stored = {d for store in stores_of(effects) for d in access_shape(store) if is_fixed(d)}
        products = (x.shape for x in work.nodes if isinstance(x.op, ops.Contract) and chunks & set(x.shape))
        columns = (elements(tuple(d for d in shape if d in stored)) for shape in products)
        self.has_wide_product = 0 < machine.widest_sum < max(columns, default=0)
        """A matrix unit needs many rows of it, however few would fit."""
        most = min(LARGE_BLOCK, blocking.elements) if machine.widest_sum else LARGE_BLOCK
        self.is_large = max(elements(shape, least) for shape in shapes) > most
        is_ragged = any(not is_fixed(d) and d not in chunks for shape in shapes for d in shape)
        self.fits = not (self.is_large or self.has_wide_product or is_ragged)


def _stageable(stores: Sequence[Node]) -> set[Node]:
    """The values that these stores compute themselves, and that a load could replace.

    Staging what is being stored would never end, and a length must stay the one node that all types share.
    """
    computed = postorder([arg for store in stores for arg in store.args], within=lambda node: not node.effect)
    lengths = [d for node in postorder(stores) for type in node.types for d in type.shape if isinstance(d, Node)]
    return set(computed) - {*(store.args[0] for store in stores), *postorder(lengths)}


@dataclass(frozen=True)
class Tile:
    """Sweep along a cut. A serial sweep stays off the grid, so what it does not change is computed once, before it."""

    cut: Cut
    serial: bool = False


@dataclass(frozen=True)
class Staging:
    """Compute these values in earlier statements, and choose again."""

    cut: Cut
    """That which would repeat them."""
    values: set[Node]


Way: TypeAlias = Tile | Staging | Literal["apart", "whole"]
"""Stores that are apart each get a choice of their own."""


class _Chooser:
    def __init__(self, stores: Sequence[Node], around: Materialiser, scheduler: Scheduler) -> None:
        self.stores, self.around, self.scheduler = stores, around, scheduler
        self.machine, self.blocking = scheduler.machine, scheduler.blocking
        self.cuts = sorted(cuts(stores, around.tiles), key=lambda cut: not cut.has_room)

    def preferred(self) -> Way:
        if free := next(filter(is_free, self.cuts), None):
            return Tile(free)
        block = Uncut(self.stores, self.around, self.scheduler)
        needs_workers = self.around.items < ENOUGH_ITEMS and block.work.total > ENOUGH_ITEMS * WORTH_A_WORKER
        needs_memory, needs_workers = block.is_large or block.has_wide_product, needs_workers or block.has_wide_product
        for cut in sorted(self.cuts, key=_repeated_share):
            if not cut.has_room:
                return Tile(cut, serial=_repeated_share(cut) > TOLERATED_SHARE)
            if found := self.under_pressure(cut, needs_memory, needs_workers):
                return found
        # Left whole, a dynamic length costs as much as the longest of its bucket.
        for cut in (cut for cut in self.cuts if symbol_of(cut.length) and estimate(cut.length) > SHORT_AXIS):
            return Tile(cut, serial=True)
        return "apart" if len(self.stores) > 1 and not self.cuts and not block.fits else "whole"

    def stageable(self, cut: Cut) -> tuple[set[Node], set[Node]]:
        """Of what a cut would repeat, the values that an earlier statement could compute. And what it then reaches."""
        able = _stageable(self.stores)
        outer = {node for node in cut.repeated if node in able and self.around.can_materialise(node)}
        return outer, set(postorder(cut.region.effects, lambda node: () if node in outer else children(node)))

    def ways(self) -> Iterator[Way]:
        for cut in self.cuts:
            yield Tile(cut)
            if cut.repeated and cut.has_room:
                outer, reached = self.stageable(cut)
                yield Tile(cut, serial=True)
                if outer:
                    yield Staging(cut, self.worth_staging(outer & reached, outer))
        if len(self.stores) > 1:
            yield "apart"
        if all(cut.has_room for cut in self.cuts):
            yield "whole"

    def under_pressure(self, cut: Cut, needs_memory: bool, needs_workers: bool) -> Tile | Staging | None:
        if estimate(cut.length) < SHORT_AXIS or not (needs_memory or needs_workers):
            return None
        outer, reached = self.stageable(cut)
        still_repeats = any(isinstance(node.op, ops.Contract) for node in reached.intersection(cut.repeated) - outer)
        # Smaller blocks are tried only because registers ran out, and then nothing else is left.
        held = 2 * self.blocking.elements // self.machine.matrix_rows if self.machine.widest_sum else LONG_AXIS
        longest = min(LONG_AXIS, held)
        if still_repeats and (estimate(cut.length) <= longest or not needs_memory):
            return None
        if estimate(cut.length) <= LONG_AXIS and any(map(self.dwarfs_the_arrays, outer & reached)):
            return Tile(cut) if needs_memory and estimate(cut.length) > longest else None
        if outer and (needs_workers or cut.repeats_contraction):
            return Staging(cut, self.worth_staging(outer & reached, outer))
        return Tile(cut, serial=bool(outer)) if needs_memory else None

    def dwarfs_the_arrays(self, value: Node) -> bool:
        """Such a value is better streamed through the sums that take it."""
        place = place_of(value.shape, value.free, self.around.nest)
        return place is not None and place.size > room(buffer.size for buffer in buffers(self.stores))

    def worth_staging(self, needed: set[Node], outer: set[Node]) -> set[Node]:
        """The `needed` values, and the other `outer` ones of like size, which several of them may share."""
        most = 4 * max(elements(shape) for shape in (*(x.shape for x in needed), *map(access_shape, self.stores)))
        small = {value for value in outer if elements(value.shape) <= most}
        # A reduction on its own would compute again a large value that is not kept.
        return needed | {value for value in small if isinstance(value.op, ops.Contract | ops.Result) or small == outer}


def _name(way: Way) -> str:
    match way:
        case Tile(cut, serial):
            return f"cut {cut.name}{' in order' * serial}"
        case Staging(cut):
            return f"stage for {cut.name}"
    return way


def choose_axis(stores: Sequence[Node], around: Materialiser, scheduler: Scheduler) -> Way:
    chooser = _Chooser(stores, around, scheduler)
    preferred = chooser.preferred()
    ways = {_name(way): way for way in (*chooser.ways(), preferred)}
    return ways[scheduler.decide(site_of_stores("axis", stores, around), _name(preferred), ways)]


def site_of_stores(kind: str, effects: Sequence[Node], around: NestRewriter) -> Site:
    stores = stores_of(effects)
    names = ", ".join(dict.fromkeys(f"'{buffer_of(store).name}'" for store in stores))
    lengths = [str(d) if isinstance(d, int) else "tile" if d in around.tiles else "n" for d in access_shape(stores[0])]
    return Site.of(kind, f"{' x '.join(lengths) or 'one element'} of {names}", map(buffer_of, stores), lengths)
