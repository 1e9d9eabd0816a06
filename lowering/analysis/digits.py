"""Which values a caller sees with all their digits. Only the others may be computed from operands of 16 bits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from lowering import ops
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.ir.types import Buffer
from lowering.ops import control


class Unseen(Buffer):
    """An array whose last digits no caller gives or sees: a residual, or the cotangent of an array of 16 bits."""


class Origins:
    """What each value is made of, through memory and loops too."""

    def __init__(self, program: Program) -> None:
        nodes = list(program.body.reached)
        self.stores: dict[Buffer, list[Node]] = defaultdict(list)
        self.carriers = control.carriers(nodes)
        self.conditions: list[Node] = []
        """What steers the loops and branches. A likely branch only tests for NaN and the like."""
        for node in nodes:
            if isinstance(node.op, ops.Store):
                self.stores[buffer_of(node)].append(node)
            if node.regions and not (isinstance(node.op, ops.If) and node.op.likely):
                self.conditions += control.steering(node)

    def __call__(self, x: Node) -> Sequence[Node]:
        if isinstance(x.op, ops.Load):
            return [*x.args, *(arg for store in self.stores[buffer_of(x).home] for arg in store.args)]
        return control.sources(*field) if (field := control.field_of(x, self.carriers)) else x.args


def seen_in_full(program: Program) -> frozenset[Node]:
    """The values that reach a result, or decide one, and are not rounded to 16 bits or fewer on the way."""
    origins = Origins(program)
    stores = (store for buffer in program.outputs if not isinstance(buffer, Unseen) for store in origins.stores[buffer])
    roots = [*origins.conditions, *(arg for store in stores for arg in store.args)]
    return frozenset(postorder(roots, origins, lambda x: not x.dtype.is_narrow_float))
