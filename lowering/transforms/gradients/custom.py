"""A custom rule serves one derivative, as in JAX. Later ones see the value as the rule computed it."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Buffer
from lowering.transforms.gradients.activity import Activity


class _Unspent(Rewriter):
    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.CustomJVP) and node.op.is_spent:
            return build.broadcast(self(node.args[0]), self.shape(node.shape))
        return super().visit(node)


class _Spender(Rewriter):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.CustomJVP) or node not in self.activity:
            return super().visit(node)
        y, *operands = self.all(node.args)
        spent = ops.CustomJVP(node.op.rule, is_spent=True)(node.op.built.value(y, operands), *operands)
        return build.broadcast(spent, self.shape(node.shape))


def has_rules(program: Program) -> bool:
    return any(isinstance(node.op, ops.CustomJVP) for node in postorder(program.body.roots))


def with_rules_spent(program: Program, active: Sequence[Buffer]) -> Program:
    """Ready for one more derivative: the rules that served the last one go, and the next are marked."""
    if not has_rules(program):
        return program
    program = _Unspent().program(program)
    return _Spender(Activity(program, active)).program(program)
