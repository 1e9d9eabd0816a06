"""Matrix products whose left operand can be read where it lies."""

from __future__ import annotations

from collections.abc import Iterable

from lowering import ops
from lowering.ir.nodes import Node, constant
from lowering.ops import control
from lowering.ops.access import access
from lowering.ops.contraction import labels, summed_labels
from lowering.simplify.linear import affine

_SHORTEST = 128


def product_axes(node: Node, loops: Iterable[Node]) -> tuple[Node, Node] | None:
    """The tile lengths of the rows and the columns of such a product.

    Its rows need no copy, so a tall, narrow tile over a long sum is best: the one packed panel serves many rows.
    """
    (a, b), (left, right, _), summed = node.args[:2], labels(node), summed_labels(node)
    if (
        not isinstance(a.op, ops.Load)
        or a.dtype is not node.dtype
        or constant(a.args[0]) is not True
        or len(summed) != 1
    ):
        return None
    last = affine(access(a)[1][-1])
    if last is None or last.steps != {left.index(summed[0]): 1}:
        return None
    tiles = {loop.regions[0].params[1]: constant(loop.args[0]) for loop in loops if control.role(loop) is ops.Role.TILE}
    rows, columns = (
        [d for d, label in zip(x.shape, own) if label not in other]
        for x, own, other in ((a, left, right), (b, right, left))
    )
    if not rows or not columns or not isinstance(rows[-1], Node) or not isinstance(columns[-1], Node):
        return None
    # A last tile that is short would need a mask, and so a copy.
    is_even = (tiles.get(rows[-1]) or 1) % _SHORTEST == 0
    return (rows[-1], columns[-1]) if is_even and columns[-1] in tiles else None
