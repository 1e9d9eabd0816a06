"""The prefixes of a long axis under an author's monoid, in blocks that can run side by side.

    totals[b] = combine(x[b, 0], ..., x[b, 255])
    before[b] = combine(totals[0], ..., totals[b - 1])
    y[b, k]   = combine(before[b], x[b, 0], ..., x[b, k])

This combines every element twice, and in return runs on every core and lane.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node, Region
from lowering.ir.types import Type
from lowering.rewriting.batching import Batcher
from lowering.rewriting.blocks import blocked_shape, in_blocks, out_of_blocks


def _swapped(x: Node) -> Node:
    """Blocks of places as places of blocks, or back."""
    return build.view(x, (1, 0, *range(2, x.rank)))


class BlockedScan:
    """The `fields` have the scanned axis first. `step` goes from a running value and an element to the next value."""

    def __init__(self, fields: Sequence[Node], identity: Sequence[Node], step: Region, reverse: bool) -> None:
        self.identity, self.step, self.reverse = identity, step, reverse
        self.length = estimate(fields[0].shape[0])
        self.count, self.size = blocked_shape((self.length,), 0)
        self.elements = []
        for field, empty in zip(fields, identity):
            elements, is_real = in_blocks(field, field.shape, 0)
            filling = build.view(empty, (None, None, *range(empty.rank)))
            whole = build.broadcast(build.select(is_real, elements, filling), blocked_shape(field.shape, 0))
            self.elements.append(_swapped(build.emit(ops.Copy(), whole)))

    def place(self, turn: Node) -> Node:
        return self.size - 1 - turn if self.reverse else turn

    def extended(self, running: Sequence[Node], turn: Node) -> list[Node]:
        """One step of every block."""
        following = [build.take(elements, [self.place(turn)], inside=True) for elements in self.elements]
        batcher = Batcher(dict(zip(self.step.params, [*running, *following])), (self.count,))
        return [batcher.whole(field) for field in self.step.results]

    def totals(self) -> Sequence[Node]:
        first = [build.broadcast(build.view(x, (None, *range(x.rank))), (self.count, *x.shape)) for x in self.identity]
        return build.loop(0, self.size, first, lambda turn, *running: self.extended(running, turn))

    def prefixes(self, before: Sequence[Node], inclusive: bool) -> list[Node]:
        """Given the running value that enters each block."""
        fields = len(before)

        def body(turn: Node, *carried: Node) -> list[Node]:
            running, stacks = carried[:fields], carried[fields:]
            following = self.extended(running, turn)
            kept = following if inclusive else running
            return following + [build.put(stack, [self.place(turn)], x, inside=True) for stack, x in zip(stacks, kept)]

        empty = [build.full(Type(x.dtype, (self.size, *x.shape)), 0) for x in before]
        stacks = build.loop(0, self.size, [*before, *empty], body)[fields:]
        return [out_of_blocks(_swapped(stack), 0, self.length) for stack in stacks]
