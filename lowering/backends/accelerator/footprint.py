"""The most memory that a kernel's values need at one time."""

from __future__ import annotations

from collections.abc import Callable

from lowering import ops
from lowering.analysis.placement import Block, Step
from lowering.ir.nodes import Node


def _uses(step: Step) -> set[Node]:
    found = set(step.node.args)
    for block in step.blocks:
        found.update(block.region.results, *map(_uses, block.steps))
    return found


def peak(block: Block, size: Callable[[Node], int]) -> int:
    """A value dies at its last use, and its place may be taken by that use's result.

    One of no `size` is a name for its operands, which live as long as it does.
    """
    last: dict[Node, int] = dict.fromkeys(block.region.results, len(block.steps))
    for position, step in reversed(list(enumerate(block.steps))):
        is_alias = (
            not step.blocks and step.node.types and not isinstance(step.node.op, ops.Result) and not size(step.node)
        )
        until = last.get(step.node, position) if is_alias and step.node.rank else position
        for node in _uses(step):
            last[node] = max(last.get(node, 0), until)
    live = {param: size(param) for param in block.region.params}
    most = sum(live.values())
    for position, step in enumerate(block.steps):
        if step.blocks:
            inside = set().union(*(_uses(inner) for own in step.blocks for inner in own.steps))
            kept = sum(own for node, own in live.items() if last.get(node, 0) > position or node in inside)
            reused = sum(own for node, own in live.items() if last.get(node, 0) == position and node in inside)
            inner = max(peak(own, size) for own in step.blocks)
            # A branch may overwrite what dies in it; a loop needs it again.
            most = max(most, kept + (max(inner - reused, 0) if isinstance(step.node.op, ops.If) else inner))
        elif step.node.types:
            live[step.node] = size(step.node)
        before = sum(live.values())
        live = {node: own for node, own in live.items() if last.get(node, 0) > position}
        most = max(most, before if isinstance(step.node.op, ops.Contract) else sum(live.values()))
    return most
