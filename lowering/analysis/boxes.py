"""Bounds of a tensor over a whole block, as scalar expressions that the plan evaluates."""

from __future__ import annotations

from typing import Any

from lowering.ir import build
from lowering.ir.intervals import Interval, bounds, is_exact
from lowering.ir.linear import Linear, coordinate_axis, linear
from lowering.ir.nodes import Node, constant
from lowering.ir.shapes import varying
from lowering.ir.table import OPS, Kind
from lowering.ir.types import BOOL, INDEX


def _node(x: Any) -> Node:
    return x if isinstance(x, Node) else build.const(x, BOOL if isinstance(x, bool) else INDEX)


class Boxes:
    """The algebra of nodes for `ir.intervals`. Integers are bounded as `index`; a boolean by (must, may)."""

    def __init__(self) -> None:
        self.memo: dict[Node, Interval] = {}

    def least(self, a: Any, b: Any) -> Node:
        return build.minimum(_node(a), _node(b))

    def greatest(self, a: Any, b: Any) -> Node:
        return build.maximum(_node(a), _node(b))

    def choose(self, condition: Any, a: Any, b: Any) -> Node:
        return build.select(_node(condition), _node(a), _node(b))

    def negate(self, condition: Any) -> Node:
        return ~_node(condition)

    def number(self, interval: Interval) -> int | None:
        return constant(interval[0]) if interval[0] is interval[1] else None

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
        while inner.op in ("view", "broadcast") or (
            inner.op == "cast" and inner.args[0].dtype.is_integer and is_exact(inner)
        ):
            inner = inner.args[0]
        if (found := self.by_rule(inner)) is not None:
            return found
        if len(varying(inner.shape)) > 1 and max(map(abs, bounds(inner))) < 1 << 40:
            return bounds(inner)
        low, high = (build.cast(build.reduce(inner, way), INDEX) for way in ("minimum", "maximum"))
        return low, high

    def by_rule(self, node: Node) -> Interval | None:
        rule = OPS[node.op].interval if node.kind is Kind.ELEMENTWISE else None
        wraps = node.dtype not in (BOOL, INDEX) and not is_exact(node)
        if rule is None or wraps or any(arg.dtype.is_float or arg.dtype.name in ("i64", "u64") for arg in node.args):
            return None
        return rule(self, *map(self.of, node.args))

    def boolean(self, node: Node) -> Interval:
        if not varying(node.shape):
            return (build.view(node, ()),) * 2
        if node.op in ("view", "broadcast"):
            return self.of(node.args[0])
        a = node.args[0] if node.args else node
        if node.op in ("lt", "le", "eq") and a.dtype.is_integer and a.dtype.name not in ("i64", "u64"):
            rule = OPS[node.op].interval
            assert rule is not None
            return rule(self, self.form(linear(a) - linear(node.args[1])), (_node(0), _node(0)))
        return self.by_rule(node) or (build.reduce(node, "and"), build.reduce(node, "or"))
