"""The copies and prefetches of native code, as a plan states them.

    k_block = k[start :+ 64, :]      ->      k_block = copy(k[start :+ 64, :, prefetch=true], lanes=(0,))

Which ones pay is known only once a stage's lanes are chosen, so the emitter chooses them and the plan then records
them. Code is always emitted from the plan without these marks, with its `Transfers` beside it.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from lowering import build, ops
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter


@dataclass
class Transfers:
    copies: dict[Node, set[int]] = field(default_factory=dict)
    """For a value, the dimension that lies across the lanes in each further copy of it."""
    prefetched: set[Node] = field(default_factory=set)
    """Loads and stores."""
    is_stated: bool = False
    """If not, the emitter chooses them, and records them here."""

    def prefetches(self, access: Node) -> bool:
        """Of an access for which that seems to pay."""
        if not self.is_stated:
            self.prefetched.add(access)
        return access in self.prefetched


class _TransferMarker(Rewriter):
    def __init__(self, transfers: Transfers) -> None:
        super().__init__()
        self.transfers = transfers

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Load | ops.Store) and node in self.transfers.prefetched:
            new = self.remake(node, self.all(node.args), dataclasses.replace(node.op, prefetch=True))
        else:
            new = super().visit(node)
        lanes = self.transfers.copies.get(node)
        return build.emit(ops.Copy(tuple(sorted(lanes))), new) if lanes else new


class _TransferUnmarker(Rewriter):
    def __init__(self, transfers: Transfers) -> None:
        super().__init__()
        self.transfers = transfers

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Copy) and node.op.lanes:
            new = self(node.args[0])
            self.transfers.copies.setdefault(new, set()).update(node.op.lanes)
        elif isinstance(node.op, ops.Load | ops.Store) and node.op.prefetch:
            new = self.remake(node, self.all(node.args), dataclasses.replace(node.op, prefetch=False))
            self.transfers.prefetched.add(new)
        else:
            new = super().visit(node)
        return new


def marked(plan: Program, transfers: Transfers) -> Program:
    with build.setting(simplifying=False):
        return _TransferMarker(transfers).program(plan, settings={**plan.settings, "transfers": "stated"})


def unmarked(plan: Program) -> tuple[Program, Transfers]:
    """A plan of format 1 states none."""
    transfers = Transfers(is_stated=plan.settings.get("transfers") == "stated")
    with build.setting(simplifying=False):
        return _TransferUnmarker(transfers).program(plan), transfers
