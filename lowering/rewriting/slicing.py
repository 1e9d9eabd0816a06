"""Computing part of a value without computing the rest.

An axis is followed from a use back through the ops that made it, so axes are joined by use and never by length: one
value may be cut along its rows for one use and left whole for another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from lowering import build, ops
from lowering.analysis.liveness import Liveness
from lowering.analysis.patterns import is_computed
from lowering.analysis.verifier import is_inside
from lowering.analysis.work import is_light
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Region, buffer_of, constant, postorder
from lowering.ir.op import AxisFlow
from lowering.ir.rewrite import inline
from lowering.ir.shapes import operand_axes, varies, varying
from lowering.ir.types import BOOL, Shape, Type
from lowering.ops import control
from lowering.ops.dynamic import is_fixed
from lowering.ops.movement import coordinates
from lowering.ops.reductions import Reduced, spread
from lowering.simplify.linear import linear

Slot: TypeAlias = tuple[Node, int]
"""A value and one of its dimensions."""
_GATHER_BUDGET = 200


class Slicer:
    """Cuts values at one vector of `positions`, all within bounds. Dead carried values are left for `prune`.

    A `shallow` one leaves contractions and loops whole. An effect cannot be made again for a part, unless the caller
    has `moved` it: a load, or a loop, whose cut copy then takes its place in the open region.
    """

    def __init__(
        self,
        positions: Node,
        roots: Iterable[tuple[Node, int | None]],
        known: Mapping[Slot, Node] | None = None,
        shallow: bool = False,
        moved: Collection[Node] = (),
    ) -> None:
        self.moved = moved
        self.positions, self.stops = positions, (ops.Contract, ops.Result) if shallow else ()
        self.memo: dict[Slot, Node] = dict(known or {})
        self.whole_loops: set[Node] = set()
        """Those that a piece would have to run whole beside its own part, so that they are not cut at all."""
        roots = list(roots)
        self._follow_all(roots)
        while found := self._needed_whole():
            self.whole_loops |= found
            self._follow_all(roots)

    def _follow_all(self, roots: Iterable[tuple[Node, int | None]]) -> None:
        self.reached: dict[Slot, None] = {}
        self.blocked: list[Node] = []
        """The values that had to be computed whole, and then cut."""
        self.fields: dict[Node, dict[tuple[int, int], None]] = {}
        self.carried: dict[Node, control.Field] = {}
        self.loops: dict[Node, dict[tuple[int, int], Node]] = {}
        for loop in (effect for effect in self.moved if effect.regions):
            self._enter(loop)
        for node, axis in roots:
            self._follow(node, axis)

    def _needed_whole(self) -> set[Node]:
        """The loops in which a part of a carried value needs all of it, as where each turn permutes it."""
        loops = (loop for loop in self.fields if isinstance(loop.op, ops.Loop | ops.While) and loop not in self.moved)
        carried = {x: loop for loop in loops for k, _ in self.fields[loop] for x in control.carried(loop)[k]}
        if not carried:
            return set()
        owners = dict(self.carried)

        def tests(owner: Node) -> list[Node]:
            others = (region for region in owner.regions if region not in control.yielding(owner))
            return [*control.head(owner), *(x for region in others for x in region.results)]

        def needs(node: Node) -> Sequence[Node]:
            if (field := control.field_of(node, owners)) is None:
                return node.args
            owners.update(control.carriers([field[0]]))
            return [*control.sources(*field), *tests(field[0])]

        def is_in_a_loop(node: Node) -> bool:
            return not node.free.isdisjoint(owners)

        flows = ((node, self._operand_axes(node, axis)) for node, axis in self.reached if is_in_a_loop(node))
        whole = [x for node, axes in flows for x, own in zip(node.args, axes or ()) if own is None]
        whole += [*self.blocked, *(x for owner in self.fields for x in tests(owner))]
        return {carried[x] for x in postorder(whole, needs, is_in_a_loop) if x in carried}

    def _enter(self, owner: Node) -> None:
        self.carried |= control.carriers([owner])
        self.fields.setdefault(owner, {})

    def _operand_axes(self, node: Node, axis: int) -> AxisFlow:
        return None if node.effect and node not in self.moved else operand_axes(node, axis)

    def _follow(self, node: Node, axis: int | None) -> None:
        if axis is None or not varies(node, axis) or (node, axis) in self.reached:
            return
        self.reached[node, axis] = None
        if (node, axis) in self.memo:
            return
        field = control.field_of(node, self.carried)
        if isinstance(node.op, self.stops) or (field and field[0] in self.whole_loops):
            self.blocked.append(node)
        elif field and (node in self.carried or not field[0].effect or field[0] in self.moved):
            owner, position = field
            self._enter(owner)
            self.fields[owner][position, axis] = None
            for value in control.sources(owner, position):
                self._follow(value, axis)
        elif (axes := self._operand_axes(node, axis)) is not None:
            for arg, own in zip(node.args, axes):
                self._follow(arg, own)
        elif not is_light(node):
            self.blocked.append(node)

    @property
    def touched(self) -> set[Slot]:
        """The loads and the heavy values that it cuts: the work that two cuts may share."""
        return {(node, axis) for node, axis in self.reached if node.op.is_heavy or isinstance(node.op, ops.Load)}

    def cut(self, node: Node, axis: int | None) -> Node:
        if axis is None or not varies(node, axis):
            return node
        if (node, axis) not in self.memo:
            with build.setting(source=node.source):
                new = self.memo[node, axis] = self._cut(node, axis)
            new.name = new.name or node.name
        return self.memo[node, axis]

    def _shape(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], self.positions.shape[0], *shape[axis + 1 :])

    def _cut(self, node: Node, axis: int) -> Node:
        if isinstance(node.op, ops.Span):
            return self.positions + node.args[0]
        if isinstance(node.op, ops.Result) and node.args[0] in self.fields:
            return self.control(node.args[0])[node.op.index, axis]
        axes = self._operand_axes(node, axis)
        if axes is None or isinstance(node.op, self.stops):
            picks = coordinates(node.shape)
            picks[axis] = build.along(self.positions, axis, node.rank)
            return build.broadcast(gather(node, picks, node.rank), self._shape(node.shape, axis))
        if node.effect:
            return build.restate(node, list(map(self.cut, node.args, axes)))
        op = node.op.with_shape(self._shape(node.shape, axis)) if isinstance(node.op, ops.Shaped) else node.op
        return build.emit(op, *[self.cut(arg, own) for arg, own in zip(node.args, axes)])

    def control(self, node: Node, effects: Callable[[], None] = lambda: None) -> dict[tuple[int, int], Node]:
        """A copy that carries the cut values beside the whole ones. For a moved loop, `effects` emits its own."""
        if node in self.loops:
            return self.loops[node]
        slots, carried = list(self.fields[node]), control.carried(node)
        for position, axis in slots:
            for old in carried[position]:
                self.memo[old, axis] = build.param(Type(old.dtype, self._shape(old.shape, axis)), name=old.name)

        def grown(region: Region) -> Region:
            params: list[Node] = []
            for param in region.params:
                params += [param, *(self.memo[param, axis] for k, axis in slots if param in carried[k])]
            results = self._interleaved(region.results, slots) if region in control.yielding(node) else region.results
            return Region(tuple(params), build.region((), effects).effects, tuple(results))

        order = [(k, axis) for k in range(len(node.types)) for axis in (None, *(a for j, a in slots if j == k))]
        args = [*control.head(node), *self._interleaved(control.initial(node), slots)]
        # The copy gets parameters of its own, since it may use the original's results.
        bodies = [lambda *values, own=own: inline(own, values) for own in map(grown, node.regions)]
        results = build.control(node.op_as(ops.Control).keeping([k for k, _ in order]), args, bodies)
        self.loops[node] = {(k, axis): value for (k, axis), value in zip(order, results) if axis is not None}
        return self.loops[node]

    def _interleaved(self, values: Sequence[Node], slots: Sequence[tuple[int, int]]) -> list[Node]:
        return [self.cut(x, axis) for k, x in enumerate(values) for axis in (None, *(a for j, a in slots if j == k))]


def along_terms(reduction: Node, axis: Reduced, shallow: bool = False) -> Slicer:
    """It follows an axis that a reduction removes."""
    return Slicer(build.span(0, axis.length), zip(reduction.args, axis.axes), shallow=shallow)


def chunks_of(slots: Sequence[tuple[Node, int | None]], positions: Node) -> list[Node]:
    """Values cut for one chunk of a loop: as deeply as can be, unless every chunk would then redo an inner loop's
    contraction. Chained, such repeats would multiply."""
    deep = Slicer(positions, slots)
    values = [deep.cut(*slot) for slot in slots]
    live = Liveness(values)
    # A loop that the chunk does not change runs once, before all the chunks.
    cut_loops = {param for param, loop in live.owners.items() if not loop.free.isdisjoint(positions.free)}
    inner = (x for x in live.nodes if isinstance(x.op, ops.Contract | ops.Result) and not x.free.isdisjoint(cut_loops))
    has_fixed_length = all(is_fixed(x.shape[axis]) for x, axis in slots if x.rank and axis is not None)
    if not has_fixed_length or not any(node.free.isdisjoint(positions.shape) for node in inner):
        return values
    shallow = Slicer(positions, slots, shallow=True)
    return [shallow.cut(*slot) for slot in slots]


class _Overgrown(Exception):
    """Shifts of shifts can multiply the size of an expression at every step."""


def gather(x: Node, picks: Sequence[Node], rank: int, valid: Node | None = None) -> Node:
    """`x` at one index for each dimension, pushed through elementwise ops and into loads.

    The indices are scalars or have `rank`. They are within bounds where `valid`; elsewhere the result is anything.
    """
    memo: dict[tuple[Node, ...], Node] = {}

    def at(node: Node, picks: Sequence[Node], valid: Node) -> Node:
        if not node.rank:
            return node
        picks = [build.index(0) if length == 1 else pick for pick, length in zip(picks, node.shape)]
        picks = [pick.args[0] if isinstance(pick.op, ops.Broadcast) else pick for pick in picks]
        if valid.rank and is_computed(valid) and is_inside(picks, node.shape):
            valid = build.const(True, BOOL)  # the parts of a stack then share their work, at their own shape
        key = (node, valid, *picks)
        if key not in memo:
            if len(memo) > _GATHER_BUDGET:
                raise _Overgrown
            with build.setting(source=node.source):
                memo[key] = pushed(node, picks, valid)
            memo[key].name = memo[key].name or node.name
        return memo[key]

    def pushed(node: Node, picks: Sequence[Node], valid: Node) -> Node:
        args = node.args
        if isinstance(node.op, ops.Elementwise):
            return build.emit(node.op, *(at(arg, picks, valid) for arg in args))
        match node.op:
            case ops.Span():
                return picks[0] + args[0]
            case ops.Movement():
                return at(args[0], node.op.origin(node, picks), valid)
            case ops.Load() if not node.effect:
                mask, *indices = (at(arg, picks, valid) for arg in args)
                return build.load(buffer_of(node), indices, mask & valid)
            case ops.Take():
                mask, *indices = (at(arg, picks, valid) for arg in args[1:])
                inside = _within(node, indices)
                found = at(args[0], [*indices, *picks][: args[0].rank], valid & mask & inside)
                return _guarded(found, mask, inside)
        return _taken(node, picks, rank, valid)

    valid = build.const(True, BOOL) if valid is None else valid
    try:
        return at(x, picks, valid)
    except _Overgrown:
        return _taken(x, picks, rank, valid)
    finally:
        memo.clear()  # the two functions hold it, and each other


def fused_take(node: Node) -> Node:
    """A `take`, moved as far towards memory as it goes."""
    x, valid, *indices = node.args
    inside = _within(node, indices)
    rest = [build.coordinate(node.shape, k) for k in range(x.rank - len(indices))]
    return build.broadcast(_guarded(gather(x, [*indices, *rest], node.rank, valid & inside), valid, inside), node.shape)


def _within(take: Node, indices: Sequence[Node]) -> Node:
    inside = build.const(True, BOOL)
    for index, length in () if take.op_as(ops.Indexing).inside else zip(indices, take.args[0].shape):
        inside = inside & ((index >= 0) & (index < length))
    return inside


def _guarded(found: Node, valid: Node, inside: Node) -> Node:
    if inside is not valid:
        found = build.select(inside, found, build.const(math.nan if found.dtype.is_float else 0, found.dtype))
    return build.select(valid, found, 0)


def _taken(x: Node, picks: Sequence[Node], rank: int, valid: Node) -> Node:
    """A `take` that leaves alone the dimensions that pass through, and slices the sliced ones one at a time."""
    landing: dict[int, int] = {}
    for source, pick in enumerate(picks):
        axes = varying(pick.shape)
        if len(axes) != 1 or axes[0] in landing or x.shape[source] == 1:
            continue
        vector = build.view(pick, axes)
        alone = all(axes[0] not in varying(other.shape) for k, other in enumerate(picks) if k != source)
        if linear(vector) == linear(build.span(0, x.shape[source])) and vector.shape[0] == x.shape[source]:
            landing[axes[0]] = source
        elif alone and isinstance(vector.op, ops.Span) and constant(valid) is True and upper(vector.shape[0]) > 0:
            x, landing[axes[0]] = build.take_along(x, source, vector), source
    indexed = [k for k in range(x.rank) if k not in landing.values() and x.shape[k] != 1]
    x = build.view(x, (*indexed, *map(landing.get, range(rank))))
    return build.take(x, [picks[k] for k in indexed], valid, inside=True) if indexed else x


def term_at(reduction: Node, position: Sequence[Node]) -> Node:
    """For every element of a reduction, its term at one position along the axes that it removes."""
    kept = build.coordinates(reduction.shape)
    picks = spread(reduction, kept, position, build.index(0))
    elements = (gather(arg, own, reduction.rank) for arg, own in zip(reduction.args, picks))
    return reduction.op_as(ops.Reduction).term(*elements)
