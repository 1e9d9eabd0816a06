"""Rough lengths of axes and of loops, for choosing between ways to run a program."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lowering import ops
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, buffer_of, cached, constant, postorder
from lowering.ir.types import Dim, Shape
from lowering.ops import control

TYPICAL_LENGTH = 2048
"""Stands for a runtime length with no useful bound."""
TYPICAL_TRIPS = 8
"""Of a loop whose length only data decides."""


@cached
def is_light(node: Node) -> bool:
    """Whether a tensor comes from memory and coordinates by elementwise steps alone."""
    if not node.rank:
        return True
    return not (node.op.is_heavy or node.effect or isinstance(node.op, ops.Param)) and all(
        [is_light(arg) for arg in node.args]
    )


@cached
def share_of_partition(length: Node) -> int | None:
    """The mean of a length such as `offsets[i + 1] - offsets[i]`, if those offsets divide an array among them."""
    if not isinstance(length.op, ops.Bounded):
        return None
    reads = [buffer_of(node) for node in postorder([length]) if isinstance(node.op, ops.Load)]
    tables = [buffer for buffer in reads if reads.count(buffer) == 2]
    return -(-length.op.capacity // max(tables[0].size - 1, 1)) if tables else None


def estimate(length: Dim) -> int:
    if isinstance(length, Node) and (share := share_of_partition(length)):
        return share
    is_known = isinstance(length, int) or constant(length) is not None
    return upper(length) if is_known or upper(length) < 1 << 30 else TYPICAL_LENGTH


def elements(shape: Shape, lengths: Mapping[Node, int] | None = None) -> int:
    """A chunk counts as its whole axis, unless `lengths` says otherwise."""
    return math.prod(d if isinstance(d, int) else (lengths and lengths.get(d)) or estimate(d) for d in shape)


@cached
def trips(loop: Node) -> int:
    return max(estimate(control.length(loop)), 0)
