"""Mark each runtime length with the most that it can be in a valid call, while the accesses that show it are plain.

    x[0:n]      ->      x[0 : bounded(n, capacity=1000)]

Later passes mask accesses, and a masked one says nothing of its length. The mark keeps its operand's value, so an
access past the end still reads NaN. Only `pad`, which must give every value room, takes it at its word.
"""

from __future__ import annotations

from collections.abc import Mapping

from lowering import build, ops
from lowering.analysis.lengths import capacities
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter


class _Marker(Rewriter):
    def __init__(self, found: Mapping[Node, int]) -> None:
        super().__init__()
        self.found = found

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        is_new = node in self.found and not isinstance(node.op, ops.Bounded)
        return build.emit(ops.Bounded(max(self.found[node], 1)), new) if is_new else new


def mark_bounds(program: Program, *_: object) -> Program:
    found = capacities(program.body)
    return _Marker(found).program(program) if found else program
