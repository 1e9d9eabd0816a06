"""A value whose derivative its author has written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lowering.ir.nodes import Node
from lowering.ir.op import Array
from lowering.ops.elementwise import FLOAT, Elementwise, Partial


@dataclass(frozen=True)
class Sloped(Elementwise):
    """`sloped(y, x, slope)` is `y`, with the further derivative `slope` with respect to `x`: a custom derivative."""

    name = "sloped"
    arity = 3, 3
    kinds = FLOAT
    cost = 0
    is_planned = False

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.broadcast_arrays(*arrays)[0]

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return 1, args[2], None
