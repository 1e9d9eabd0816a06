"""Along which axis some stores are cut next, or what must be done first.

Any axis is sound; the question is what its pieces would repeat. An axis is free if nearly all the work shrinks with it.
Another is taken only under pressure for memory or for parallel work, and then what it would repeat is staged: computed
once, by an earlier statement.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lowering import build, ops
from lowering.analysis.effects import finished_reads
from lowering.analysis.work import Work, estimate
from lowering.ir.nodes import Node, Region, buffer_of, children, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import Dim
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds
from lowering.rewriting.nests import NestRewriter
from lowering.rewriting.slicing import Slicer
from lowering.schedule.scheduler import Scheduler

_LARGE_BLOCK = 1 << 14
"""Elements in one value, beyond which a statement presses on memory."""
_LARGE_WORK = 1 << 20
_ENOUGH_ITEMS = 32
"""A statement of so much work, in fewer parallel items than this, leaves workers idle."""
_SHORTEST_CUT = 128
"""A shorter axis is cut only if that is free."""
_LONG = 1024
"""Only a longer axis is worth repeating a contraction for."""
_TOLERATED_SHARE = 0.25
"""Of a statement's work, which every piece may repeat."""


@dataclass(frozen=True)
class Cut:
    """Stores cut along one axis, and what that costs."""

    axis: int
    """Of the first store."""
    length: Dim
    region: Region
    repeated: list[Node]
    """The heavy values that every piece would compute whole."""
    share: float
    """The part of the work that every piece would repeat."""
    in_order: bool
    """Whether the axis runs along a scan, or along a value that a loop carries whole."""

    @property
    def repeats_contraction(self) -> bool:
        return any(isinstance(node.op, ops.Contract | ops.Result) for node in self.repeated)

    @property
    def is_static(self) -> bool:
        return isinstance(self.length, int) or isinstance(self.length.op, ops.Extent)

    @property
    def is_free(self) -> bool:
        repeats_little = self.share <= min(_TOLERATED_SHARE, 16 / estimate(self.length))
        return repeats_little and not self.in_order and not self.repeats_contraction


def _heavy(store: Node) -> set[Node]:
    computed = postorder(store.args, within=lambda node: not node.effect)
    return {node for node in computed if isinstance(node.op, ops.Reduction) or node.regions}


def _slots(store: Node, axis: int) -> list[tuple[Node, int]]:
    return [(arg, axis) for arg in store.args]


def _cut(stores: Sequence[Node], axes: Sequence[int]) -> Cut:
    length = access_shape(stores[0])[axes[0]]
    start, size = control.chunk_params(build.index(length))
    slicer = Slicer(
        build.span(start, size), [slot for store, axis in zip(stores, axes) for slot in _slots(store, axis)]
    )

    def body(*_: Node) -> None:
        for store, axis in zip(stores, axes):
            build.restate(store, [slicer.cut(arg, axis) for arg in store.args])

    region = build.region((start, size), body)
    work = Work(region.effects)
    whole = [node for node in work.nodes if start not in node.free and size not in node.free and not node.regions]
    whole = [node for node in whole if not any(own.effect for own in node.free)]
    is_fixed = isinstance(length, int)
    in_order = any(
        isinstance(node.op, ops.Cumulate | ops.Put)
        or (isinstance(node.op, ops.Result) and not isinstance(node.args[0].op, ops.Fold))
        or (isinstance(node.op, ops.Param) and is_fixed)
        for node in slicer.blocked
    )
    share = sum(map(work.of, whole)) / max(work.total, 1)
    return Cut(axes[0], length, region, [node for node in whole if node.op.is_heavy], share, in_order)


def _matching_axes(stores: Sequence[Node], axis: int) -> list[int] | None:
    """For each store, the axis that cuts what they share in the way that `axis` of the first does."""
    length = access_shape(stores[0])[axis]
    positions = build.span(*control.chunk_params(build.index(length)))

    def reach(store: Node, own: int) -> set[object]:
        slicer = Slicer(positions, _slots(store, own))
        return {
            *(slot for slot in slicer.reached if slot[0].op.is_heavy),
            *((k, *f) for k, v in slicer.fields.items() for f in v),
        }

    axes, reached = [axis], reach(stores[0], axis)
    for store in stores[1:]:
        options = {k: reach(store, k) for k, own in enumerate(access_shape(store)) if own == length}
        if not options:
            return None
        axes.append(max(options, key=lambda k: (len(options[k] & reached), k == axis)))
        reached |= options[axes[-1]]
    for (a, one), (b, other) in itertools.combinations(zip(stores, axes), 2):
        # Pieces run in any order, so two stores to one buffer must cut it at the same places.
        pairs = zip(access(a)[1], access(b)[1])
        aligned = any(
            x is y and isinstance(x.op, ops.Span | ops.View) and varying(x.shape) == [one] == [other] for x, y in pairs
        )
        if buffer_of(a) is buffer_of(b) and not aligned and not (adds(a) and adds(b)):
            return None
    return axes


def groups_of(stores: Sequence[Node]) -> list[list[Node]]:
    """Runs of stores, joined where they share heavy work. None passes a store that it must follow."""
    groups: list[list[Node]] = []
    heavy = {store: _heavy(store) for store in stores}
    for store in stores:
        finished = finished_reads([store])
        home = None
        for group in reversed(groups):
            written = set(map(buffer_of, group))
            if written & finished:
                break
            if any(heavy[store] & heavy[other] for other in group):
                home = group
            if buffer_of(store) in written:
                break
        if home is None:
            groups.append([store])
        else:
            home.append(store)
    return groups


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
class Stage:
    """Compute these values in earlier statements, and choose again."""

    cut: Cut
    """That which would repeat them."""
    values: set[Node]


class Separate:
    """Choose for each store alone."""


Way: TypeAlias = Tile | Stage | Separate | None
"""None leaves the stores as they are."""


class _Chooser:
    def __init__(self, stores: Sequence[Node], around: NestRewriter) -> None:
        self.stores, self.around = stores, around
        self.tiled = {level.params[1] for level in around.nest if isinstance(level.op, ops.Sweep)}
        self.cuts = self.possible_cuts()

    def possible_cuts(self) -> list[Cut]:
        shape = access_shape(self.stores[0])
        axes = (_matching_axes(self.stores, axis) for axis in varying(shape) if shape[axis] not in self.tiled)
        cuts = [_cut(self.stores, own) for own in axes if own is not None]
        return sorted((cut for cut in cuts if not cut.in_order), key=lambda cut: not cut.is_static)

    def preferred(self) -> Way:
        cuts = self.cuts
        if free := next((cut for cut in cuts if cut.is_free), None):
            return Tile(free)
        work = Work(self.stores)
        chunks = self.tiled | {param for param, owner in work.owners.items() if isinstance(owner.op, ops.Chunked)}
        shapes = [*map(access_shape, self.stores), *(node.shape for node in work.nodes if node.op.is_heavy)]
        needs_memory = max(work.elements(shape, dict.fromkeys(chunks, 1)) for shape in shapes) > _LARGE_BLOCK
        needs_workers = self.around.items < _ENOUGH_ITEMS and work.total > _LARGE_WORK
        for cut in sorted(cuts, key=lambda cut: cut.share):
            if not cut.is_static:
                return Tile(cut, serial=cut.share > _TOLERATED_SHARE)
            if found := self.under_pressure(cut, needs_memory, needs_workers):
                return found
        is_ragged = any(isinstance(d, Node) and d not in chunks for shape in shapes for d in shape)
        return Separate() if len(self.stores) > 1 and not cuts and (needs_memory or is_ragged) else None

    def stageable(self, cut: Cut) -> tuple[set[Node], set[Node]]:
        """Of what a cut would repeat, the values that an earlier statement could compute. And what it then reaches."""
        able = _stageable(self.stores)
        outer = {node for node in cut.repeated if node in able and self.around.can_stage(node)}
        return outer, set(postorder(cut.region.effects, lambda node: () if node in outer else children(node)))

    def ways(self) -> Iterator[Way]:
        for cut in self.cuts:
            yield Tile(cut)
            if cut.repeated and cut.is_static:
                outer, reached = self.stageable(cut)
                yield Tile(cut, serial=True)
                if outer:
                    yield Stage(cut, self.worth_staging(outer & reached, outer))
        if len(self.stores) > 1:
            yield Separate()
        if all(cut.is_static for cut in self.cuts):
            yield None

    def under_pressure(self, cut: Cut, needs_memory: bool, needs_workers: bool) -> Tile | Stage | None:
        if estimate(cut.length) < _SHORTEST_CUT or not (needs_memory or needs_workers):
            return None
        outer, reached = self.stageable(cut)
        still_repeats = any(isinstance(node.op, ops.Contract) for node in reached.intersection(cut.repeated) - outer)
        if still_repeats and (estimate(cut.length) <= _LONG or not needs_memory):
            return None
        if outer and (needs_workers or cut.repeats_contraction):
            return Stage(cut, self.worth_staging(outer & reached, outer))
        return Tile(cut, serial=bool(outer)) if needs_memory else None

    def worth_staging(self, needed: set[Node], outer: set[Node]) -> set[Node]:
        """The `needed` values, and the other `outer` ones of like size, which several of them may share."""
        work = Work(())
        most = 4 * max(work.elements(shape) for shape in (*(x.shape for x in needed), *map(access_shape, self.stores)))
        small = {value for value in outer if work.elements(value.shape) <= most}
        # A reduction on its own would compute again a large value that is not kept.
        return needed | {value for value in small if isinstance(value.op, ops.Contract | ops.Result) or small == outer}


def _name(way: Way) -> str:
    match way:
        case Tile(cut, serial):
            return f"cut {cut.axis}{' in order' * serial}"
        case Stage(cut):
            return f"stage for {cut.axis}"
    return "whole" if way is None else "apart"


def choose_axis(stores: Sequence[Node], around: NestRewriter, scheduler: Scheduler) -> Way:
    chooser = _Chooser(stores, around)
    preferred = chooser.preferred()
    ways = {_name(way): way for way in (*chooser.ways(), preferred)}
    names = ", ".join(dict.fromkeys(f"'{buffer_of(store).name}'" for store in stores))
    lengths = " x ".join(
        str(d) if isinstance(d, int) else "tile" if d in chooser.tiled else "n" for d in access_shape(stores[0])
    )
    return ways[scheduler.decide("axis", f"{lengths or 'one element'} of {names}", _name(preferred), ways)]
