"""From a program for a bucket of lengths to the one for a single call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import Buffer
from lowering.limits import deep_recursion


class Fixer(Rewriter):
    """Puts numbers for dynamic lengths."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        super().__init__()
        self.lengths, self.buffer = lengths, functools.cache(self._buffer)

    def _buffer(self, old: Buffer) -> Buffer:
        initial = old.initial and self.buffer(old.initial)
        return dataclasses.replace(old, shape=old.shape_at(self.lengths), symbols=(), initial=initial)

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Length):
            return build.index(self.lengths[node.op.symbol])
        if isinstance(node.op, ops.Memory):
            return self.remake(node, self.all(node.args), node.op.moved_to(self.buffer(node.op.buffer)))
        return super().visit(node)

    def control(self, node: Node) -> Sequence[Node]:
        op = node.op
        if isinstance(op, ops.Loop) and op.cuts and op.cuts[0] in self.lengths:
            op = dataclasses.replace(op, chunks=-(-self.lengths[op.cuts[0]] // max(op.cuts[1], 1)), cuts=None)
        return build.control(op, self.all(node.args), [self.body(region) for region in node.regions])


def at_lengths(program: Program, lengths: Mapping[str, int]) -> Program:
    """With numbers for its dynamic lengths, in its buffers' shapes too. It may be a plan."""
    if not lengths:
        return program
    fixer = Fixer(lengths)
    inputs, outputs = tuple(map(fixer.buffer, program.inputs)), tuple(map(fixer.buffer, program.outputs))
    with deep_recursion(), build.setting(simplifying=True):
        fixed = fixer.program(program, inputs=inputs, outputs=outputs)
    return dataclasses.replace(fixed, filled=tuple(map(fixer.buffer, program.filled)))
