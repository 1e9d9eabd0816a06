"""Storing a plan's results in the narrower types to which its caller would round them anyway, as it does gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import BF16, F16, F32, DType


def stored_as(plan: Program, dtypes: Sequence[DType]) -> Program:
    """A result that is added to, or read back, stays as it is."""
    accesses = (node for node in plan.body.reached if isinstance(node.op, ops.Memory))
    needed = {buffer_of(x).home for x in accesses if not isinstance(x.op, ops.Store) or x.op.combine is not None}
    narrow = {
        buffer: dataclasses.replace(buffer, dtype=dtype)
        for buffer, dtype in zip(plan.outputs, dtypes, strict=True)
        if buffer.dtype is F32 and dtype in (BF16, F16) and buffer.initial is None and buffer not in needed
    }

    def rounded(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Store) or node.op.buffer not in narrow:
            return None
        buffer, (value, *place) = narrow[node.op.buffer], new.all(node.args)
        return new.remake(node, [build.cast(value, buffer.dtype), *place], node.op.moved_to(buffer))

    outputs, filled = (tuple(narrow.get(buffer, buffer) for buffer in own) for own in (plan.outputs, plan.filled))
    return ByRule(rounded).program(plan, outputs=outputs, filled=filled) if narrow else plan
