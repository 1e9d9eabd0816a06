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
from lowering.ir.rewrite import ByRule, Rewriter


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


def _rebuilt(new: Rewriter, node: Node, prefetch: bool) -> Node:
    if not isinstance(node.op, ops.Load | ops.Store):
        return Rewriter.visit(new, node)
    return new.remake(node, new.all(node.args), dataclasses.replace(node.op, prefetch=prefetch))


def marked(plan: Program, transfers: Transfers) -> Program:
    def mark(new: Rewriter, node: Node) -> Node | None:
        if lanes := transfers.copies.get(node):
            return build.emit(ops.Copy(tuple(sorted(lanes))), _rebuilt(new, node, node in transfers.prefetched))
        return _rebuilt(new, node, prefetch=True) if node in transfers.prefetched else None

    with build.setting(simplifying=False):
        return ByRule(mark).program(plan, settings={**plan.settings, "transfers": "stated"})


def unmarked(plan: Program) -> tuple[Program, Transfers]:
    """A plan of format 1 states none."""
    transfers = Transfers(is_stated=plan.settings.get("transfers") == "stated")

    def unmark(new: Rewriter, node: Node) -> Node | None:
        bare = None
        if isinstance(node.op, ops.Copy) and node.op.lanes:
            transfers.copies.setdefault(bare := new(node.args[0]), set()).update(node.op.lanes)
        elif isinstance(node.op, ops.Load | ops.Store) and node.op.prefetch:
            transfers.prefetched.add(bare := _rebuilt(new, node, prefetch=False))
        return bare

    with build.setting(simplifying=False):
        return ByRule(unmark).program(plan), transfers
