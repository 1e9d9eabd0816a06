"""Mark each runtime length with the most that it can be in a valid call, while the accesses that show it are plain.

    x[0:n]      ->      x[0 : bounded(n, capacity=1000)]

Later passes mask accesses, and a masked one says nothing of its length. The mark keeps its operand's value, so an
access past the end still reads NaN. Only `pad`, which must give every value room, takes it at its word.

A bound that holds in every call needs no mark. It becomes a minimum, so that intervals see it.

    min(start + 64, n) - start      ->      min(min(start + 64, n) - start, 64)
"""

from __future__ import annotations

from collections.abc import Mapping

from lowering import build, ops
from lowering.analysis.lengths import capacities, proved_bound
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter


class _Marker(Rewriter):
    def __init__(self, found: Mapping[Node, int]) -> None:
        super().__init__()
        self.found = found

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        is_new = node in self.found and not isinstance(node.op, ops.Bounded)
        return build.emit(ops.Bounded(max(self.found[node], 1)), new) if is_new else new


class _Clamper(Rewriter):
    def __init__(self, found: Mapping[Node, int]) -> None:
        super().__init__()
        self.found = found

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        return build.minimum(new, self.found[node]) if node in self.found else new


def mark_bounds(program: Program) -> Program:
    lengths = {length for node in postorder(program.body.roots) for length in node.lengths}
    proved = {length: most for length in lengths if (most := max(proved_bound(length), 0)) < upper(length)}
    program = _Clamper(proved).program(program) if proved else program
    found = capacities(program.body)
    return _Marker(found).program(program) if found else program
