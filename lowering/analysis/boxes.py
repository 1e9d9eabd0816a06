"""Bounds of a tensor over a whole block, as scalar expressions that the plan evaluates."""

from __future__ import annotations

from typing import Any

from lowering import build, ops
from lowering.ir.intervals import Algebra, Interval, bounds, is_exact
from lowering.ir.nodes import Node, constant
from lowering.ir.shapes import varying
from lowering.ir.types import BOOL, I64, INDEX, U64
from lowering.simplify.linear import Linear, coordinate_axis, linear


def _node(x: Any) -> Node:
    return x if isinstance(x, Node) else build.const(x, BOOL if isinstance(x, bool) else INDEX)


_NODES = Algebra(
    least=lambda a, b: build.minimum(_node(a), _node(b)),
    greatest=lambda a, b: build.maximum(_node(a), _node(b)),
    choose=lambda *operands: build.select(*map(_node, operands)),
    negate=lambda flag: ~_node(flag),
    number=lambda ends: constant(ends[0]) if ends[0] is ends[1] else None,
)


class Boxes:
    """Integers are bounded as `index`; a boolean by (must, may)."""

    def __init__(self) -> None:
        self.memo: dict[Node, Interval] = {}

    def of(self, node: Node) -> Interval:
        if node not in self.memo:
            low, high = self.boolean(node) if node.dtype is BOOL else self.form(linear(node))
            self.memo[node] = _node(low), _node(high)
        return self.memo[node]

    def form(self, form: Linear) -> Interval:
        low = high = build.index(form.offset)
        for atom, factor in form.terms.items():
            ends = self.atom(atom)[:: 1 if factor > 0 else -1]
            low, high = low + _node(ends[0]) * factor, high + _node(ends[1]) * factor
        return low, high

    def atom(self, node: Node) -> Interval:
        if not varying(node.shape):
            return (build.view(node, ()),) * 2
        if (axis := coordinate_axis(node)) is not None:
            return 0, build.index(node.shape[axis]) - 1
        inner = node
        while isinstance(inner.op, ops.View | ops.Broadcast) or (
            isinstance(inner.op, ops.Cast) and inner.args[0].dtype.is_integer and is_exact(inner)
        ):
            inner = inner.args[0]
        if (found := self.by_rule(inner)) is not None:
            return found
        if len(varying(inner.shape)) > 1 and max(map(abs, bounds(inner))) < 1 << 40:
            return bounds(inner)
        low, high = (build.cast(build.reduce(inner, way), INDEX) for way in (ops.MINIMUM, ops.MAXIMUM))
        return low, high

    def by_rule(self, node: Node) -> Interval | None:
        if not isinstance(node.op, ops.Elementwise) or (node.dtype not in (BOOL, INDEX) and not is_exact(node)):
            return None
        if any(arg.dtype.is_float or arg.dtype in (I64, U64) for arg in node.args):
            return None
        return node.op.interval(_NODES, *map(self.of, node.args))

    def boolean(self, node: Node) -> Interval:
        if not varying(node.shape):
            return (build.view(node, ()),) * 2
        if isinstance(node.op, ops.View | ops.Broadcast):
            return self.of(node.args[0])
        a = node.args[0] if node.args else node
        if node.op in (ops.LT, ops.LE, ops.EQ) and a.dtype.is_integer and a.dtype not in (I64, U64):
            difference = self.form(linear(a) - linear(node.args[1]))
            ends = node.op_as(ops.Elementwise).interval(_NODES, difference, (_node(0), _node(0)))
            assert ends is not None
            return ends
        return self.by_rule(node) or (build.reduce(node, ops.AND), build.reduce(node, ops.OR))
