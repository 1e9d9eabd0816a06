"""Which sums a stage loads from an earlier one, since each of its workers would otherwise compute them all again."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import certain, may_not_end
from lowering.ir.nodes import Node, Region, inputs, postorder
from lowering.rewriting.materialise import place_of
from lowering.rewriting.nests import Level
from lowering.schedule.sites import Scheduler, Site
from lowering.schedule.space.grids import Grid

_OFTEN, _OFTEN_BESIDE_PRODUCTS = 4, 2


def _repeats(value: Node, grid: Grid) -> int:
    """How often a stage computes a value inside its ordered loops."""
    if all(value.free.isdisjoint(level.params) for level in grid.serial):
        return 1
    return math.prod(level.steps for level in grid.parallel if value.free.isdisjoint(level.params))


def choose_kept(nest: list[Level], effects: Sequence[Node], grids: Sequence[Grid], scheduler: Scheduler) -> list[Node]:
    if not any(grid.serial for grid in grids):
        return []
    counters = {param for level in nest if level.is_static for param in level.params}
    needed = certain(Region((), tuple(effects), ()))
    often = _OFTEN_BESIDE_PRODUCTS if has_large_product(effects, scheduler.machine.matrix_rows) else _OFTEN

    def is_repeated(node: Node) -> bool:
        if not isinstance(node.op, ops.Reduce) or node.op.combine is not ops.ADD or not node.dtype.is_float:
            return False
        can_move = node in needed and node.free <= counters and not may_not_end(node)
        is_often = can_move and any(_repeats(node, grid) >= often for grid in grids)
        return is_often and place_of(node.shape, node.free, nest) is not None

    outermost = postorder(effects, lambda node: () if is_repeated(node) else inputs(node))
    return [
        value for value in filter(is_repeated, outermost) if scheduler.agrees(Site.at("keep", "the sum", value), True)
    ]
