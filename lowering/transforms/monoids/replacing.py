"""Replacing values anywhere in a program."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from lowering import ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter


class _Replacer(Rewriter):
    def __init__(self, replacements: Mapping[Node, Node], frozen: Collection[Node]) -> None:
        super().__init__()
        self.replacements, self.frozen = replacements, frozen

    def visit(self, node: Node) -> Node:
        new = self(self.replacements[node]) if node in self.replacements else super().visit(node)
        return ops.STOP_GRADIENT(new) if node in self.frozen else new


def replaced(program: Program, replacements: Mapping[Node, Node], frozen: Collection[Node] = ()) -> Program:
    """Each replacement is written in the program's own values, and is rewritten in turn. The `frozen` lose their
    derivatives."""
    return _Replacer(replacements, frozen).program(program)
