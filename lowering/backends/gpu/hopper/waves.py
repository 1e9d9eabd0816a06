"""The products of a loop's body, in the groups that the tensor cores can be given at once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.placement import Block
from lowering.ir.nodes import Node


@dataclass(frozen=True)
class Sum:
    """A product, and what the tensor cores add it to."""

    result: Node
    product: Node
    total: Node | None = None

    @property
    def operands(self) -> tuple[Node, ...]:
        return (*self.product.args[:2], *([] if self.total is None else [self.total]))


def sum_of(node: Node, uses: Mapping[Node, int]) -> Sum | None:
    if isinstance(node.op, ops.Contract):
        return Sum(node, node)
    for product, total in (node.args[::-1], node.args) if node.op is ops.ADD else ():
        if isinstance(product.op, ops.Contract) and uses[product] == 1 and total.shape == product.shape == node.shape:
            return Sum(node, product, total)
    return None


def waves_of(body: Block, uses: Mapping[Node, int]) -> list[list[Sum]]:
    """A *wave* needs only the results of earlier ones. A body that holds a loop has none."""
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
    return [[own for node, own in sums.items() if depths[node] == k] for k in sorted({depths[node] for node in sums})]
