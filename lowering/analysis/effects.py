"""The order that loads and stores must keep, where a region's list of effects does not show it."""

from __future__ import annotations

from collections.abc import Iterable

from lowering import ops
from lowering.ir.nodes import Node, buffers
from lowering.ir.types import Buffer


def finished_reads(roots: Iterable[Node]) -> set[Buffer]:
    """The temporaries that are read as finished. Such a load is pure, yet it must follow every store to them."""
    return {buffer.home for buffer in buffers(roots, ops.Load) if buffer.home is not buffer}
