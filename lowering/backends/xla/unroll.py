"""Unroll a short loop whose counter decides the lengths of the loops inside it, as a tile does under a causal mask.

On a GPU, the host waits for the device at every step of a loop whose length XLA does not know.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, constant, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ops import control

_MOST_COPIES = 4
"""More would run no slower, but XLA compiles each."""


def _fixes_lengths(loop: Node) -> bool:
    inner = (node for node in postorder(loop.regions[0].roots) if isinstance(node.op, ops.Loop))
    return any(control.length(node).free == {loop.regions[0].params[0]} for node in inner)


class Unroller(Rewriter):
    def control(self, node: Node) -> Sequence[Node]:
        count = constant(control.length(node)) if isinstance(node.op, ops.Loop) and not node.types else None
        if count is None or count > _MOST_COPIES or not _fixes_lengths(node):
            return super().control(node)
        for step in range(count):
            # As a loop of one step, each copy is kept apart from the next.
            build.parallel(0, 1, lambda _: self.inline(node.regions[0], [self(node.args[0]) + step]))
        return ()
