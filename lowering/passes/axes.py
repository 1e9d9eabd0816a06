"""Find the axes along which stores can be computed piece by piece, and make each a parallel sweep.

    out[0:Q, 0:D] = f(q[0:Q, 0:D])      ->      sweep (start, size) over Q, parallel:
                                                  out[start : start + size, 0:D] = f(q[start : start + size, 0:D])

The slicer keeps every element's value, so any axis is sound; the question is what it repeats. An axis is free if
nearly all the work shrinks with it. Another is taken only under pressure for memory or for parallel work, and then
what it would repeat is staged: computed once, by an earlier statement.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from lowering.analysis.work import Work, estimate, is_heavy
from lowering.ir import build
from lowering.ir.control import chunk_params
from lowering.ir.nodes import Node, Program, Region, children, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.shapes import access, access_shape, varying
from lowering.ir.types import Dim
from lowering.passes.prune import Pruner
from lowering.rewriting.nests import Level, NestRewriter, replay
from lowering.rewriting.slicing import Slicer

_LARGE_BLOCK = 1 << 14
_LARGE_WORK = 1 << 20
_ENOUGH_ITEMS = 32
_SHORTEST_CUT = 128
_LONG = 1024


@dataclass(frozen=True)
class _Cut:
    """Stores cut along one axis, and what that costs."""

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
        return any(node.op in ("contract", "result") for node in self.repeated)

    @property
    def is_static(self) -> bool:
        return isinstance(self.length, int) or self.length.op == "extent"

    @property
    def is_free(self) -> bool:
        return (
            not self.in_order and not self.repeats_contraction and self.share <= min(0.25, 16 / estimate(self.length))
        )


def _heavy(store: Node) -> set[Node]:
    return {node for node in postorder(store.args) if node.op == "contract" or node.regions or node.op == "reduce"}


def _slots(store: Node, axis: int) -> list[tuple[Node, int]]:
    return [(arg, axis) for arg in store.args]


def _cut(stores: Sequence[Node], axes: Sequence[int]) -> _Cut:
    length = access_shape(stores[0])[axes[0]]
    start, size = chunk_params(build.index(length))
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
        node.op in ("cumulate", "put")
        or (node.op == "result" and node.args[0].op != "fold")
        or (node.op == "param" and is_fixed)
        for node in slicer.blocked
    )
    share = sum(map(work.of, whole)) / max(work.total, 1)
    return _Cut(length, region, [node for node in whole if is_heavy(node)], share, in_order)


def _matching_axes(stores: Sequence[Node], axis: int) -> list[int] | None:
    """For each store, the axis that cuts what they share in the way that `axis` of the first does."""
    length = access_shape(stores[0])[axis]
    positions = build.span(*chunk_params(build.index(length)))

    def reach(store: Node, own: int) -> set[object]:
        slicer = Slicer(positions, _slots(store, own))
        return {
            *(slot for slot in slicer.reached if is_heavy(slot[0])),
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
        aligned = any(x is y and x.op in ("span", "view") and varying(x.shape) == [one] == [other] for x, y in pairs)
        if (
            a.attrs["buffer"] is b.attrs["buffer"]
            and not aligned
            and {a.attrs["combine"], b.attrs["combine"]} != {"add"}
        ):
            return None
    return axes


def _groups(stores: Sequence[Node]) -> list[list[Node]]:
    """Runs of stores, joined where they share heavy work. Order is kept."""
    groups: list[list[Node]] = []
    heavy = {store: _heavy(store) for store in stores}
    for store in stores:
        first = next((k for k, group in enumerate(groups) if any(heavy[store] & heavy[other] for other in group)), None)
        passed = [] if first is None else [other for group in groups[first + 1 :] for other in group]
        if first is None or any(other.attrs["buffer"] is store.attrs["buffer"] for other in passed):
            groups.append([store])
        else:
            groups[first].append(store)
    return groups


def _stageable(stores: Sequence[Node]) -> set[Node]:
    """The values that these stores compute themselves, and that a load could replace.

    Staging what is being stored would never end, and a length must stay the one node that all types share.
    """
    computed = postorder([arg for store in stores for arg in store.args], within=lambda node: not node.effect)
    lengths = [d for node in postorder(stores) for type in node.types for d in type.shape if isinstance(d, Node)]
    return set(computed) - {*(store.args[0] for store in stores), *postorder(lengths)}


class _Axes(NestRewriter):
    def effects(self, region: Region) -> None:
        for are_stores, run in itertools.groupby(region.effects, lambda effect: effect.op == "store"):
            effects = list(run)
            if are_stores and not any(level.attrs.get("role") == "chunk" for level in self.nest):
                args = [self.all(store.args) for store in effects]

                def stores() -> None:
                    for store, own in zip(effects, args):
                        build.restate(store, own)

                self.write(build.region((), stores))
            else:
                self.all(effects)

    def write(self, region: Region) -> None:
        for group in _groups(region.effects):
            self.tile(group)

    def cuts(self, stores: Sequence[Node]) -> list[_Cut]:
        tiled = {level.params[1] for level in self.nest if level.op == "sweep"}
        shape = access_shape(stores[0])
        axes = (_matching_axes(stores, axis) for axis in varying(shape) if shape[axis] not in tiled)
        return [_cut(stores, own) for own in axes if own is not None]

    def tile(self, stores: Sequence[Node]) -> None:
        cuts = sorted((cut for cut in self.cuts(stores) if not cut.in_order), key=lambda cut: not cut.is_static)
        if free := next((cut for cut in cuts if cut.is_free), None):
            return self.sweep(free)
        work = Work(stores)
        unit = {level.params[1]: 1 for level in self.nest if level.op == "sweep"}
        unit |= {param: 1 for param, owner in work.owners.items() if owner.op in ("fold", "sweep")}
        shapes = [*map(access_shape, stores), *(node.shape for node in work.nodes if is_heavy(node))]
        crowded = max(work.elements(shape, unit) for shape in shapes) > _LARGE_BLOCK
        idle = self.items < _ENOUGH_ITEMS and work.total > _LARGE_WORK
        stageable = _stageable(stores)
        for cut in sorted(cuts, key=lambda cut: cut.share):
            if not cut.is_static:
                return self.sweep(cut, serial=cut.share > 0.25)
            if estimate(cut.length) < _SHORTEST_CUT or not (crowded or idle):
                continue
            outer = {node for node in cut.repeated if node in stageable and self.can_stage(node)}
            reached = list(postorder(cut.region.effects, lambda node: () if node in outer else children(node)))
            nested = any(node.op == "contract" for node in set(cut.repeated).intersection(reached) - outer)
            if nested and (estimate(cut.length) <= _LONG or not crowded):
                continue
            if outer and (idle or cut.repeats_contraction):
                return self.staged(stores, outer.intersection(reached), outer)
            if crowded:
                return self.sweep(cut, serial=bool(outer))
        if (
            len(stores) > 1
            and not cuts
            and (crowded or any(isinstance(d, Node) and d not in unit for s in shapes for d in s))
        ):
            for store in stores:
                self.tile([store])
        else:
            replay(stores)

    def staged(self, stores: Sequence[Node], needed: set[Node], outer: set[Node]) -> None:
        """Stage the `needed` values, and the other `outer` ones of like size, which several of them may share."""
        work = Work(())
        most = 4 * max(work.elements(shape) for shape in (*(x.shape for x in needed), *map(access_shape, stores)))
        small = {value for value in outer if work.elements(value.shape) <= most}
        # A reduction on its own would compute again a large value that is not kept.
        chosen = needed | {value for value in small if value.op in ("contract", "result") or small == outer}
        together: dict[Node, list[Node]] = {}
        for value in (value for value in postorder(stores) if value in chosen):
            together.setdefault(value.args[0] if value.op == "result" else value, []).append(value)
        loads: dict[Node, Node] = {}
        for group in together.values():
            loads.update(zip(group, self.stage(substitute(group, loads), self.write)))
        self.write(build.region((), lambda: replay(stores, loads)))

    def sweep(self, cut: _Cut, serial: bool = False) -> None:
        """A serial sweep stays off the grid, so that what it does not change is computed once, before it."""
        attrs = {"parallel": True, "role": "tile", **({"serial": True} if serial else {})}

        def body(*params: Node) -> None:
            params[0].name, params[1].name = "tile_start", "tile"
            pruner = Pruner(cut.region)
            pruner.leave_captures(cut.region)
            with self.within([*self.nest, Level("sweep", (build.index(cut.length),), params, attrs)]):
                self.write(build.region((), lambda: pruner.inline(cut.region, params)))

        build.sweep(cut.length, (), body, **attrs)


def find_axes(program: Program, *_: object) -> Program:
    return _Axes().program(program)
