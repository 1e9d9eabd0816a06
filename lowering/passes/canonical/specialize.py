"""Answer what a program asks about its target, and keep the branch that the answer picks.

    if gathers(): network(x) else: counting(x)      ->      network(x)

Whoever asks promises that both branches give one value. Custom derivatives have been used by now, and go too.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL
from lowering.rewriting.nests import nodes_with


class _Specializer(Rewriter):
    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.CustomJVP):
            return build.broadcast(self(node.args[0]), self.shape(node.shape))
        return super().visit(node)


def without_rules(program: Program) -> Program:
    """Only what computes values."""
    return _Specializer().program(program)


def specialize(program: Program, gathers: bool = True) -> Program:
    if not nodes_with(program, ops.Gathers | ops.CustomJVP):
        return program
    return _Specializer({build.emit(ops.Gathers()): build.const(gathers, BOOL)}).program(program)
