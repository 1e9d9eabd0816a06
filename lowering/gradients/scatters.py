"""A scatter by product, maximum or minimum is differentiated as what it means: one element after another."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.gradients.activity import Activity
from lowering.ir import build
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.shapes import access_shape
from lowering.ir.types import Buffer


class _Elementwise(Rewriter):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity

    def visit(self, node: Node) -> Node:
        buffer, combine = node.attrs.get("buffer"), node.attrs.get("combine")
        if node.op != "store" or combine in (None, "add", "ordered") or buffer not in self.activity:
            return super().visit(node)
        args, shape = self.all(node.args), self.shape(access_shape(node))

        def each(*places: Node) -> None:
            if len(places) < len(shape):
                build.loop(0, shape[len(places)], (), lambda place: each(*places, place))
                return
            value, valid, *indices = (
                build.take(build.broadcast(x, shape), places, inside=True) if x.rank else x for x in args
            )
            old = build.load(node.attrs["buffer"], indices, valid)
            build.store(node.attrs["buffer"], indices, build.apply(node.attrs["combine"], old, value), valid, "ordered")

        each()
        return node


def in_order(program: Program, active: Sequence[Buffer]) -> Program:
    return _Elementwise(Activity(program, active)).program(program)
