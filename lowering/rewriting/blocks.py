"""One long axis as two: blocks, and the places in each."""

from __future__ import annotations

import math

from lowering import build, ops
from lowering.analysis.work import estimate
from lowering.ir.nodes import Node
from lowering.ir.types import LONGEST_CHAIN, Shape
from lowering.ops.movement import coordinates
from lowering.rewriting.slicing import gather
from lowering.thresholds import ENOUGH_ITEMS, WORTH_A_WORKER

_BLOCK = LONGEST_CHAIN


def wants_blocks(shape: Shape, axis: int) -> bool:
    """Whether running values along this axis have too little else to run in parallel."""
    lengths = [length for length in shape if isinstance(length, int)]
    if len(lengths) < len(shape):
        return False
    is_long = 2 * lengths[axis] >= WORTH_A_WORKER  # each element is loaded and stored
    return is_long and 0 < math.prod(lengths) < ENOUGH_ITEMS * lengths[axis]


def blocked_shape(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], -(-estimate(shape[axis]) // _BLOCK), _BLOCK, *shape[axis + 1 :])


def in_blocks(x: Node, shape: Shape, axis: int) -> tuple[Node, Node]:
    """`x`, which has that shape or stretches to it, with the axis as blocks and places in them. And which are real."""
    length, blocked = estimate(shape[axis]), blocked_shape(shape, axis)
    picks = coordinates(blocked)
    picks[axis : axis + 2] = [picks[axis] * _BLOCK + picks[axis + 1]]
    is_real = picks[axis] < length
    return gather(x, picks, len(blocked), is_real), is_real


def out_of_blocks(x: Node, axis: int, length: int) -> Node:
    """The inverse of `in_blocks`."""
    shape = (*x.shape[:axis], length, *x.shape[axis + 2 :])
    picks = coordinates(shape)
    picks[axis : axis + 1] = [picks[axis] // _BLOCK, picks[axis] % _BLOCK]
    return build.take(x, picks, inside=True)


def comes_out_of_blocks(node: Node, axis: int) -> bool:
    """Whether a value is what `out_of_blocks` gives along that axis."""
    if not isinstance(node.op, ops.Take) or not wants_blocks(node.shape, axis):
        return False
    return build.coordinate(node.shape, axis) // _BLOCK in node.args[2:]
