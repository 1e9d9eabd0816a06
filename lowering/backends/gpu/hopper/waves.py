"""The products of a loop's body, in the groups that the tensor cores can be given at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.placement import Block
from lowering.analysis.work import elements
from lowering.ir.nodes import Node

_THREADS, _MOST_REGISTERS = 128, 200
"""Of a warpgroup, and of each one's 240. The rest hold operands and addresses."""


@dataclass(frozen=True)
class Accumulation:
    """A product, and what the tensor cores add it to."""

    result: Node
    product: Node
    total: Node | None = None

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*self.product.args[:2], *([] if self.total is None else [self.total]))


def sum_of(node: Node, uses: Mapping[Node, int]) -> Accumulation | None:
    if isinstance(node.op, ops.Contract):
        return Accumulation(node, node)
    for product, total in (node.args[::-1], node.args) if node.op is ops.ADD else ():
        if isinstance(product.op, ops.Contract) and uses[product] == 1 and total.shape == product.shape == node.shape:
            return Accumulation(node, product, total)
    return None


def waves_of(body: Block, uses: Mapping[Node, int]) -> list[list[Accumulation]]:
    """A *wave* needs only the results of earlier ones. A body has none if it holds a loop, or lacks the room."""
    if any(step.blocks for step in body.steps):
        return []
    nodes = [step.node for step in body.steps]
    sums = {node: own for node in nodes if (own := sum_of(node, uses)) and own.product in nodes}
    added = {own.product for own in sums.values() if own.total is not None}
    sums = {node: own for node, own in sums.items() if node not in added}
    depths: dict[Node, int] = {}
    for node in nodes:
        operands = sums[node].operands if node in sums else node.args
        depths[node] = max((depths.get(x, 0) for x in operands), default=0) + (node in sums)
    waves = [[own for node, own in sums.items() if depths[node] == k] for k in sorted({depths[node] for node in sums})]
    return waves if waves and _registers(body, waves[0]) <= _MOST_REGISTERS else []


def _registers(body: Block, first: Sequence[Accumulation]) -> int:
    """Of a thread: what the loop carries, the first wave's results, and a block that waits for its own reduction."""
    fresh = [own.result for own in first if own.total is None]
    reduced = (step.node.args[0] for step in body.steps if isinstance(step.node.op, ops.Reduce))
    waiting = max((elements(x.shape) for x in reduced if x.dtype.is_float), default=0)
    return (sum(elements(x.shape) for x in (*body.region.params, *fresh)) + waiting) // _THREADS
