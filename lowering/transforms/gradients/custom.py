"""A custom rule serves one derivative, as in JAX. Later ones see the value as the rule computed it."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import Buffer
from lowering.transforms.gradients.activity import Activity


def _unspent(new: Rewriter, node: Node) -> Node | None:
    is_spent = isinstance(node.op, ops.CustomJVP) and node.op.is_spent
    return build.broadcast(new(node.args[0]), new.shape(node.shape)) if is_spent else None


def has_rules(program: Program) -> bool:
    return any(isinstance(node.op, ops.CustomJVP) for node in program.body.reached)


def with_rules_spent(program: Program, active: Sequence[Buffer]) -> Program:
    """Ready for one more derivative: the rules that served the last one go, and the next are marked."""
    if not has_rules(program):
        return program
    program = ByRule(_unspent).program(program)
    activity = Activity(program, active)

    def spent(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.CustomJVP) or node not in activity:
            return None
        y, *operands = new.all(node.args)
        marked = ops.CustomJVP(node.op.rule, is_spent=True)(node.op.built.value(y, operands), *operands)
        return build.broadcast(marked, new.shape(node.shape))

    return ByRule(spent).program(program)
