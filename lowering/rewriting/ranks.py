"""Ordering by comparisons and reductions alone. Any kernel can do that, but it suits only a few entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowering import build, ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import I32, Dim
from lowering.rewriting.nests import nodes_with
from lowering.thresholds import MOST_COUNTED

NOWHERE = I32.limits[1]


class Entries(NamedTuple):
    """Keys along the last axis, and the place that each came from."""

    keys: Node
    places: Node

    def precede(self, other: Entries) -> Node:
        return (self.keys < other.keys) | (build.equal(self.keys, other.keys) & (self.places < other.places))

    def mapped(self, function: Callable[[Node], Node]) -> Entries:
        return Entries(function(self.keys), function(self.places))

    def where(self, condition: Node, otherwise: Entries) -> Entries:
        return Entries(*(build.select(condition, a, b) for a, b in zip(self, otherwise)))

    def absent(self) -> Entries:
        """What comes after every entry."""
        return self.mapped(lambda x: build.const(x.dtype.limits[1], x.dtype))

    @property
    def are_absent(self) -> bool:
        return all(constant(x) == x.dtype.limits[1] for x in self)


def numbers(length: Dim, rank: int, start: Dim = 0) -> Node:
    return build.cast(build.along(build.span(start, length), rank - 1, rank), I32)


def down(x: Node) -> Node:
    """[..., n] as [..., n, 1], to be paired with another `across`."""
    return build.unreduce(x, [x.rank])


def across(x: Node) -> Node:
    return build.unreduce(x, [x.rank - 1])


def _count(pairs: Node, axis: int) -> Node:
    return build.reduce(build.cast(pairs, I32), ops.ADD, [pairs.rank + axis])


def _at_ranks(x: Node, ranks: Node, count: Dim) -> Node:
    """For each rank below `count`, the element of `x` that has it, or the type's greatest."""
    hit = build.equal(across(ranks), down(numbers(count, x.rank)))
    return build.reduce(build.select(hit, across(x), x.dtype.limits[1]), ops.MINIMUM, [x.rank])


def counted(keys: Node, count: Dim) -> Node:
    """The places of the first `count` keys. A key's rank is the number that precede it, so the work is quadratic."""
    entries = Entries(keys, numbers(keys.shape[-1], keys.rank))
    ranks = _count(entries.mapped(across).precede(entries.mapped(down)), -1)
    return _at_ranks(entries.places, ranks, count)


def picked(empty: Entries, entries: Entries) -> Entries:
    """The first entries, as many as `empty` has room for. Each takes a pass over them all."""
    count, rank = empty.keys.shape[-1], empty.keys.rank
    ranks = numbers(count, rank)

    def first_of(some: Entries) -> Entries:
        key = down(build.reduce(some.keys, ops.MINIMUM, [rank - 1]))
        places = build.select(build.equal(some.keys, key), some.places, NOWHERE)
        return Entries(key, down(build.reduce(places, ops.MINIMUM, [rank - 1])))

    def pick(turn: Node, *carried: Node) -> Sequence[Node]:
        previous, found = Entries(*carried[:2]), Entries(*carried[2:])
        following = first_of(entries.where(previous.precede(entries), entries.absent()))
        return [*following, *following.where(build.equal(ranks, build.cast(turn, I32)), found)]

    first = first_of(entries)
    return Entries(*build.loop(1, count, [*first, *first.where(build.equal(ranks, 0), empty)], pick)[2:])


def merged(earlier: Entries, later: Entries) -> Entries:
    """The first half of two runs that are in order, and of one length."""
    count = earlier.keys.shape[-1]
    ranks, overtakes = numbers(count, earlier.keys.rank), later.mapped(across).precede(earlier.mapped(down))
    moved = ranks + _count(overtakes, -1), ranks + _count(~overtakes, -2)
    halves = ((_at_ranks(a, moved[0], count), _at_ranks(b, moved[1], count)) for a, b in zip(earlier, later))
    return Entries(*(build.minimum(*own) for own in halves))


def without_least(program: Program) -> Program:
    """For a back end that has no code of its own for that op."""
    spelt: dict[tuple[Node, ...], Entries] = {}

    def least(kept: Entries, more: Entries, merges: bool) -> Entries:
        if merges:
            return merged(kept, more)
        pairs = zip(kept, kept.absent())
        first = picked(Entries(*(build.broadcast(absent, x.shape) for x, absent in pairs)), more)
        return first if kept.are_absent else merged(kept, first)

    def rule(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Least):
            return None
        if (args := tuple(new.all(node.args))) not in spelt:
            spelt[args] = least(Entries(*args[:2]), Entries(*args[2:]), node.op.merges)
        return build.broadcast(spelt[args][node.op.places], new.shape(node.shape))

    return ByRule(rule).program(program) if nodes_with(program, ops.Least) else program


def without_sorts(program: Program, longest: float) -> Program:
    """Counts instead of each `argsort` that is at most so long."""
    sorts = {node for node in nodes_with(program, ops.Argsort) if upper(node.shape[-1]) <= longest}

    def rule(new: Rewriter, node: Node) -> Node | None:
        if node not in sorts:
            return None
        if upper(node.shape[-1]) > MOST_COUNTED:
            new.notes.append("fallback: a sort compares every pair, since the options name a back end that cannot sort")
        keys = new(node.args[0])
        return counted(keys, keys.shape[-1])

    return ByRule(rule).program(program) if sorts else program
