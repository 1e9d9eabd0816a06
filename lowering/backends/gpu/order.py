"""The order in which a GPU starts the items of a grid: the longest first, so that all cores end together."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import Stage
from lowering.devices import MATRIX_ROWS, Gpu, gpu_machine
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, postorder
from lowering.ir.rewrite import substitute
from lowering.ops import control


def _growth(stage: Stage, axis: int) -> int:
    """How many more steps the loops take at the end of an axis of the grid than at its start."""
    loops = (node for node in postorder(stage.body.roots) if isinstance(node.op, ops.Loop))
    lengths = [control.length(loop) for loop in loops if stage.coordinates[axis] in control.length(loop).free]

    def steps(known: Mapping[Node, Node]) -> int:
        return sum(max(upper(length), 0) for length in substitute(lengths, known))

    first, last = ({stage.coordinates[axis]: build.index(end)} for end in (0, stage.grid[axis] - 1))
    return steps(last) - steps(first)


def coordinates(stage: Stage, device: Gpu) -> tuple[Node, dict[Node, Node]]:
    """The number of an item, and each coordinate as computed from it. Only one axis of a launch may be long."""
    axes = list(range(len(stage.grid)))
    growths = [_growth(stage, axis) for axis in axes]
    uneven = max(axes, key=lambda axis: abs(growths[axis]))
    # If so many items run at once and read the same blocks, the cache is their limit and not the memory behind it.
    machine = gpu_machine(device, "gpu", rounds=True)
    sharers = machine.shared_bandwidth / machine.memory_bandwidth
    if growths[uneven] and math.prod(stage.grid) // stage.grid[uneven] * sharers <= device.cores:
        axes.insert(0, axes.pop(uneven))
    digits = [(axis, stage.grid[axis]) for axis in axes]
    if len(axes) > 1 and not growths[uneven] and has_large_product(stage.body.roots, MATRIX_ROWS):
        # The tiles of a product that run at once then make up a square, which reads the least.
        side = 1 << math.isqrt(device.cores).bit_length() - 1
        (rows, length), band = digits[-2], math.gcd(digits[-2][1], side)
        digits[-2:] = (rows, length // band), digits[-1], (rows, band)
    item = control.counter(build.index(0), build.index(math.prod(stage.grid)))
    item.name, found = "item", [build.index(0)] * len(axes)
    for position, (axis, length) in enumerate(digits):
        found[axis] = found[axis] * length + item // math.prod(later for _, later in digits[position + 1 :]) % length
    found = [n - 1 - x if growth > 0 else x for x, n, growth in zip(found, stage.grid, growths)]
    return item, dict(zip(stage.coordinates, found))
