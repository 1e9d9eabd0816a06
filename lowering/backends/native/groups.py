"""Loop fusion: which nests of a block run in the same loops.

    for j: weights[j] = exp(x[j])             for j:
    for j: total += weights[j]         ->       weights[j] = weight = exp(x[j])
                                                total += weight

Nests can share their loops if they have one shape and one lane, and each reads the others' values only at its own
place. Reading, computing and writing then overlap, and a value that only the group uses is never stored. What
stands between two of them moves before the group, or else behind it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from lowering import ops
from lowering.backends.native.addresses import is_plain, offset_of, step_along
from lowering.backends.native.flat import flat_dims
from lowering.backends.native.fusion import Item, LoopNest, summed_operands
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.ops.access import access, adds
from lowering.thresholds import SHORT_AXIS


def shared_dims(nest: LoopNest) -> tuple[int, ...]:
    """The nest's dimension for each of its group's. A reduction has them in the order of its operand."""
    if nest.summed is None:
        return tuple(varying(nest.shape))
    ((_, dims),), _ = summed_operands(nest.summed, nest.summed_dims, nest.outer_rank)
    return tuple(d for d in dims if d is not None)


def _loops(item: Item) -> tuple[tuple[int, ...], int] | None:
    """The shape and the lane of a nest that can share them."""
    if len(item.nests) != 1 or (nest := item.nests[0]).lane is None or nest.node is not item.node:
        return None
    match op := item.node.op:
        case ops.Reduce() if nest.summed is not None:
            can_share = (
                not nest.sums_scores and item.node.dtype is not INDEX
            )  # stored indices are too narrow for a unit
        case ops.Cumulate():
            can_share = op.axis in varying(nest.shape)
        case ops.Store():
            can_share = nest.summed is None and step_along(offset_of(item.node), nest.lane) == 1 and not flat_dims(nest)
        case _ if nest.source is not None:
            can_share = nest.source.lane in (None, nest.lane)
        case _:
            can_share = nest.summed is None and not isinstance(op, ops.Ordering)
    if not can_share:
        return None
    dims = shared_dims(nest)
    return tuple(nest.shape[d] for d in dims), dims.index(nest.lane)


def _direction(nest: LoopNest) -> dict[int, bool]:
    op = nest.node.op
    return {shared_dims(nest).index(op.axis): op.reverse} if isinstance(op, ops.Cumulate) else {}


def _accesses(item: Item) -> list[Node]:
    """Of memory that can be written. A load that is read in place counts where it is used, too."""
    in_place = (tensor.node for nest in item.nests for tensor, _ in nest.reads if tensor.is_buffer)
    return [node for node in (item.node, *in_place) if isinstance(node.op, ops.Memory) and node.effect]


def _conflict(a: Node, b: Node) -> bool:
    if buffer_of(a).home is not buffer_of(b).home or not any(isinstance(x.op, ops.Store) for x in (a, b)):
        return False
    # Terms may be added in any order. Vectors that overlap in part would wait for each other, though.
    return not (adds(a) and adds(b) and access(a)[1][-1:] == access(b)[1][-1:])


@dataclass
class _Part:
    """Some items, the values that they give, and the memory that they touch."""

    items: list[Item] = field(default_factory=list)
    values: set[Node] = field(default_factory=set)
    accesses: list[Node] = field(default_factory=list)

    def add(self, item: Item) -> None:
        self.items.append(item)
        self.values.add(item.node)
        self.accesses += _accesses(item)

    def feeds(self, item: Item) -> bool:
        return not self.values.isdisjoint(item.node.args)

    def clashes(self, item: Item) -> bool:
        return any(_conflict(a, b) for a in _accesses(item) for b in self.accesses)


@dataclass
class Group:
    shape: tuple[int, ...]
    lane: int
    members: list[Item] = field(default_factory=list)

    @property
    def nests(self) -> list[LoopNest]:
        return [item.nests[0] for item in self.members]

    @property
    def directions(self) -> dict[int, bool]:
        """For each dimension along which it has running values: whether they run in reverse."""
        return {dim: reverse for nest in self.nests for dim, reverse in _direction(nest).items()}

    def admits(self, item: Item) -> bool:
        if _loops(item) != (self.shape, self.lane):
            return False
        if any(self.directions.get(dim, reverse) != reverse for dim, reverse in _direction(item.nests[0]).items()):
            return False
        nest, own = item.nests[0], {member.tensor for member in self.members}
        read = [dims for tensor, dims in nest.reads if tensor in own]
        return all(not nest.shifts and tuple(d for d in dims if d is not None) == shared_dims(nest) for dims in read)


def _gathered(group: Group, items: Sequence[Item], copied: Collection[Node]) -> tuple[list[Item], list[Item]]:
    """Fills the group, and gives the other items: those that go before it, and those behind it."""
    before, inside, behind = [], _Part(), _Part()
    for item in items:
        if behind.feeds(item) or behind.clashes(item) or inside.clashes(item):
            behind.add(item)
        elif group.admits(item):
            group.members.append(item)
            inside.add(item)
            if item.nests[0].summed is not None:
                behind.values.add(item.node)
        elif not inside.feeds(item):
            before.append(item)
        elif not item.nests and item.node.rank and item.node not in copied:  # it is computed where it is used
            inside.add(item)
        else:
            behind.add(item)
    return before, behind.items


def _sums_down_an_array(nest: LoopNest) -> bool:
    """Alone, it would walk down a few columns at a time. A group reads whole rows, which memory delivers faster."""
    if nest.summed is None or nest.lane is None or nest.lane >= nest.outer_rank:
        return False
    arrays = (tensor for tensor, _ in nest.reads if tensor.is_buffer and is_plain(tensor.node))
    return nest.shape[nest.lane] > SHORT_AXIS and any(math.prod(own.shape) == nest.points for own in arrays)


def _arranged(items: list[Item], copied: Collection[Node]) -> Iterator[Item | Group]:
    while items:
        first = items[0]
        if (loops := _loops(first)) is not None:
            before, behind = _gathered(group := Group(*loops), items, copied)
            if len(group.members) > 1 or group.directions or _sums_down_an_array(first.nests[0]):
                yield from _arranged(before, copied)
                yield group
                items = behind
                continue
        yield first
        items = items[1:]


def _stays(item: Item) -> bool:
    """Nothing moves past control flow, or past a `put`, which may change a value in place."""
    op = item.node.op
    return bool(item.inner) or isinstance(op, ops.Put) or (bool(item.node.effect) and not isinstance(op, ops.Memory))


def grouped(items: Sequence[Item], copied: Collection[Node]) -> Iterator[Item | Group]:
    """A block's steps in their new order, which becomes the `time` of its nests. The `copied` values get copies."""
    for stays, own in itertools.groupby(items, _stays):
        run = list(own)
        steps: Sequence[Item | Group] = run if stays else list(_arranged(run, copied))
        for step, old in zip(steps, run):
            for nest in step.nests:
                nest.time = old.time
        yield from steps
