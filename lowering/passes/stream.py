"""A reduction or a contraction over a long axis is a fold, and so is one over a runtime length.

    sum(f(x[0:N]))      ->      fold over N: summarize sum(f(x[start : start + size])), combine a + b

Only the order of the additions changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.analysis.products import product_axes
from lowering.analysis.work import is_light
from lowering.ir import build
from lowering.ir.elementwise import neutral
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import label_sizes, labels, summed_labels
from lowering.ir.types import Dim
from lowering.passes.prune import prune
from lowering.rewriting.slicing import chunks_of
from lowering.targets import Target


class _Streamer(Rewriter):
    def __init__(self, target: Target, program: Program) -> None:
        super().__init__()
        self.loops = loops = [node for node in postorder(program.body.roots) if node.op in ("fold", "sweep")]
        self.chunks = {node.regions[0].params[1] for node in loops}
        self.starts = {node.regions[0].params[0] for node in loops if node.attrs.get("role") not in ("tile", "sum")}
        self.target, self.changed = target, False

    def is_long(self, length: Dim, limit: int, operands: Sequence[Node]) -> bool:
        if isinstance(length, Node):
            return length.op != "extent" and length not in self.chunks
        if length > limit and not all(map(is_light, operands)):
            # Another reduction needs this axis whole, so cutting it here would only compute the operand twice.
            others = (node for node in postorder(operands) if node.op in ("reduce", "cumulate"))
            if any(length in node.args[0].shape and length not in node.shape for node in others):
                return length > self.target.longest_row
        return length > limit

    def visit(self, node: Node) -> Node:
        if node.op == "reduce":
            x = node.args[0]
            for axis in node.attrs["axes"]:
                # Rows are summed as they lie in memory; a long column is no row.
                limit = self.target.longest_row if axis == x.rank - 1 else self.target.longest_sum
                if self.is_long(x.shape[axis], limit, node.args):
                    return self.fold(node, x.shape[axis], [axis], node.attrs["combine"])
        if node.op == "contract":
            # Within a fold, one operand is packed once for all chunks, and a long sum costs nothing more.
            limit = (
                min(self.target.longest_sum, 2 * self.target.square)
                if node.free.isdisjoint(self.starts)
                else self.target.longest_sum
            )
            if self.target.product and product_axes(node, self.loops):
                limit = self.target.product[2]
            for label in summed_labels(node):
                if self.is_long(length := label_sizes(node)[label], limit, node.args):
                    return self.fold(node, length, [own.index(label) for own in labels(node)[:2]] * 2, "add")
        return super().visit(node)

    def fold(self, node: Node, length: Dim, axes: Sequence[int], combine: str) -> Node:
        args, (length,) = self.all(node.args), self.shape((length,))

        def summarize(start: Node, size: Node) -> list[Node]:
            return [build.emit(node.op, *chunks_of(list(zip(args, axes)), build.span(start, size)), **node.attrs)]

        shape = self.shape(node.shape)
        identity = build.broadcast(build.const(neutral(combine, node.dtype), node.dtype), shape)
        bodies: list[Callable[..., list[Node]]] = [summarize, lambda a, b: [build.apply(combine, a, b)]]
        self.changed = True
        return build.control(
            "fold", [build.index(length), identity], bodies, fields=(node.name or "total",), role="sum"
        )[0]


def stream(program: Program, target: Target, *_: object) -> Program:
    while True:
        streamer = _Streamer(target, program)
        streamed = streamer.program(program)
        if not streamer.changed:
            return program
        program = prune(streamed)
