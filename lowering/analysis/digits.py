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


def _carried_values(owner: Node, position: int) -> list[Node]:
    return [*control.initial(owner)[position:][:1], *(own.results[position] for own in control.yielding(owner))]


class Origins:
    """What each value is made of, through memory and loops too."""

    def __init__(self, program: Program) -> None:
        self.stores: dict[Buffer, list[Node]] = defaultdict(list)
        self.carried: dict[Node, list[Node]] = {}
        self.conditions: list[Node] = []
        """What steers the loops and branches. A likely branch only tests for NaN and the like."""
        for node in postorder(program.body.roots):
            if isinstance(node.op, ops.Store):
                self.stores[buffer_of(node)].append(node)
            if node.regions and not (isinstance(node.op, ops.If) and node.op.likely):
                self.conditions += node.regions[0].results if isinstance(node.op, ops.While) else control.head(node)
            for position, params in enumerate(control.carried(node)) if node.regions else ():
                self.carried |= dict.fromkeys(params, _carried_values(node, position))

    def __call__(self, x: Node) -> Sequence[Node]:
        match x.op:
            case ops.Load():
                return [*x.args, *(arg for store in self.stores[buffer_of(x).home] for arg in store.args)]
            case ops.Result():
                return _carried_values(x.args[0], x.op.index)
            case ops.Param():
                return self.carried.get(x, ())
        return x.args


def seen_in_full(program: Program) -> frozenset[Node]:
    """The values that reach a result, or decide one, and are not rounded to 16 bits or fewer on the way."""
    origins = Origins(program)
    stores = (store for buffer in program.outputs if not isinstance(buffer, Unseen) for store in origins.stores[buffer])
    roots = [*origins.conditions, *(arg for store in stores for arg in store.args)]
    return frozenset(postorder(roots, origins, lambda x: not x.dtype.is_narrow_float))
