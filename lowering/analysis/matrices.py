"""Questions about the blocks of a plan for a matrix unit."""

from __future__ import annotations

import math
from collections.abc import Iterable

from lowering import ops
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node, postorder
from lowering.ir.shapes import varying
from lowering.ops.contraction import label_sizes, labels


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
