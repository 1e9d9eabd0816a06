"""Keep only what computes values. Custom derivatives have been used by now, and go.

    custom_jvp(y, x, rule="clamped")      ->      y

A derivative that is taken later would need them, so this runs on the way to a plan.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.rewriting.nests import nodes_with


class _Specializer(Rewriter):
    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.CustomJVP):
            return build.broadcast(self(node.args[0]), self.shape(node.shape))
        return super().visit(node)


def without_rules(program: Program) -> Program:
    """Only what computes values."""
    return _Specializer().program(program)


def specialize(program: Program) -> Program:
    return without_rules(program) if nodes_with(program, ops.CustomJVP) else program
