"""A store that combines, spelt out as what it means: load, combine and store, one element after another."""

from __future__ import annotations

from collections.abc import Callable

from lowering import build, ops
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ops.access import access_shape


def one_by_one(program: Program, is_chosen: Callable[[Node], bool]) -> Program:
    def by_element(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Store) or (combine := node.op.function) is None or not is_chosen(node):
            return None
        args, shape = new.all(node.args), new.shape(access_shape(node))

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

    return ByRule(by_element).program(program)
