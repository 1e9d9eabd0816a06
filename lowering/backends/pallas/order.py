"""The order in which a GPU starts the items of a grid: the longest first, so that all cores end together."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from jax import lax

from lowering import build, ops
from lowering.analysis.placement import Stage
from lowering.backends.evaluator import Array
from lowering.devices import Gpu
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, postorder
from lowering.ir.rewrite import substitute
from lowering.ops import control

_SHARERS = 4
"""Items that run at once and read the same blocks, which then come from the cache for all but one."""


def _growth(stage: Stage, axis: int) -> int:
    """How many more steps the loops take at the end of an axis of the grid than at its start."""
    loops = (node for node in postorder(stage.body.roots) if isinstance(node.op, ops.Loop))
    lengths = [control.length(loop) for loop in loops if stage.coordinates[axis] in control.length(loop).free]

    def steps(known: Mapping[Node, Node]) -> int:
        return sum(max(upper(length), 0) for length in substitute(lengths, known))

    first, last = ({stage.coordinates[axis]: build.index(end)} for end in (0, stage.grid[axis] - 1))
    return steps(last) - steps(first)


def coordinates(stage: Stage, item: Array, device: Gpu) -> list[Array]:
    """Only the first axis of a launch may be long, so the grid is flattened."""
    axes = list(range(len(stage.grid)))
    growths = [_growth(stage, axis) for axis in axes]
    uneven = max(axes, key=lambda axis: abs(growths[axis]))
    if growths[uneven] and math.prod(stage.grid) // stage.grid[uneven] * _SHARERS <= device.cores:
        axes.insert(0, axes.pop(uneven))
    found = {}
    for axis in reversed(axes[1:]):
        found[axis], item = lax.rem(item, np.int32(stage.grid[axis])), lax.div(item, np.int32(stage.grid[axis]))
    found[axes[0]] = item
    return [np.int32(stage.grid[k] - 1) - found[k] if growths[k] > 0 else found[k] for k in sorted(axes)]
