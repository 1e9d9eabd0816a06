"""A store that combines, spelt out as what it means: load, combine and store, one element after another."""

from __future__ import annotations

from collections.abc import Callable

from lowering import build, ops
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.rewrite import Rewriter
from lowering.ops.access import access_shape


class _ByElement(Rewriter):
    def __init__(self, is_chosen: Callable[[Node], bool]) -> None:
        super().__init__()
        self.is_chosen = is_chosen

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.Store) or (combine := node.op.function) is None or not self.is_chosen(node):
            return super().visit(node)
        args, shape = self.all(node.args), self.shape(access_shape(node))

        def each(*places: Node) -> None:
            if len(places) < len(shape):
                build.loop(0, shape[len(places)], (), lambda place: each(*places, place))
                return
            value, valid, *indices = (
                build.take(build.broadcast(x, shape), places, inside=True) if x.rank else x for x in args
            )
            old = build.load(buffer_of(node), indices, valid)
            build.store(buffer_of(node), indices, combine(old, value), valid, ops.Overwrite.ORDERED)

        each()
        return node


def one_by_one(program: Program, is_chosen: Callable[[Node], bool]) -> Program:
    return _ByElement(is_chosen).program(program)
