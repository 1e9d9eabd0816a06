"""Cuts a stage into loop nests, and decides which values they keep in scratch memory.

A value is computed again wherever it is used, unless that would cost more than storing it. Reductions, contractions and
carried values are always stored, but a contraction with one consumer runs inside that consumer's nest.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, cast

from lowering import build, ops
from lowering.analysis.placement import Block
from lowering.analysis.work import TYPICAL_TRIPS, elements
from lowering.backends.native.addresses import address_parts, contiguous_axis, is_plain, is_woven
from lowering.ir.nodes import Node, buffer_of, buffers, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import Shape
from lowering.ops import control
from lowering.ops.access import access, access_shape, written
from lowering.ops.movement import unviewed
from lowering.ops.reductions import reduced_axes, spread
from lowering.simplify.linear import affine
from lowering.thresholds import CACHED, LONG_BODY, PIECES, SHORT_SUM, VECTOR

Dims: TypeAlias = tuple[int | None, ...]
"""For each dimension of a value, the dimension of the nest that runs along it. `SCATTERED` if it is indexed."""
SCATTERED = -1


@dataclass(eq=False)
class StoredValue:
    """A value in memory. Its vectors run along `lane`."""

    node: Node
    frequency: float
    lane: int | None = None
    is_buffer: bool = False
    """A load that reads its buffer in place: it has a copy only where one is asked for."""
    readers: list[tuple[LoopNest, Dims]] = field(default_factory=list)
    block: Block | None = None
    result: Item | None = None
    """Of a slot of control flow: where it is read once that is over."""

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.node.shape)


@dataclass(eq=False)
class LoopNest:
    """A loop nest. It runs over the elements of `node`, then over whatever `summed` adds up."""

    node: Node
    shape: tuple[int, ...]
    out: StoredValue | None
    frequency: float
    block: Block
    time: int
    is_rare: bool
    """Whether it lies on the unlikely side of a branch. Then it is not unrolled, which saves time in LLVM."""
    summed: Node | None = None
    summed_dims: Dims = ()
    """Where the dimensions of the result of `summed` lie."""
    reads: list[tuple[StoredValue, Dims]] = field(default_factory=list)
    cost: float = 1
    lane: int | None = None
    outer_rank: int = 0
    widest: dict[int, int] = field(default_factory=dict)
    """For each dimension, the bits of the widest value that it computes along there."""
    shifts: bool = False
    """Whether it may read an element at another place than the one that it writes."""
    sums_scores: bool = False
    """Then it takes one accumulator for each, so that their bits do not depend on the size of its block."""

    def __post_init__(self) -> None:
        self.outer_rank = len(self.shape)

    @property
    def copies(self) -> int:
        """How many vectors one turn of its loop may take."""
        return 1 if self.is_rare or self.cost > LONG_BODY else 4

    @property
    def points(self) -> float:
        """Those at which it reads its operands. The keys and the places of a `least` come from one pass."""
        is_shared = isinstance(self.node.op, ops.Least) and self.out is not None and self.out.node is self.node
        return elements(self.node.op.domain(self.node)) / 2 if is_shared else math.prod(self.shape)

    @property
    def source(self) -> StoredValue | None:
        """The load that it only copies to scratch. It then transposes that by itself, if their lanes differ."""
        load = self.node.args[0] if isinstance(self.node.op, ops.Copy) else self.node
        is_kept = self.out is not None and self.out.node is self.node
        return next((own for own, _ in self.reads if own.is_buffer and own.node is load), None) if is_kept else None

    @property
    def is_one_by_one(self) -> bool:
        """Whether it is a scatter that combines. Its lanes might share a place, so it has none."""
        is_scatter = isinstance(self.node.op, ops.Store) and self.node.op.combine is not None
        return is_scatter and contiguous_axis(self.node, len(self.shape)) is None

    @property
    def contracts(self) -> bool:
        return self.summed is not None and isinstance(self.summed.op, ops.Contract)


@dataclass(eq=False)
class Scope:
    """A block in its place."""

    block: Block
    frequency: float
    """How often it runs in one item of the grid."""
    visible: ChainMap[Node, Item]
    is_rare: bool = False
    items: list[Item] = field(default_factory=list)
    exits: list[LoopNest] = field(default_factory=list)
    """They copy its results to their slots."""
    end: int = 0


@dataclass(eq=False)
class Item:
    """A step, or a parameter, in its place."""

    node: Node
    scope: Scope
    time: int
    tensor: StoredValue | None = None
    consumers: int = 0
    uses: dict[tuple[LoopNest, Dims], None] = field(default_factory=dict)
    nests: list[LoopNest] = field(default_factory=list)
    is_pinned: bool = False
    """A value that is indexed must be in memory."""
    in_place: bool = False
    inner: list[Scope] = field(default_factory=list)
    slots: list[StoredValue | None] = field(default_factory=list)
    """Where control flow keeps its results. Its `nests` copy the initial values there."""


def own_dims(shape: Sequence[object]) -> Dims:
    return tuple(None if length == 1 else k for k, length in enumerate(shape))


def lane_of(dims: Sequence[int | None], lane: int | None) -> int | None:
    """The dimension of a value that runs along a nest's `lane`, if one does."""
    return dims.index(lane) if lane is not None and lane in dims else None


def _kept(node: Node, dims: Dims) -> Dims:
    return tuple(None if length == 1 else own for length, own in zip(node.shape, dims))


def indexed_dims(node: Node, dims: Dims) -> Dims:
    """The dimensions of the first operand of a `take` or a `put`."""
    found: list[int | None] = []
    for index in access(node)[1]:
        pattern, axes = affine(index), varying(index.shape)
        found.append(None if not axes else dims[axes[0]] if pattern and pattern.steps == {axes[0]: 1} else SCATTERED)
    return _kept(node.args[0], (*found, *dims))


def is_written_out(node: Node) -> bool:
    """Whether a reduction has so few terms that it is computed like an elementwise value."""
    if not isinstance(node.op, ops.Reduce) or not varying(node.shape):
        return False
    return 0 < elements(node.args[0].shape) <= SHORT_SUM * elements(node.shape)


def operands(node: Node, dims: Dims) -> Iterator[tuple[Node, Dims]]:
    """What computing a value on the spot reads."""
    if isinstance(node.op, ops.View):
        yield node.args[0], tuple(spread(node, dims, (), None)[0])
        return
    if isinstance(node.op, ops.Reduce):
        yield node.args[0], tuple(spread(node, dims, [None] * len(node.op.axes), None)[0])
        return
    if isinstance(node.op, ops.Take):
        yield node.args[0], indexed_dims(node, dims)
    for arg in address_parts(node) if isinstance(node.op, ops.Access) else node.args:
        yield arg, _kept(arg, dims)


def summed_operands(node: Node, dims: Dims, first: int) -> tuple[list[tuple[Node, Dims]], tuple[int, ...]]:
    """The operands of a reduction, without its masks, and the lengths that it sums, numbered from `first`."""
    lengths = cast(tuple[int, ...], tuple(length for length, _ in reduced_axes(node)))
    places = spread(node, dims, range(first, first + len(lengths)), None)
    return [(x, tuple(own)) for k, (x, own) in enumerate(zip(node.args, places)) if k not in node.op.masks], lengths


class Fusion:
    def __init__(self, body: Block, trips: Mapping[Node, float]) -> None:
        """`trips` has the mean of each loop. Those on a rare path are left out, lest they shape the common one."""
        self.trips = trips
        self.nests: list[LoopNest] = []
        self.clock = 0
        self.body = self.enter(Scope(body, 1.0, ChainMap()))
        self.decide(self.body)

    def enter(self, scope: Scope) -> Scope:
        visible = scope.visible
        for step in scope.block.steps:
            node = step.node
            self.clock += 1
            item = Item(node, scope, self.clock)
            if step.blocks:
                self.enter_regions(item, step.blocks)
            elif isinstance(node.op, ops.Result):
                item.tensor = slot = visible[node.args[0]].slots[node.op.index]
                if slot is not None and visible[node.args[0]].scope is scope:
                    slot.result = item
            visible[node] = item
            scope.items.append(item)
        for node in (*(arg for item in scope.items for arg in item.node.args), *scope.block.region.results):
            if node in visible:
                visible[node].consumers += 1
        self.clock = scope.end = self.clock + 1
        return scope

    def enter_regions(self, item: Item, blocks: Sequence[Block]) -> None:
        node, outer = item.node, item.scope
        item.slots = [StoredValue(build.param(type), outer.frequency) if type.shape else None for type in node.types]
        for block, share in zip(blocks, self.shares(node)):
            is_unlikely = isinstance(node.op, ops.If) and node.op.likely and block is blocks[1]
            scope = Scope(block, outer.frequency * share, outer.visible.new_child(), outer.is_rare or is_unlikely)
            for params, slot in zip(control.carried(node), item.slots):
                scope.visible.update((param, Item(param, scope, self.clock, slot)) for param in params if slot)
            item.inner.append(self.enter(scope))

    def shares(self, node: Node) -> list[float]:
        """How often each region runs, for each time that the node does. Either side of a branch must be fast."""
        if isinstance(node.op, ops.If):
            return [1, 1e-3] if node.op.likely else [0.5, 0.5]
        return [max(self.trips.get(node, TYPICAL_TRIPS), 1)] * len(node.regions)

    def nest(self, node: Node, shape: Shape, out: StoredValue | None, scope: Scope, time: int) -> LoopNest:
        lengths = cast(tuple[int, ...], shape)
        self.nests.append(LoopNest(node, lengths, out, scope.frequency, scope.block, time, scope.is_rare))
        return self.nests[-1]

    def use(self, node: Node, dims: Dims, nest: LoopNest, scope: Scope) -> None:
        if not node.rank:
            return
        item = scope.visible.get(node)
        if item is None:  # an atom of an address, which no step computes
            for arg, own in operands(node, dims):
                self.use(arg, own, nest, scope)
        elif isinstance(item.node.op, ops.Param | ops.Result):
            self.read(item, nest, dims)
        else:
            item.uses[nest, dims] = None

    def read(self, item: Item, nest: LoopNest, dims: Dims) -> None:
        assert item.tensor is not None
        nest.reads.append((item.tensor, dims))
        item.tensor.readers.append((nest, dims))

    def assignments(
        self, values: Sequence[Node], slots: Sequence[StoredValue | None], scope: Scope, time: int
    ) -> list[LoopNest]:
        found = [self.nest(value, value.shape, slot, scope, time) for value, slot in zip(values, slots) if slot]
        for nest in found:
            self.use(nest.node, own_dims(nest.shape), nest, scope)
        return found

    def decide(self, scope: Scope, slots: Sequence[StoredValue | None] = ()) -> None:
        """Backwards, so that every use of a value is known by the time that it is reached."""
        scope.exits = self.assignments(scope.block.region.results, slots, scope, scope.end)
        for item in reversed(scope.items):
            node = item.node
            if item.inner:
                for inner in reversed(item.inner):
                    self.decide(inner, item.slots if inner.block.region in control.yielding(node) else ())
                item.nests = self.assignments(control.initial(node), item.slots, scope, item.time)
            elif isinstance(node.op, ops.Store):
                self.write(item)
            elif isinstance(node.op, ops.Reduction) and not is_written_out(node) and (item.uses or not node.rank):
                self.total(item)
            elif isinstance(node.op, ops.Take | ops.View) and not node.rank:
                item.nests.append(self.nest(node, (), None, scope, item.time))
                item.uses[item.nests[0], ()] = None
                self.value(item)
            elif item.uses:
                self.value(item)

    def keep(self, item: Item) -> LoopNest:
        node, scope = item.node, item.scope
        item.tensor = StoredValue(node, scope.frequency, block=scope.block) if node.rank else None
        for nest, dims in item.uses:
            self.read(item, nest, dims)
        item.nests.append(self.nest(node, node.shape, item.tensor, scope, item.time))
        return item.nests[-1]

    def write(self, item: Item) -> LoopNest:
        nest = self.nest(item.node, access_shape(item.node), None, item.scope, item.time)
        item.nests.append(nest)
        for part in (written(item.node)[0], *address_parts(item.node)):
            self.use(part, _kept(part, own_dims(nest.shape)), nest, item.scope)
        return nest

    def runs_inside(self, item: Item, nest: LoopNest, dims: Dims) -> bool:
        """Whether a contraction can run in the nest of its one consumer."""
        own = [d for d in dims if d is not None]
        return (
            isinstance(item.node.op, ops.Contract)
            and not item.is_pinned
            and nest.summed is None
            and nest.block is item.scope.block
            and not isinstance(nest.node.op, ops.Cumulate | ops.Ordering | ops.Put)
            and sorted(own) == varying(nest.shape)
            and [nest.shape[d] for d in own] == [n for n in item.node.shape if n != 1]
            and nest.cost <= LONG_BODY
            and not (isinstance(nest.node.op, ops.Store) and contiguous_axis(nest.node, len(nest.shape)) is None)
            # A load may be copied ahead of the nest, and needs its indices by then.
            and item.node not in postorder([tensor.node for tensor, _ in nest.reads if tensor.is_buffer])
        )

    def total(self, item: Item) -> None:
        node = item.node
        nest, dims = next(iter(item.uses)) if len(item.uses) == 1 else (None, ())
        if nest is None or not self.runs_inside(item, nest, dims):
            nest, dims = self.keep(item), own_dims(node.shape)
        found, lengths = summed_operands(node, dims, len(nest.shape))
        nest.summed, nest.summed_dims, nest.shape = node, dims, nest.shape + lengths
        for x, places in found:
            self.use(x, places, nest, item.scope)

    def value(self, item: Item) -> None:
        node = item.node
        if isinstance(node.op, ops.Put):
            return self.put(item)
        places = {(self.keep(item), own_dims(node.shape)): None} if self.is_worth_keeping(item) else item.uses
        if isinstance(node.op, ops.Load):
            lane = contiguous_axis(node, node.rank)
            in_place = StoredValue(node, item.scope.frequency, lane, is_buffer=True, block=item.scope.block)
            item.tensor = item.tensor or in_place
            for nest, dims in places:
                nest.reads.append((in_place, dims))
                in_place.readers.append((nest, dims))
        for nest, dims in places:
            nest.cost += _cost(node)
            is_widened_term = isinstance(node.op, ops.Cast) and nest.summed is not None and node in nest.summed.args
            for d in (d for d in dims if d is not None and not is_widened_term):
                nest.widest[d] = max(nest.widest.get(d, 0), 32 if node.dtype.is_float else node.dtype.bits)
            for arg, own in operands(node, dims):
                self.use(arg, own, nest, item.scope)
                if isinstance(node.op, ops.Take) and arg is node.args[0]:
                    item.scope.visible[unviewed(arg)].is_pinned = nest.shifts = True

    def put(self, item: Item) -> None:
        """The sum goes straight into a carried value that nothing else in the loop reads."""
        node = item.node
        chain = [item.scope.visible[node.args[0]]]
        while isinstance(chain[-1].node.op, ops.View):
            chain.append(item.scope.visible[chain[-1].node.args[0]])
        last = chain[-1]
        item.in_place = isinstance(last.node.op, ops.Param | ops.Put) and all(
            own.consumers == 1 and own.scope is item.scope for own in chain
        )
        if item.in_place:
            for nest, dims in item.uses:
                self.use(node.args[0], dims, nest, item.scope)
        else:
            nest = self.keep(item)
            nest.node = node.args[0]
            self.use(node.args[0], own_dims(node.shape), nest, item.scope)
        nest = self.write(item)
        dims = indexed_dims(node, own_dims(nest.shape))
        self.use(node.args[0], dims, nest, item.scope) if item.in_place else self.read(item, nest, dims)

    def is_worth_keeping(self, item: Item) -> bool:
        node = item.node
        if item.is_pinned or (node.effect and not _can_wait(item)) or isinstance(node.op, ops.Cumulate | ops.Ordering):
            return True
        if isinstance(node.op, ops.Reduce):
            (nest, dims), *others = item.uses
            # One inside others is written out once for each of their terms.
            copies = math.prod(n for n, d in zip(cast(tuple[int, ...], node.shape), dims) if d is None)
            is_repeated = bool(others) or nest.points > elements(node.shape) or copies > SHORT_SUM
            return is_repeated or nest.block is not item.scope.block
        if isinstance(node.op, ops.View | ops.Broadcast | ops.Span) or not node.rank:
            return False
        if isinstance(node.op, ops.Copy):
            return True
        size = elements(node.shape)
        repeats = 0.0
        for nest, dims in item.uses:
            times = nest.points / size
            is_summed = any(d is not None and d >= nest.outer_rank for d in dims)
            last = max(filter(None, dims), default=0)
            if nest.contracts and is_summed and times <= 8:
                times = 1  # the registers hold all of its uses
            elif nest.contracts and not is_summed:
                times = math.prod(nest.shape[: nest.outer_rank]) / size
            elif nest.summed is None and is_woven(nest.node, nest.shape, last):
                times /= math.prod(nest.shape[last + 1 :])  # a record's fields share it
            elif nest.is_one_by_one and _recomputing(node, size, set()) > PIECES:
                times *= VECTOR
            repeats += times * nest.frequency / max(item.scope.frequency, 1e-9)
        if repeats > 1.2 and self.follows_contraction(item):
            return True
        keeping = (4 if node.dtype.kind == "bool" else 2) * (PIECES if size > CACHED else 1)  # it leaves the cache
        return (repeats - 1) * _recomputing(node, size, set()) > keeping

    def follows_contraction(self, item: Item) -> bool:
        """Whether storing the value would save storing a contraction."""
        for arg in item.node.args if isinstance(item.node.op, ops.Elementwise) else ():
            own = item.scope.visible.get(arg)
            alone = own is not None and own.consumers == 1 and own.scope is item.scope and arg.shape == item.node.shape
            if own is not None and alone and (isinstance(arg.op, ops.Contract) or self.follows_contraction(own)):
                return True
        return False


def _can_wait(load: Item) -> bool:
    """Whether a load has one use, and nothing stores to its buffer until that is over."""
    if len(load.uses) != 1:
        return False
    ((nest, _),) = load.uses
    between = [item.node for item in load.scope.items if item.node.effect and load.time < item.time <= nest.time]
    return buffer_of(load.node) not in buffers([x for x in between if not isinstance(x.op, ops.Load)], ops.Store)


def _recomputing(node: Node, size: int, seen: set[Node]) -> float:
    if node in seen or elements(node.shape) < size or not node.rank or len(seen) > 32:
        return 0
    seen.add(node)
    args = node.args if isinstance(node.op, ops.Elementwise | ops.View) else ()
    return _cost(node) + sum(_recomputing(arg, size, seen) for arg in args)


def _cost(node: Node) -> float:
    if isinstance(node.op, ops.Load):
        regular = contiguous_axis(node, node.rank) is not None
        return (0 if is_plain(node) else 1 if regular else 16) + (node.dtype.is_narrow)
    return 2 if isinstance(node.op, ops.Take) else 0 if node.op.is_heavy else node.op.cost
