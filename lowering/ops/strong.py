"""The strong-zero rule, made explicit.

A zero that `select` picks annihilates whatever it multiplies. Each op says where its result is such a zero (`Op.live`).
The tracer and the derivatives build their products with `multiply`, `divide` and `strong_contract`, which spell the
rule out as more selects and as masks. Nothing later needs to know of it: any rewrite that keeps values keeps the rule.
"""

from __future__ import annotations

from lowering.ir.nodes import Node, cached, constant
from lowering.ir.types import BOOL


@cached
def live(node: Node) -> Node | None:
    """A mask that is false at the node's strong zeros, or None if it has none. It broadcasts to the node's shape."""
    return None if node.dtype is BOOL else node.op.live(node)


def is_zero(node: Node) -> bool:
    while node.op.keeps_zero:
        node = node.args[0]
    return constant(node) == 0


def both(a: Node | None, b: Node | None) -> Node | None:
    return b if a is None or a is b else a if b is None else a & b


def as_operand(node: Node) -> Node | None:
    return live(node.args[0])


def of_product(node: Node) -> Node | None:
    return both(live(node.args[0]), live(node.args[1]))


def of_sum(node: Node) -> Node | None:
    left, right = live(node.args[0]), live(node.args[1])
    if left is None or right is None:
        return None
    return left if left is right else left | right
