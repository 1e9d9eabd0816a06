"""Rough counts of elements and of arithmetic, for choosing between ways to run a program."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from lowering.analysis.liveness import Liveness
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, cached
from lowering.ir.shapes import access_shape, label_sizes
from lowering.ir.table import OPS, Kind
from lowering.ir.types import Dim, Shape

TYPICAL_LENGTH = 2048
"""Stands for a runtime length with no useful bound."""


def is_heavy(node: Node) -> bool:
    """Whether an element of the value cannot be had from a few elements of its operands."""
    return node.op in ("reduce", "contract", "cumulate", "put", "result")


@cached
def is_light(node: Node) -> bool:
    """Whether a tensor comes from memory and coordinates by elementwise steps alone."""
    if not node.rank:
        return True
    return not (is_heavy(node) or node.effect or node.op == "param") and all([is_light(arg) for arg in node.args])


def estimate(length: Dim) -> int:
    return upper(length) if upper(length) < 1 << 30 else TYPICAL_LENGTH


@cached
def trips(loop: Node) -> int:
    return max(estimate(loop.args[1] - loop.args[0] if loop.op == "loop" else loop.args[0]), 0)


class Work(Liveness):
    """What computing `roots` takes. A chunk counts as its whole axis, unless `lengths` says otherwise."""

    def __init__(self, roots: Iterable[Node], lengths: Mapping[Node, int] | None = None) -> None:
        super().__init__(roots)
        self.lengths = dict(lengths or {})

    def elements(self, shape: Shape, lengths: Mapping[Node, int] | None = None) -> int:
        known = {**self.lengths, **lengths} if lengths else self.lengths
        return math.prod(d if isinstance(d, int) else known.get(d) or estimate(d) for d in shape)

    def repeats(self, node: Node) -> int:
        """How often the loops within `roots` run the node."""
        loops = {self.owners[param] for param in node.free if param in self.owners}
        return math.prod(trips(loop) if loop.op == "loop" else 8 if loop.op == "while" else 1 for loop in loops)

    def of(self, node: Node) -> float:
        if node.op == "contract":
            each = self.elements(tuple(label_sizes(node).values()))
        elif node.kind is Kind.REDUCE:
            each = self.elements(node.args[0].shape)
        elif node.op in ("store", "put"):
            each = self.elements(access_shape(node))
        elif node.kind is Kind.ELEMENTWISE:
            return OPS[node.op].cost * self.elements(node.shape) * self.repeats(node)
        else:
            return 0
        return each * self.repeats(node)

    @property
    def total(self) -> float:
        return sum(map(self.of, self.nodes))
