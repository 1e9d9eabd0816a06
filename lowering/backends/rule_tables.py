"""An emitter's table of rules. `dispatch.py` refuses a program that has an op with no row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lowering import ops
from lowering.ir.nodes import Node
from lowering.ir.op import Intrinsic
from lowering.ir.types import DType

EmitRule = Callable[..., Any]
_STRUCTURAL = (
    Intrinsic, ops.View, ops.Broadcast, ops.Reshape, ops.Copy, ops.Reduce, ops.Cumulate, ops.Contract, ops.Cast,
    ops.Bitcast, ops.Extent,
)  # fmt: skip
_MOVING = (ops.SELECT, ops.STOP_GRADIENT, ops.OPAQUE, ops.HINT)
"""An emitter handles these and the structural ops as it walks a stage, so they have no rows."""


@dataclass(frozen=True)
class RuleTable:
    """How one emitter computes each elementwise function. Booleans count as integers."""

    of_floats: Mapping[ops.Op, EmitRule]
    of_integers: Mapping[ops.Op, EmitRule]
    orders: bool = False
    """Whether the emitter has code for the ops that put keys in order."""

    def rules(self, operands: DType) -> Mapping[ops.Op, EmitRule]:
        return self.of_floats if operands.is_float else self.of_integers

    def supports(self, node: Node) -> bool:
        if not node.op.is_planned or isinstance(node.op, _STRUCTURAL) or node.op in _MOVING:
            return True
        if isinstance(node.op, ops.Ordering):
            return self.orders
        return isinstance(node.op, ops.Function) and node.op in self.rules(node.args[-1].dtype)
