"""A reduction or a contraction over a long axis is a fold, and so is one over a runtime length.

    sum(f(x[0:N]))      ->      fold over N: summarize sum(f(x[start : start + size])), combine a + b

Those of one statement that walk the same values share a fold. Only the order of the additions changes.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from lowering import build, ops
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Type
from lowering.ops.functions import neutral
from lowering.ops.reductions import Reduced
from lowering.rewriting.pruning import without_dead_values
from lowering.rewriting.slicing import Slot, along_terms, chunks_of
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.streams import Streams

Group: TypeAlias = dict[Node, Reduced]


def _groups(statement: Node, streams: Streams) -> dict[Node, Group]:
    """The reductions to stream, in groups that can share a fold: none of a group needs another."""
    groups: list[tuple[Group, set[Slot]]] = []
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
    return {node: group for group, _ in groups for node in group}


class _Streamer(Rewriter):
    def __init__(self, groups: Mapping[Node, Group]) -> None:
        super().__init__()
        self.groups = groups

    def visit(self, node: Node) -> Node:
        if node not in self.groups:
            return super().visit(node)
        group = {own: axis for own, axis in self.groups[node].items() if own not in self.memo}
        self.memo.update(zip(group, self.fold(group)))
        return self.memo[node]

    def fold(self, group: Group) -> Sequence[Node]:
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
        op = ops.Fold(fields=tuple(node.name or "total" for node in group), role=ops.Role.SUM)
        return build.control(op, [build.index(length), *identity], [summarize, combine])


def stream(program: Program, scheduler: Scheduler) -> Program:
    streams = Streams(program, scheduler)
    # A reduction that several statements use is rebuilt with the first, and so joins its group there.
    groups = ChainMap(*(_groups(statement, streams) for statement in program.body.effects))
    return stream(without_dead_values(_Streamer(groups).program(program)), scheduler) if groups else program
