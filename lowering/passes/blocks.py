"""Compute a long running sum, product or extreme in blocks, so that it can use every core and lane.

    y[0:N] = cumsum(x[0:N])      ->      totals[b] = sum(x[b, 0:256])
                                         before[b] = cumsum(totals)[b - 1]
                                         y[b, 0:256] = before[b] + cumsum(x[b, 0:256])

The function is associative, and the blocks keep their order.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.work import Work, estimate
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.types import LONGEST_CHAIN, Shape
from lowering.ops.access import access_shape
from lowering.ops.functions import neutral
from lowering.rewriting.nests import NestRewriter, replay
from lowering.rewriting.slicing import Slicer, gather
from lowering.schedule.scheduler import Scheduler

_BLOCK = LONGEST_CHAIN
_SHORTEST = 1 << 15
_ENOUGH_LINES = 32
"""With so many lines side by side, those fill the lanes and the workers."""


def _is_long(node: Node) -> bool:
    if not isinstance(node.op, ops.Cumulate) or not all(isinstance(length, int) for length in node.shape):
        return False
    length = estimate(node.shape[node.op.axis])
    return length >= _SHORTEST and Work(()).elements(node.shape) < _ENOUGH_LINES * length


def _in_blocks(x: Node, shape: Shape, axis: int) -> tuple[Node, Node]:
    """`x`, which has that shape or stretches to it, with the axis as blocks and places in them. And which are real."""
    length = estimate(shape[axis])
    blocked = (*shape[:axis], -(-length // _BLOCK), _BLOCK, *shape[axis + 1 :])
    picks = [build.coordinate(blocked, k) for k in range(len(blocked))]
    picks[axis : axis + 2] = [picks[axis] * _BLOCK + picks[axis + 1]]
    is_real = picks[axis] < length
    return gather(x, picks, len(blocked), is_real), is_real


class _Blocker(NestRewriter):
    def __init__(self) -> None:
        super().__init__()
        self.blocked: set[Node] = set()

    def staged(self, value: Node) -> Node:
        return self.stage([value], lambda region: replay(region.effects))[0]

    def running(self, node: Node) -> Node:
        op, x = node.op_as(ops.Cumulate), self(node.args[0])
        axis, unit = op.axis, build.const(neutral(op.combine, x.dtype), x.dtype)
        elements, is_real = _in_blocks(x, x.shape, axis)
        count = -(-estimate(x.shape[axis]) // _BLOCK)
        elements = build.broadcast(
            build.select(is_real, elements, unit), (*x.shape[:axis], count, _BLOCK, *x.shape[axis + 1 :])
        )
        totals = build.emit(op, self.staged(build.reduce(elements, op.combine, [axis + 1])))
        neighbour = build.coordinate(totals.shape, axis) + (1 if op.reverse else -1)
        is_there = (neighbour >= 0) & (neighbour < count)
        before = build.select(
            is_there, build.take(build.leading(self.staged(totals), axis), [neighbour], is_there, True), unit
        )
        within = build.cumulate(elements, op.combine, axis + 1, op.reverse)
        blocks = op.combine(build.unreduce(before, [axis + 1]), within)
        picks = [build.coordinate(x.shape, k) for k in range(x.rank)]
        picks[axis : axis + 1] = [picks[axis] // _BLOCK, picks[axis] % _BLOCK]
        return build.take(blocks, picks, inside=True)

    def visit(self, node: Node) -> Node:
        if _is_long(node) and self.can_stage(self(node.args[0])) and self.items == 1:
            self.blocked.add(node)
            return self.running(node)
        if not isinstance(node.op, ops.Store):
            return super().visit(node)
        args, shape = self.all(node.args), self.shape(access_shape(node))
        for axis in range(len(shape)) if all(isinstance(length, int) for length in shape) else ():
            reached = Slicer(build.span(0, shape[axis]), [(node.args[0], axis)], shallow=True).reached
            if any(own in self.blocked and own.op_as(ops.Cumulate).axis == k for own, k in reached):
                (value, is_real), (valid, _), *indices = (_in_blocks(arg, shape, axis) for arg in args)
                return self.remake(node, [value, valid & is_real, *(index for index, _ in indices)])
        return self.remake(node, args)


def block_scans(program: Program, scheduler: Scheduler) -> Program:
    is_wanted = scheduler.target.gathers and any(map(_is_long, postorder(program.body.roots)))
    return _Blocker().program(program) if is_wanted else program
