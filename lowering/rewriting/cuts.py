"""Cutting some statements along one axis, so that each piece can be computed alone.

A store is cut along an axis of its own. One that adds may instead be cut along an axis that its value sums over, and
then each piece adds its terms. That is how the gradients of a layer's input and of its weights share one pass.

    dx[0:N, :] += f(x)                         sweep (start, size) over N:
    dw[:] += sum(g(x), axis=0)       ->          dx[start :+ size, :] += f(x[start :+ size])
                                                 dw[:] += sum(g(x[start :+ size]), axis=0)

The statements are stores, and before them perhaps loads of writable memory, or one ordered loop that only stores.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from lowering import build, ops
from lowering.analysis.liveness import Liveness
from lowering.analysis.placement import may_not_end
from lowering.ir.nodes import Node, Region, buffer_of, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import F32, F64, Dim, Shape
from lowering.ops import control
from lowering.ops.access import access, access_shape, adds
from lowering.ops.dynamic import is_fixed
from lowering.ops.movement import unviewed
from lowering.ops.reductions import reduced_axes, reduces_by
from lowering.rewriting.nests import statements
from lowering.rewriting.slicing import Slicer

Roots: TypeAlias = list[tuple[Node, int | None]]


@dataclass(frozen=True)
class Terms:
    """A value is the sum of its pieces, if each of these `sums` is cut along these axes of its arguments."""

    sums: Mapping[Node, Sequence[int | None]]
    passed: Mapping[Node, Sequence[int]]
    """The linear steps from those sums to the value, each with the arguments that lead there."""

    def __or__(self, other: Terms) -> Terms:
        return Terms({**self.sums, **other.sums}, {**self.passed, **other.passed})

    def piece(self, node: Node, slicer: Slicer) -> Node:
        with build.setting(source=node.source):
            if node in self.sums:
                return build.emit(node.op, *map(slicer.cut, node.args, self.sums[node]))
            own = self.passed[node]
            return build.emit(node.op, *(self.piece(x, slicer) if k in own else x for k, x in enumerate(node.args)))


Axis: TypeAlias = int | Terms


@dataclass(frozen=True)
class Cut:
    name: str
    """The axis, by its number in the store that led to it."""
    length: Dim
    region: Region
    """One piece, from its start and its size."""
    whole: list[Node]
    """The values that every piece would compute whole."""
    has_terms: bool

    @property
    def repeated(self) -> list[Node]:
        return [node for node in self.whole if node.op.is_heavy]

    @property
    def repeats_contraction(self) -> bool:
        return any(isinstance(node.op, ops.Contract | ops.Result | ops.Ordering) for node in self.repeated)

    @property
    def has_room(self) -> bool:
        """Whether a value can hold the whole axis."""
        return is_fixed(self.length) or isinstance(build.index(self.length).op, ops.Extent)


def stores_of(effects: Sequence[Node]) -> list[Node]:
    return [node for node, _ in statements(Region((), tuple(effects), ())) if isinstance(node.op, ops.Store)]


def _roots(store: Node, axis: Axis) -> Roots:
    if isinstance(axis, Terms):
        return [slot for node, axes in axis.sums.items() for slot in zip(node.args, axes)]
    return [(arg, axis) for arg in store.args]


def linear_arguments(node: Node) -> Sequence[int]:
    """Those that an op adds up or passes on. A factor is left out: an infinite one would turn a piece of 0 into NaN."""
    if node.op in (ops.ADD, ops.SUB):
        return 0, 1
    if node.op is ops.SELECT and constant(node.args[2]) == 0:
        return (1,)
    passes_on = node.op is ops.NEG or isinstance(node.op, ops.Movement) or reduces_by(node, ops.ADD)
    return (0,) if passes_on else ()


def _is_aligned(a: Node, a_axis: int, b: Node, b_axis: int, steady: frozenset[Node]) -> bool:
    """Whether each piece of two accesses to a buffer stays in a slab of its own. `steady` must not move that slab."""
    for x, y in zip(access(a)[1], access(b)[1]):
        is_along = (varying(x.shape), varying(y.shape)) == ([a_axis], [b_axis])
        if (
            is_along
            and unviewed(x) is unviewed(y)
            and isinstance(unviewed(x).op, ops.Span)
            and x.free.isdisjoint(steady)
        ):
            return True
    return False


class _Cutter:
    def __init__(self, effects: Sequence[Node], length: Dim) -> None:
        self.effects, self.length, self.stores = effects, length, stores_of(effects)
        self.moved = [effect for effect in effects if not isinstance(effect.op, ops.Store)]
        self.params = control.chunk_params(build.index(length))

    def slicer(self, roots: Roots) -> Slicer:
        return Slicer(build.span(*self.params), roots, moved=self.moved)

    def reach(self, roots: Roots) -> set[object]:
        """What a cut touches of the work that stores may share."""
        slicer = self.slicer(roots)
        return {*slicer.touched, *((loop, *field) for loop, fields in slicer.fields.items() for field in fields)}

    def fit(self, roots: Roots, reached: set[object]) -> tuple[int, int]:
        shared = self.reach(roots) & reached
        return sum(not isinstance(slot[0].op, ops.Load) for slot in shared), len(shared)  # type: ignore[index]

    def terms(self, node: Node, reached: set[object]) -> Terms | None:
        if isinstance(node.op, ops.Reduction) and node.op.function is ops.ADD:
            ways = [axes for length, axes in reduced_axes(node) if length == self.length]
            if ways:
                return Terms({node: max(ways, key=lambda axes: self.fit(list(zip(node.args, axes)), reached))}, {})
        positions = linear_arguments(node)
        found = Terms({}, {node: positions})
        for position in positions:
            if (own := self.terms(node.args[position], reached)) is None:
                return None
            found |= own
        return found if positions else None

    def matched(self, lead: Node, axis: int, with_terms: bool) -> dict[Node, Axis] | None:
        """For each store, the axis that cuts what they share in the way that `axis` of the `lead` does."""
        axes: dict[Node, Axis] = {lead: axis}
        reached = self.reach(_roots(lead, axis)) if len(self.stores) > 1 else set()
        for store in (own for own in self.stores if own is not lead):
            ways: list[Axis] = [k for k, own in enumerate(access_shape(store)) if own == self.length]
            is_float_sum = adds(store) and store.args[0].dtype in (F32, F64)
            if with_terms and is_float_sum and (terms := self.terms(store.args[0], reached)):
                ways.append(terms)
            if not ways:
                return None
            axes[store] = max(ways, key=lambda way: (self.fit(_roots(store, way), reached), way == axis))
            reached |= self.reach(_roots(store, axes[store]))
        return axes

    def is_safe(self, axes: Mapping[Node, Axis], slicer: Slicer) -> bool:
        """Pieces run in any order, so two accesses to one buffer must cut it at the same places, unless both add."""
        steady = frozenset(param for loop in self.moved for region in loop.regions for param in region.params)
        loads = [(node, axis) for node, axis in slicer.reached if node in self.moved]
        pairs = itertools.combinations_with_replacement if steady else itertools.combinations
        for (a, one), (b, other) in pairs([*axes.items(), *loads], 2):
            commute = (adds(a) and adds(b)) or (a in self.moved and b in self.moved)
            if buffer_of(a) is not buffer_of(b) or commute:
                continue
            if isinstance(one, Terms) or isinstance(other, Terms) or not _is_aligned(a, one, b, other, steady):
                return False
        return True

    def is_in_order(self, slicer: Slicer) -> bool:
        """Whether the axis runs along a scan or a sort, or along a value that a loop carries whole.

        A loop that an earlier stage could run is no obstacle.
        """
        stored = [store.args[0] for store in self.stores]
        results = (x for x in slicer.blocked if isinstance(x.op, ops.Result) and x.args[0] in slicer.whole_loops)
        stageable = {x for x in results if x not in stored and not x.free and not may_not_end(x)}
        return any(
            isinstance(node.op, ops.Cumulate | ops.Ordering | ops.Put)
            or (isinstance(node.op, ops.Result) and not isinstance(node.args[0].op, ops.Fold))
            or (isinstance(node.op, ops.Param) and is_fixed(self.length))
            for node in slicer.blocked
            if node not in stageable
        )

    def emit(self, effects: Sequence[Node], axes: Mapping[Node, Axis], slicer: Slicer) -> None:
        def arguments(store: Node) -> list[Node]:
            axis = axes[store]
            if isinstance(axis, Terms):
                return [axis.piece(store.args[0], slicer), *store.args[1:]]
            return [slicer.cut(arg, axis) for arg in store.args]

        for loop in (effect for effect in effects if effect.regions):
            slicer.control(loop, lambda: self.emit(loop.regions[0].effects, axes, slicer))
        stores = [effect for effect in effects if effect in axes]
        for store, args in [(store, arguments(store)) for store in stores]:  # every load comes before any store
            build.restate(store, args)

    def cut(self, name: str, axes: Mapping[Node, Axis]) -> Cut | None:
        slicer = self.slicer([slot for store, axis in axes.items() for slot in _roots(store, axis)])
        if self.is_in_order(slicer) or not self.is_safe(axes, slicer):
            return None
        region = build.region(self.params, lambda *_: self.emit(self.effects, axes, slicer))
        needed = region.free | build.index(self.length).free
        if not needed.isdisjoint(self.moved):  # a piece, or the length itself, still needs one of them whole
            return None
        unchanged = (x for x in Liveness(region.effects).nodes if x.free.isdisjoint(self.params) and not x.regions)
        whole = [node for node in unchanged if not any(own.effect for own in node.free)]
        return Cut(name, self.length, region, whole, any(isinstance(axis, Terms) for axis in axes.values()))


def _largest_first(stores: Sequence[Node]) -> list[Node]:
    """One store to each buffer."""
    return sorted({buffer_of(store): store for store in stores}.values(), key=lambda store: -buffer_of(store).size)


def cuts(effects: Sequence[Node], tiled: Collection[Node], with_terms: bool = False) -> Iterator[Cut]:
    """The ways to cut along an axis that is no tile yet. With terms, any store may have that axis, else the first."""
    stores, seen = stores_of(effects), list[Mapping[Node, Axis]]()
    for lead in _largest_first(stores) if with_terms else stores[:1]:
        for axis, length in enumerate(access_shape(lead)):
            if length == 1 or length in tiled:
                continue
            cutter = _Cutter(effects, length)
            if (axes := cutter.matched(lead, axis, with_terms)) is None or axes in seen:
                continue
            seen.append(axes)
            name = f"{axis} of {buffer_of(lead).name}" if with_terms else str(axis)
            if (cut := cutter.cut(name, axes)) is not None:
                yield cut


def row_axis(shape: Shape) -> int | None:
    """The first that is longer than 1."""
    return next((axis for axis, length in enumerate(shape) if length != 1), None)


def common_rows(shapes: Sequence[Shape]) -> int:
    """The length of every shape's row axis. 0 if they differ, or have none."""
    lengths = {next((length for length in shape if length != 1), 0) for shape in shapes}
    only = lengths.pop() if len(lengths) == 1 else 0
    return only if isinstance(only, int) else 0


def some_rows(stores: Sequence[Node], first: Node, count: int) -> Region | None:
    """The stores of `count` rows. None if those cannot be had without computing the others. Loops are left unpruned."""
    slots = [[(arg, row_axis(access_shape(store))) for arg in store.args] for store in stores]
    slicer = Slicer(build.span(first, count), [slot for own in slots for slot in own])
    if any(isinstance(node.op, ops.Contract | ops.Result) for node in postorder(slicer.blocked)):
        return None

    def body() -> None:
        for store, own in zip(stores, slots):
            build.restate(store, [slicer.cut(*slot) for slot in own])

    return build.region((), body)
