"""Questions about matrix products, and the blocks that they multiply."""

from __future__ import annotations

import math
from collections.abc import Iterable

from lowering import ops
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node, constant, postorder
from lowering.ir.shapes import varying
from lowering.ops import control
from lowering.ops.access import access
from lowering.ops.contraction import label_sizes, labels, summed_labels
from lowering.simplify.linear import affine
from lowering.thresholds import SHORT_AXIS


def is_thin(node: Node) -> bool:
    """Whether a value is a scalar or a vector, however many dimensions of 1 it has."""
    return len(varying(node.shape)) < 2


def reads_memory(node: Node) -> bool:
    return any(isinstance(part.op, ops.Load) for part in postorder([node]))


def sides(product: Node) -> tuple[int, int]:
    """The rows that a contraction's result takes from its left operand, and the columns from its right one."""
    (left, right, _), sizes = labels(product), label_sizes(product)
    rows = math.prod(estimate(sizes[label]) for label in left if label not in right)
    columns = math.prod(estimate(sizes[label]) for label in right if label not in left)
    return rows, columns


def has_large_product(roots: Iterable[Node], side: int) -> bool:
    """Whether some product of floats has that many rows, and as many columns. For a side of 0, none has."""
    products = (node for node in postorder(roots) if isinstance(node.op, ops.Contract) and node.dtype.is_float)
    return bool(side) and any(min(sides(product)) >= side for product in products)


def product_axes(node: Node, loops: Iterable[Node]) -> tuple[Node, Node] | None:
    """The tile lengths of the rows and the columns of a product whose left operand can be read where it lies.

    Its rows need no copy, so a tall, narrow tile over a long sum is best: the one packed panel serves many rows.
    """
    (a, b), (left, right, _), summed = node.args[:2], labels(node), summed_labels(node)
    is_in_place = isinstance(a.op, ops.Load) and a.dtype is node.dtype and constant(a.args[0]) is True
    if not is_in_place or len(summed) != 1:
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
    # A last tile that is short would need a mask, and so a copy. Equal tiles that are all short gain nothing.
    is_even = (tiles.get(rows[-1]) or 1) % SHORT_AXIS == 0
    return (rows[-1], columns[-1]) if is_even and columns[-1] in tiles else None
