"""A reduction or a contraction over a long axis is a fold, and so is one over a runtime length.

    sum(f(x[0:N]))      ->      fold over N: summarize sum(f(x[start : start + size])), combine a + b

Only the order of the additions changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Dim
from lowering.ops.functions import neutral
from lowering.passes.prune import prune
from lowering.rewriting.slicing import chunks_of
from lowering.schedule.scheduler import Scheduler
from lowering.schedule.streams import Streams


class _Streamer(Rewriter):
    def __init__(self, streams: Streams) -> None:
        super().__init__()
        self.streams, self.changed = streams, False

    def visit(self, node: Node) -> Node:
        axis = self.streams.choose(node) if isinstance(node.op, ops.Reduction) else None
        return super().visit(node) if axis is None else self.fold(node, *axis)

    def fold(self, node: Node, length: Dim, axes: Sequence[int | None]) -> Node:
        combine = node.op_as(ops.Reduction).function
        args, (length,) = self.all(node.args), self.shape((length,))

        def summarize(start: Node, size: Node) -> list[Node]:
            return [build.emit(node.op, *chunks_of(list(zip(args, axes)), build.span(start, size)))]

        shape = self.shape(node.shape)
        identity = build.broadcast(build.const(neutral(combine, node.dtype), node.dtype), shape)
        bodies: list[Callable[..., list[Node]]] = [summarize, lambda a, b: [combine(a, b)]]
        self.changed = True
        return build.control(
            ops.Fold(fields=(node.name or "total",), role=ops.Role.SUM), [build.index(length), identity], bodies
        )[0]


def stream(program: Program, scheduler: Scheduler) -> Program:
    while True:
        streamer = _Streamer(Streams(program, scheduler))
        streamed = streamer.program(program)
        if not streamer.changed:
            return program
        program = prune(streamed)
