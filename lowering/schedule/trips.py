"""How often each place in a stage runs.

Loop bounds and conditions are evaluated at a fixed sample of points, which spreads evenly over all the loops around
them. So a triangle counts half, and a mask counts the blocks that it leaves. What only data decides has a default:

- Ragged groups have their mean length, and any other length is the longest that its bounds allow.
- A condition holds, unless it asks for one value of a remainder, or of a loop's counter. Of `a & b` and `a | b`, only
  the known part counts.
- Labels that a mask compares with each other, as those of packed documents are, come in runs of `_RUN`.

Few points would fall on a narrow band of a long axis. There, a loop counts only the turns between the band's edges.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lowering import build, ops
from lowering.analysis.matrices import reads_memory
from lowering.analysis.predicates import conjuncts
from lowering.analysis.work import TYPICAL_TRIPS, estimate, share_of_partition
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, buffer_of, cached, cached_method, constant, postorder
from lowering.ir.rewrite import substitute
from lowering.ir.types import Dim
from lowering.ops import control
from lowering.ops.access import access
from lowering.simplify.linear import affine, linear

_POINTS = 2048
_FEWEST_HITS = 64
_RUN = 250


@dataclass(frozen=True, eq=False)
class Spot:
    """A part of a program, which runs where a `condition` has the value `holds`, or else whenever `outer` does."""

    outer: Spot | None = None
    condition: Node | None = None
    holds: bool = True
    times: int = 1
    """How often it runs, if nothing is around it."""

    @functools.cached_property
    def _around(self) -> tuple[Turn, ...]:
        return self.outer.nest if self.outer else ()

    @property
    def nest(self) -> tuple[Turn, ...]:
        """The loops that it lies in, outermost first."""
        return (*self._around, self) if isinstance(self, Turn) else self._around


@dataclass(frozen=True, eq=False, kw_only=True)
class Turn(Spot):
    """The inside of a loop."""

    loop: Node
    guard: Node | None = None
    """A turn in which this is false does nothing."""

    @functools.cached_property
    def params(self) -> tuple[Node, ...]:
        """Its counter, or its chunk's start and size."""
        op = self.loop.op
        return self.loop.regions[0].params[: isinstance(op, ops.Counted) + isinstance(op, ops.Chunked)]


@functools.cache
def _shares(depth: int) -> Any:
    """How far each point is along a loop. Roots of different primes never fall into step with each other."""
    return np.arange(0.5, _POINTS) * math.sqrt((2, 3, 5, 7, 11, 13, 17, 19)[depth % 8]) % 1


@cached
def _label(node: Node) -> Node | None:
    """For the least or the greatest of some neighbours in a table: the place of the first, or of the last."""
    while isinstance(node.op, ops.Cast):
        node = node.args[0]
    if not isinstance(node.op, ops.Reduce) or node.op.combine not in (ops.MINIMUM, ops.MAXIMUM):
        return None
    loads = [own for own in postorder([node]) if isinstance(own.op, ops.Load) and own.rank]
    for index in access(loads[0])[1] if len(loads) == 1 and node.dtype.is_integer else ():
        if (pattern := affine(index)) and list(pattern.steps.values()) == [1]:
            last = build.index(index.shape[next(iter(pattern.steps))]) - 1
            return pattern.base.node() + (last if node.op.combine is ops.MAXIMUM else 0)
    return None


def _typical(count: Node) -> int:
    """A part of a number that has no bound is as much smaller than that number usually is."""
    form = linear(count)
    for atom in form.terms if list(form.terms.values()) == [1] else ():
        if atom.op is ops.FLOORDIV and (divisor := constant(atom.args[1]) or 0) > 0:
            return max(_typical(atom.args[0]) // divisor + form.offset, 1)
    return estimate(count)


def _share_of_a_group(loop: Node, most: int, around: Mapping[Node, float]) -> float:
    """Ragged groups divide an array among them, if data says where each begins. Any other loop goes all its way."""
    counter = loop.regions[0].params[0]
    tables = [node for node in postorder(loop.args[:2]) if isinstance(node.op, ops.Load) and not node.rank]
    numbers = frozenset().union(*(node.free for node in tables))
    accesses = (node for node in postorder([loop]) if isinstance(node.op, ops.Memory))
    walks = [own for x in accesses for own in zip(access(x)[1], buffer_of(x).shape) if counter in own[0].free]
    is_placed = reads_memory(loop.args[0]) or any(reads_memory(x) and not numbers.isdisjoint(x.free) for x, _ in walks)
    strides = ((abs(linear(x).terms.get(counter, 0)), length) for x, length in walks)
    typical = _typical(control.length(loop))
    within = min((-(-length // stride) for stride, length in strides if stride), default=min(most, typical))
    if len(tables) == len(set(map(buffer_of, tables))) and (loop.op_as(ops.Loop).blocks or not is_placed):
        return min(most, within)
    most = min(within, bounds(control.length(loop))[1])
    counters = [own for own in numbers if own in around]
    if most == 1:  # it tests whether this is the group, among those that the loops around it visit
        return 1 / math.prod(max(around[own], 1) for own in counters)
    return max(most / math.prod(bounds(own)[1] - bounds(own)[0] + 1 for own in counters), 1)


def _is_extreme(end: Node) -> bool:
    """Whether a loop's bound is the least or the greatest of some numbers, which seldom lie far apart."""
    return any(isinstance(x.op, ops.Reduce) and x.op.combine in (ops.MINIMUM, ops.MAXIMUM) for x in postorder([end]))


def _left_to_data(loop: Node, around: Mapping[Node, float]) -> float:
    """The trips of a loop in the middle of those around it, whose own trips are given by their counters."""
    if share := share_of_partition(control.length(loop)):
        return share
    blocks = loop.op_as(ops.Loop).blocks
    if blocks is ops.Blocks.TESTED and any(x.op.blocks for x in loop.regions[0].nodes if isinstance(x.op, ops.Loop)):
        return 1  # most masks leave one run of blocks
    if blocks is ops.Blocks.MIXED:
        return 2
    (length,) = substitute([control.length(loop)], {own: build.index(sum(bounds(own)) // 2) for own in around})
    most = max(estimate(length), 0)
    if blocks is None and all(map(_is_extreme, loop.args[:2])):
        return min(most, TYPICAL_TRIPS)
    return _share_of_a_group(loop, most, around)


class Trips:
    """Under some `steps`, which are given by their chunks' sizes. A value that only data decides is None."""

    def __init__(self, loops: list[Turn], steps: Mapping[Node, int], is_uniform: bool = False) -> None:
        """If the stage `is_uniform`, its middle item stands for all, and labels are not looked into."""
        self.is_uniform = is_uniform
        self.places = {param: place for place in loops for param in place.params}
        chunked = ((own.params[1], own.loop) for own in loops if isinstance(own.loop.op, ops.Chunked))
        self.steps = {size: x.op_as(ops.Chunked).step or max(estimate(x.args[0]), 1) for size, x in chunked}
        self.steps.update(steps)
        self.numbers: dict[Turn, Any] = {}
        """The turns at which some loops are taken, in place of the sample."""

    @cached_method
    def length(self, length: Dim) -> int:
        """Of a block's side. A short last chunk is padded."""
        if isinstance(length, int):
            return length
        chunks = (self.steps[x] for x, factor in linear(length).terms.items() if factor == 1 and x in self.steps)
        return self.steps.get(length) or next(chunks, None) or max(estimate(length), 1)

    def _param(self, param: Node, place: Turn) -> Any:
        if self.is_uniform and control.is_grid(place.loop):
            return np.int64(sum(bounds(param)) // 2)
        if (number := self.numbers.get(place)) is None:
            first, count = self.band(place)
            number = first + (_shares(len(place.nest)) * count).astype(np.int64)
        if len(place.params) == 1:
            return None if (begin := self.value(place.loop.args[0])) is None else begin + number
        step = self.steps[place.params[1]]
        return number * step if param is place.params[0] else np.int64(step)

    @cached_method
    def value(self, node: Node) -> Any:
        if node in self.places:
            return self._param(node, self.places[node])
        if isinstance(node.op, ops.Length):
            return np.int64(node.op.most)
        if node.rank or node.dtype.is_float or not isinstance(node.op, ops.Elementwise | ops.Const):
            return None
        if isinstance(node.op, ops.Const):
            return node.dtype.numpy.type(node.op.value)
        args = list(map(self.value, node.args))
        known = [arg for arg in args if arg is not None]
        if len(known) == len(args):
            with np.errstate(all="ignore"):
                return node.op.evaluate(np, *map(np.asarray, args))
        if node.op in (ops.AND, ops.OR) and node.dtype.kind == "bool":
            return known[0] if known else None
        if node.op is ops.EQ and node.args[0].op is ops.MOD:
            return np.False_
        if node.op is ops.EQ and (counters := [arg for arg in node.args if arg in self.places]) and known:
            return known[0] == bounds(counters[0])[0]
        return self._compared_labels(node) if node.op in (ops.LT, ops.LE) and node.args[0].dtype.is_integer else None

    def _compared_labels(self, node: Node) -> Any:
        form = linear(node.args[0]) - linear(node.args[1])
        places: list[Any] = [None if (own := _label(atom)) is None else self.value(own) for atom in form.terms]
        if self.is_uniform or sorted(form.terms.values()) != [-1, 1] or any(place is None for place in places):
            return None
        gap = form.offset + sum(factor * (place // _RUN) for factor, place in zip(form.terms.values(), places))
        return node.op.evaluate(np, gap, 0)

    def _at(self, place: Turn, number: Any) -> Trips:
        other = Trips([], self.steps, self.is_uniform)
        other.places, other.numbers = self.places, {**self.numbers, place: number}
        return other

    @cached_method
    def band(self, place: Turn) -> tuple[Any, Any]:
        """At each point, the first turn that counts, and how many do. Each edge is found by bisection."""
        count = self._all_trips(place)
        if place.guard is None or np.max(count) < _POINTS // _FEWEST_HITS:
            return 0, count
        hits = self._at(place, (_shares(len(place.nest)) * count).astype(np.int64)).value(place.guard)
        if hits is None or np.mean(hits) * _POINTS >= _FEWEST_HITS:
            return 0, count
        first, end = np.zeros(_POINTS, np.int64), np.broadcast_to(count, _POINTS).astype(np.int64)
        whole = first, end - 1
        for part in conjuncts(place.guard):
            (low, high), (at_first, at_last) = whole, (self._at(place, own).value(part) for own in whole)
            if at_first is None or np.all(at_first == at_last):
                continue
            while np.any(high - low > 1):
                middle = (low + high) // 2
                is_before = self._at(place, middle).value(part) == at_first
                low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
            first = np.where(at_last & ~at_first, np.maximum(first, high), first)
            end = np.where(at_first & ~at_last, np.minimum(end, high), end)
        return first, np.maximum(end - first, 0)

    def trips(self, place: Turn) -> Any:
        """At each point."""
        return self.band(place)[1]

    def _all_trips(self, place: Turn) -> Any:
        loop = place.loop
        if not place.params:
            return TYPICAL_TRIPS
        if len(place.params) == 2:
            length, step = self.value(loop.args[0]), self.steps[place.params[1]]
            return -(-(self.length(loop.args[0]) if length is None else np.maximum(length, 0)) // step)
        if (length := self.value(control.length(loop))) is not None:
            return np.maximum(length, 0)
        return _left_to_data(loop, {own.params[0]: self.turns(own) for own in place.nest[:-1] if own.params})

    @cached_method
    def weights(self, place: Spot) -> Any:
        if place.outer is None:
            return float(place.times)
        if place.condition is None:
            return self.weights(place.outer) * (self.trips(place) if isinstance(place, Turn) else 1)
        holds = self.value(place.condition)
        return self.weights(place.outer) * ((True if holds is None else holds) == place.holds)

    @cached_method
    def runs(self, place: Spot) -> float:
        weights = self.weights(place)
        return float(weights.mean() if isinstance(weights, np.ndarray) else weights)

    def turns(self, loop: Turn) -> float:
        """The mean trips of a loop, each time that it is reached."""
        return self.runs(loop) / (self.runs(loop.outer or Spot()) or 1)
