"""Compute a long running sum, product or extreme in blocks, so that it can use every core and lane.

    y[0:N] = cumsum(x[0:N])      ->      totals[b] = sum(x[b, 0:256])
                                         before[b] = cumsum(totals)[b - 1]
                                         y[b, 0:256] = before[b] + cumsum(x[b, 0:256])

The function is associative, and the blocks keep their order. A scan by an author's monoid comes in blocks already,
with a `copy` around the values that pass between its loops. Those get stages here, and its stores get the same blocks.

Running values along one axis and then along another leave no axis to cut. The first are stored by a stage of their own.
"""

from __future__ import annotations

import math

from lowering import build, ops
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node, Program, postorder
from lowering.ops.access import access_shape
from lowering.ops.functions import neutral
from lowering.rewriting.blocks import blocked_shape, comes_out_of_blocks, in_blocks, out_of_blocks, wants_blocks
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.slicing import Slicer


def _is_long(node: Node) -> bool:
    return isinstance(node.op, ops.Cumulate) and wants_blocks(node.shape, node.op.axis)


def _crosses_another(node: Node) -> bool:
    if not isinstance(node.op, ops.Cumulate) or not all(isinstance(length, int) for length in node.shape):
        return False
    inner = (own for own in postorder(node.args) if isinstance(own.op, ops.Cumulate) and own.shape == node.shape)
    axes = {own.op_as(ops.Cumulate).axis for own in (node, *inner)}
    lengths = [estimate(node.shape[axis]) for axis in axes]
    others = [estimate(length) for axis, length in enumerate(node.shape) if axis not in axes]
    return len(axes) > 1 and wants_blocks((math.prod(lengths), *others), 0)


def _is_held(node: Node) -> bool:
    return isinstance(node.op, ops.Copy) and isinstance(node.args[0].op, ops.Result)


def _needs_a_stage(node: Node) -> bool:
    return _is_long(node) or _is_held(node) or _crosses_another(node)


class _Blocker(Materialiser):
    def staged(self, value: Node) -> Node:
        return self.materialise([value])[0]

    def running(self, node: Node) -> Node:
        op, x = node.op_as(ops.Cumulate), self(node.args[0])
        axis, unit = op.axis, build.const(neutral(op.combine, x.dtype), x.dtype)
        elements, is_real = in_blocks(x, x.shape, axis)
        elements = build.broadcast(build.select(is_real, elements, unit), blocked_shape(x.shape, axis))
        totals = build.emit(op, self.staged(build.reduce(elements, op.combine, [axis + 1])))
        neighbour = build.coordinate(totals.shape, axis) + (1 if op.reverse else -1)
        is_there = (neighbour >= 0) & (neighbour < totals.shape[axis])
        before = build.select(
            is_there, build.take(build.leading(self.staged(totals), axis), [neighbour], is_there, True), unit
        )
        within = build.cumulate(elements, op.combine, axis + 1, op.reverse)
        blocks = op.combine(build.unreduce(before, [axis + 1]), within)
        return out_of_blocks(blocks, axis, estimate(x.shape[axis]))

    def visit(self, node: Node) -> Node:
        if _needs_a_stage(node) and self.items == 1 and self.can_materialise(operand := self(node.args[0])):
            if _is_long(node):
                return self.running(node)
            return self.staged(operand) if _is_held(node) else self.remake(node, [self.staged(operand)])
        if not isinstance(node.op, ops.Store):
            return super().visit(node)
        args, shape = self.all(node.args), self.shape(access_shape(node))
        for axis in range(len(shape)) if all(isinstance(length, int) for length in shape) else ():
            reached = Slicer(build.span(0, shape[axis]), [(args[0], axis)], shallow=True).reached
            if any(comes_out_of_blocks(*slot) for slot in reached):
                (value, is_real), (valid, _), *indices = (in_blocks(arg, shape, axis) for arg in args)
                return self.remake(node, [value, valid & is_real, *(index for index, _ in indices)])
        return self.remake(node, args)


def block_scans(program: Program) -> Program:
    is_wanted = any(map(_needs_a_stage, program.body.reached))
    return _Blocker().program(program) if is_wanted else program
