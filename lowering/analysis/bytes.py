"""Facts about an expression of one byte, proved by trying all 256 values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lowering import ops
from lowering.ir.intervals import Interval, bounds
from lowering.ir.nodes import Node, cached, constant, postorder
from lowering.ir.types import I8, U8, NumpyArray

_BIT_COUNTS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(1)


class _Table(NamedTuple):
    byte: Node
    values: NumpyArray
    """For each pattern of its bits."""


@cached
def _table(node: Node) -> _Table | None:
    """The byte is the earliest one that the value is an elementwise function of."""
    if node.dtype not in (I8, U8):
        return None
    tables = (
        {arg: _table(arg) for arg in node.args if constant(arg) is None} if isinstance(node.op, ops.Function) else {}
    )
    known = {arg: own for arg, own in tables.items() if own is not None and arg.shape == node.shape}
    if len(known) < len(tables) or len(sources := {own.byte for own in known.values()}) != 1:
        return _Table(node, np.arange(256, dtype=np.uint8).view(node.dtype.numpy))
    args = (known[x].values if x in known else np.full(256, constant(x), x.dtype.numpy) for x in node.args)
    with np.errstate(all="ignore"):
        return _Table(sources.pop(), node.op.evaluate(np, *args))


def byte_bounds(node: Node) -> Interval:
    low, high = bounds(node)
    if (table := _table(node)) is None:
        return low, high
    return max(low, int(table.values.min())), min(high, int(table.values.max()))


@cached
def counted_bits(node: Node) -> list[Node]:
    """If a value is the number of a byte's bits that are set: that byte, and then all that lies between the two."""
    if (table := _table(node)) is None or not np.array_equal(table.values, _BIT_COUNTS):
        return []
    byte = table.byte
    return [byte, *postorder(node.args, within=lambda own: own is not byte and constant(own) is None)]
