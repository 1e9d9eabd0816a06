"""The seconds that a plan would take on XLA on a GPU. The constants come from data sheets, and none has been fitted."""

from __future__ import annotations

from collections.abc import Mapping

from lowering import build, ops
from lowering.analysis.placement import Block, Step, place
from lowering.analysis.work import Work, estimate
from lowering.backends.xla.backend import operations
from lowering.devices import Gpu
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program, constant
from lowering.ir.rewrite import substitute
from lowering.ir.types import F32
from lowering.ops import control

CLOCKS_A_SECOND = 1.6e9
LANES = 128
"""Operations on f32 that a core starts in one clock."""
DEAREST_OP = 8
LAUNCH_SECONDS = 3e-6
_HOST_SECONDS = 1e-5
"""To fetch the test of a loop whose length XLA does not know, in every step."""
_LIBRARY_SHARE = 0.8
"""Of the tensor cores' peak, which XLA's products reach."""
STEPS_OF_A_WHILE = 8


class _Model:
    def __init__(self, gpu: Gpu, exact: bool) -> None:
        self.gpu, self.exact = gpu, exact

    def clocks_an_element(self, node: Node) -> float:
        """On one core."""
        if isinstance(node.op, ops.Contract):
            a, b = (x.dtype for x in node.args[:2])
            is_narrow = a is b and a.is_narrow_float
            if is_narrow or (node.dtype is F32 and not self.exact):
                return (2 if is_narrow else 4) / (self.gpu.tensor_flops * _LIBRARY_SHARE)
        return min(node.op.cost, DEAREST_OP) / LANES

    def operation(self, node: Node) -> float:
        """Each product, reduction and store is a launch that uses the whole device, with its operands in memory."""
        clocks = node.op.cost and self.clocks_an_element(node) * Work(()).elements(node.op.domain(node))
        seconds = clocks / (self.gpu.cores * CLOCKS_A_SECOND)
        if not isinstance(node.op, ops.Reduction | ops.Cumulate | ops.Store | ops.Put):
            return seconds
        moved = sum(Work(()).elements(x.shape) * x.dtype.bytes for x in (node, *node.args[:2]) if x.types)
        return max(seconds, moved / self.gpu.bandwidth) + LAUNCH_SECONDS

    def control(self, step: Step, middles: Mapping[Node, Node]) -> float:
        """The first of two branches is taken. A loop whose bounds come from data goes all its way."""
        if isinstance(step.node.op, ops.If):
            return self.block(step.blocks[0], middles)
        if isinstance(step.node.op, ops.While):
            return STEPS_OF_A_WHILE * (_HOST_SECONDS + sum(self.block(block, middles) for block in step.blocks))
        counter, (length,) = step.blocks[0].region.params[0], substitute([control.length(step.node)], middles)
        inner = {**middles, counter: build.index(sum(bounds(counter)) // 2)}
        overhead = LAUNCH_SECONDS + _HOST_SECONDS * (constant(control.length(step.node)) is None)
        return max(estimate(length), 0) * (overhead + self.block(step.blocks[0], inner))

    def block(self, block: Block, middles: Mapping[Node, Node]) -> float:
        """In the middle of the loops around it."""
        return sum(self.control(step, middles) if step.blocks else self.operation(step.node) for step in block.steps)


def seconds_on_xla(plan: Program, gpu: Gpu) -> float:
    return _Model(gpu, plan.settings.get("precision") == "highest").block(place(operations(plan)), {})
