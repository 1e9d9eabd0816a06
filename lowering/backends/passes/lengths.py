"""Give a kernel its dynamic lengths as scalar inputs, which follow all the others.

    length(symbol="N", most=512)      ->      minimum(maximum(index(N[]), 257), 512)

The kernel then sees only arrays of the bucket's shape. `backends/dynamic.py` pads them, and passes the scalars.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import F32, F64, I32, I64, INDEX, Buffer


def in_32_bits(program: Program) -> Program:
    """For a device without f64. Python's arithmetic on lengths, as in `1 / n`, is traced with all its digits."""

    def narrowed(new: Rewriter, node: Node) -> Node | None:
        if not node.is_shared or node.dtype is not F64:
            return None
        if isinstance(node.op, ops.Const):
            return build.const(node.op.value, F32)
        return build.cast(new(node.args[0]), F32) if isinstance(node.op, ops.Cast) else None

    def from_lengths(new: Rewriter, node: Node) -> Node | None:
        is_rounded = node.is_shared and node.dtype is not F64 and any(arg.dtype is F64 for arg in node.args)
        return ByRule(narrowed)(node) if is_rounded else None

    return ByRule(from_lengths).program(program) if program.buckets else program


def lengths_as_inputs(program: Program) -> Program:
    scalars = {symbol: Buffer(symbol, I32 if most < 1 << 31 else I64, ()) for symbol, most in program.buckets.items()}

    def loaded(_: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Length):
            return None
        least, most = bounds(node)
        return build.minimum(build.maximum(build.cast(build.load(scalars[node.op.symbol], ()), INDEX), least), most)

    return ByRule(loaded).program(program, inputs=(*program.inputs, *scalars.values())) if scalars else program
