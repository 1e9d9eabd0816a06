"""A reduction or a contraction over a long axis is a fold, and so is one over a runtime length.

    sum(f(x[0:N]))      ->      fold over N: summarize sum(f(x[start : start + size])), combine a + b

Those of one statement that walk the same values share a fold. Only the order of the additions changes.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Type
from lowering.ops.functions import neutral
from lowering.ops.reductions import Reduced
from lowering.rewriting.pruning import prune
from lowering.rewriting.slicing import Slot, along_terms, chunks_of
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.streams import Streams


def _siblings(statement: Node, streams: Streams) -> list[dict[Node, Reduced]]:
    """The reductions to stream, in groups that can share a fold: none of a group needs another."""
    groups: list[tuple[dict[Node, Reduced], set[Slot]]] = []
    for node in postorder([statement], within=lambda node: node is statement or node not in statement.free):
        if not isinstance(node.op, ops.Reduction) or (axis := streams.choose(node)) is None:
            continue
        walked, needed = along_terms(node, axis).touched, set(postorder(node.args))
        for group, shared in groups:
            (other, own), *_ = group.items()
            is_alike = own.length == axis.length and other.free == node.free and not walked.isdisjoint(shared)
            # Waiting for a third fold would make two groups wait for each other.
            is_ready = needed.isdisjoint(member for others, _ in groups for member in others)
            if is_alike and is_ready:
                group[node] = axis
                shared |= walked
                break
        else:
            groups.append(({node: axis}, walked))
    return [group for group, _ in groups]


class _Streamer(Rewriter):
    def __init__(self, program: Program, streams: Streams) -> None:
        super().__init__()
        self.top, self.streams, self.changed = program.body, streams, False
        self.groups: dict[Node, dict[Node, Reduced]] = {}

    def effects(self, region: Region) -> None:
        self.entered.update(region.effects)
        for effect in region.effects:
            if region is self.top:
                self.groups = {node: group for group in _siblings(effect, self.streams) for node in group}
            self.lookup(effect)

    def visit(self, node: Node) -> Node:
        if node not in self.groups:
            return super().visit(node)
        group = {own: axis for own, axis in self.groups[node].items() if own not in self.memo}
        self.memo.update(zip(group, self.fold(group)))
        return self.memo[node]

    def fold(self, group: Mapping[Node, Reduced]) -> Sequence[Node]:
        functions = [node.op_as(ops.Reduction).function for node in group]
        slots = [slot for node, axis in group.items() for slot in zip(self.all(node.args), axis.axes)]
        (length,) = self.shape((next(iter(group.values())).length,))

        def summarize(start: Node, size: Node) -> list[Node]:
            chunks = iter(chunks_of(slots, build.span(start, size)))
            return [build.emit(node.op, *itertools.islice(chunks, len(node.args))) for node in group]

        def combine(*sides: Node) -> list[Node]:
            return [function(a, b) for function, a, b in zip(functions, sides, sides[len(group) :])]

        identity = [
            build.full(Type(node.dtype, self.shape(node.shape)), neutral(function, node.dtype))
            for node, function in zip(group, functions)
        ]
        self.changed = True
        op = ops.Fold(fields=tuple(node.name or "total" for node in group), role=ops.Role.SUM)
        return build.control(op, [build.index(length), *identity], [summarize, combine])


def stream(program: Program, scheduler: Scheduler) -> Program:
    while True:
        streamer = _Streamer(program, Streams(program, scheduler))
        streamed = streamer.program(program)
        if not streamer.changed:
            return program
        program = prune(streamed)
