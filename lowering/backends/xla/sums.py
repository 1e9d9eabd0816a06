"""Make one contraction of a sum of them, such as the outer products that rows add to a shared weight's gradient.

    sum(contract("an,ak->akn", g, x), axes=(0,))      ->      contract("an,ak->kn", g, x)

XLA would compute every product, and without its matrix unit.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.rewrite import Rewriter
from lowering.ops.contraction import labels
from lowering.ops.reductions import reduces_by


def contracted(node: Node) -> Node:
    """The node itself, unless it is such a sum. A plan's contractions have no masks."""
    if not reduces_by(node, ops.ADD) or not isinstance(node.args[0].op, ops.Contract):
        return node
    (left, right, out), axes = labels(node.args[0]), node.op_as(ops.Reduce).axes
    if not all(out[axis] in left and out[axis] in right for axis in axes):
        return node
    kept = "".join(label for axis, label in enumerate(out) if axis not in axes)
    return build.contract(f"{left},{right}->{kept}", node.args[0].args[0], node.args[0].args[1], node.dtype)


class Sums(Rewriter):
    def visit(self, node: Node) -> Node:
        return contracted(super().visit(node))
