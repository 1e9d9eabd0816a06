"""Which nodes, and which carried values of control flow, something depends on."""

from __future__ import annotations

from collections.abc import Iterable

from lowering import ops
from lowering.ir.nodes import Node
from lowering.ops import control


class Liveness:
    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes: dict[Node, None] = {}
        self.fields: dict[Node, set[int]] = {}
        """For each control node, the positions of its live results."""
        self.owners: dict[Node, Node] = {}
        """The control node that binds each parameter."""
        slots: dict[Node, int] = {}
        pending = list(roots)[::-1]

        def keep(owner: Node, position: int) -> None:
            if position not in self.fields.setdefault(owner, set()):
                self.fields[owner].add(position)
                pending.extend(region.results[position] for region in control.yielding(owner))
                pending.extend(control.initial(owner)[position : position + 1])
                pending.append(owner)

        while pending:
            node = pending.pop()
            if node in self.nodes:
                continue
            self.nodes[node] = None
            if isinstance(node.op, ops.Result):
                keep(node.args[0], node.op.index)
            elif node in slots:
                keep(self.owners[node], slots[node])
            elif node.regions:
                self.fields.setdefault(node, set())
                self.owners.update((param, node) for region in node.regions for param in region.params)
                slots.update((param, k) for k, params in enumerate(control.carried(node)) for param in params)
                pending.extend(effect for region in node.regions for effect in region.effects)
                pending.extend(node.regions[0].results if isinstance(node.op, ops.While) else control.head(node))
            else:
                pending.extend(node.operands)
