"""Which nodes, and which carried values of control flow, something depends on."""

from __future__ import annotations

from collections.abc import Iterable

from lowering.ir.nodes import Node
from lowering.ops import control


class Liveness:
    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes: dict[Node, None] = {}
        self.fields: dict[Node, set[int]] = {}
        """For each control node, the positions of its live results."""
        self.owners: dict[Node, Node] = {}
        """The control node that binds each parameter."""
        carriers: dict[Node, control.Field] = {}
        pending = list(roots)[::-1]
        while pending:
            node = pending.pop()
            if node in self.nodes:
                continue
            self.nodes[node] = None
            if field := control.field_of(node, carriers):
                owner, position = field
                self.fields.setdefault(owner, set()).add(position)
                pending += [*reversed(control.sources(owner, position)), owner]
            elif node.regions:
                self.fields.setdefault(node, set())
                self.owners.update((param, node) for region in node.regions for param in region.params)
                carriers |= control.carriers([node])
                pending.extend(effect for region in node.regions for effect in region.effects)
                pending.extend(control.steering(node))
            else:
                pending.extend(node.operands)
