"""Which statements are cut together, and so share a stage.

Stores that share heavy work form a *group*, which is always cut as one unless the schedule parts it. Groups that read
the same large arrays form a *family*. It is cut as one where that is free, and saves work or passes over memory.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from lowering import ops
from lowering.analysis.work import elements, estimate
from lowering.ir.nodes import Node, buffer_of, finished_reads, postorder
from lowering.ir.types import F32, F64, Buffer
from lowering.machine import Machine
from lowering.ops.access import access, access_shape, adds
from lowering.ops.dynamic import is_fixed
from lowering.rewriting.cuts import Cut, cuts, linear_arguments, stores_of
from lowering.rewriting.nests import NestRewriter
from lowering.schedule.cost import MOVED_ELEMENT
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.axes import Uncut, is_free, site_of_stores
from lowering.simplify.linear import affine
from lowering.thresholds import FAR_ROWS, TOLERATED_SHARE, VECTOR, WORTH_A_WORKER


def heavy_work(roots: Iterable[Node]) -> set[Node]:
    computed = postorder(roots, within=lambda node: not node.effect)
    return {node for node in computed if isinstance(node.op, ops.Reduction) or node.regions}


def _large_reads(store: Node) -> set[Buffer]:
    computed = postorder(store.args, within=lambda node: not node.effect)
    loads = (node for node in computed if isinstance(node.op, ops.Load))
    return {buffer_of(load) for load in loads if buffer_of(load).size >= WORTH_A_WORKER}


def _joined(stores: Sequence[Node], shared: Mapping[Node, Collection[object]]) -> list[list[Node]]:
    """Runs of stores, joined where they share something. None passes a store that it must follow."""
    groups: list[list[Node]] = []
    for store in stores:
        finished, own, home = finished_reads([store]), set(shared[store]), None
        for group in reversed(groups):
            if any(buffer_of(other) in finished for other in group):
                break
            if any(own.intersection(shared[other]) for other in group):
                home = group
            if any(buffer_of(other) is buffer_of(store) and not (adds(other) and adds(store)) for other in group):
                break
        if home is None:
            groups.append([store])
        else:
            home.append(store)
    return groups


def groups_of(stores: Sequence[Node]) -> list[list[Node]]:
    return _joined(stores, {store: heavy_work(store.args) for store in stores})


def families_of(stores: Sequence[Node]) -> list[list[Node]]:
    return _joined(stores, {store: {*heavy_work(store.args), *_large_reads(store)} for store in stores})


def _shared_products(family: Sequence[Node]) -> set[Node]:
    uses = Counter(node for store in family for node in heavy_work(store.args) if isinstance(node.op, ops.Contract))
    return {node for node, count in uses.items() if count > 1}


def _is_stored_as_it_is(value: Node, sums: Collection[Node]) -> bool:
    parts = [value.args[k] for k in linear_arguments(value)]
    return value in sums or (bool(parts) and all(_is_stored_as_it_is(part, sums) for part in parts))


def _is_down_short_rows(total: Node, machine: Machine) -> bool:
    """Whether a sum runs down columns that outgrow the cache, and are too few to be dealt out to the workers."""
    if not isinstance(total.op, ops.Reduce) or total.rank != 1 or not machine.near_bytes:
        return False
    *_, row = shape = total.args[0].shape
    is_short = len(shape) - 1 not in total.op.axes and estimate(row) * total.dtype.bytes < FAR_ROWS * machine.workers
    return is_short and elements(shape) * total.dtype.bytes > machine.near_bytes * machine.workers


def _sums_to_add_first(family: Sequence[Node], machine: Machine) -> list[Node]:
    """The last sums of a shared product or down short rows, if some store does more than add them.

    Such a store cannot be cut into terms.
    """
    products = _shared_products(family)

    def is_spread(node: Node) -> bool:
        return _is_down_short_rows(node, machine) and any(access_shape(x) == node.args[0].shape for x in family)

    @functools.cache
    def is_sum(node: Node) -> bool:
        is_float_sum = isinstance(node.op, ops.Reduction) and node.op.function is ops.ADD and node.dtype in (F32, F64)
        return is_float_sum and (not products.isdisjoint(postorder(node.args)) or is_spread(node))

    found: dict[Node, None] = {}
    for store in family:
        reached = postorder(store.args[:1], lambda node: () if node.regions or is_sum(node) else node.args)
        sums = list(filter(is_sum, reached))
        if not (adds(store) and _is_stored_as_it_is(store.args[0], sums)):
            found |= dict.fromkeys(sums)
    most = max(buffer_of(store).size for store in family)
    fit = all(all(map(is_fixed, own.shape)) and elements(own.shape) <= most for own in found)
    in_any_order = all(map(adds, family)) or len(set(map(buffer_of, family))) == len(family)
    return list(found) if fit and in_any_order else []


def _sharing_pays(family: Sequence[Node], work: Work, machine: Machine) -> bool:
    """Apart, its groups would repeat their common `work`, and each would make its own pass over memory."""
    if _shared_products(family):
        return True
    if not machine.caches_stores and any(not affine(x) for own in filter(adds, family) for x in access(own)[1]):
        return False  # a scatter runs there as a loop, and would hold the others up
    moved = sum(elements(access_shape(node)) for node in work.nodes if isinstance(node.op, ops.Memory))
    apart = sum(Work(group).total for group in groups_of(family)) + MOVED_ELEMENT * moved
    return moved >= WORTH_A_WORKER and apart > (1 + TOLERATED_SHARE) * work.total


def choose_shared_cut(family: Sequence[Node], around: NestRewriter, scheduler: Scheduler) -> Cut | list[Node] | None:
    """One cut for a whole family. Or the sums that must first get temporaries, to allow one. Or None, if each group is
    to find its own."""
    if len(family) == 1:
        return None
    work = Work(family)

    def is_good(cut: Cut) -> bool:
        """The work grows if a value is cut along two of its axes."""
        is_long = not cut.has_terms or estimate(cut.length) >= VECTOR
        return is_long and is_free(cut) and Work(cut.region.effects).total <= (1 + TOLERATED_SHARE) * work.total

    if len(groups_of(family)) == 1 and any(map(is_good, cuts(family, around.tiles))):
        return None
    if scheduler.machine.near_bytes and not all(is_fixed(n) or n in around.tiles for n in access_shape(family[0])):
        # Apart, each store would be cut along its runtime length just the same.
        ragged = (cut for cut in cuts(family, around.tiles) if not cut.has_room and not cut.repeated)
        if (cut := next(ragged, None)) is not None:
            return cut
    sums = [] if around.nest else _sums_to_add_first(family, scheduler.machine)
    ways: dict[str, Cut | list[Node]] = {"sums first": sums} if sums else {}
    for cut in filter(is_good, cuts(family, around.tiles, with_terms=True)):
        ways[f"cut {cut.name}"] = cut
    preferred = next(iter(ways), "no") if ways and _sharing_pays(family, work, scheduler.machine) else "no"
    return ways.get(scheduler.decide(site_of_stores("share", family, around), preferred, [*ways, "no"]))


def choose_cut_through(effects: Sequence[Node], around: NestRewriter, scheduler: Scheduler) -> Cut | None:
    """One cut for stores together with the loads, or the ordered loop, before them. None leaves those whole."""
    stores = stores_of(effects)
    if not stores or not finished_reads(effects).isdisjoint(map(buffer_of, stores)):
        return None
    ways = {f"cut {cut.name}": cut for cut in cuts(effects, around.tiles) if is_free(cut)}
    is_small = bool(around.nest) and Uncut(effects, around, scheduler).fits
    if scheduler.machine.blocks_in_registers and not any(own.regions for own in effects):
        is_small = False  # the stores would still be cut, and would take their parts from values
    preferred = "whole" if is_small else next(iter(ways), "whole")
    return ways.get(scheduler.decide(site_of_stores("axis", effects, around), preferred, [*ways, "whole"]))
