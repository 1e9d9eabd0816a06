"""Give each item of a grid its own slot of a temporary that no other touches, in the layout that its accesses suit.

    for tile in grid(0, 100):                          for tile in grid(0, 100):
      rest[tile * 16 :+ 16, :, j] = ...       ->         rest[tile, j, :, :] = ...

Every access moves alike with each coordinate of the grid, and otherwise stays within one such move, so no two items
share an element. A slot that fits the cache then needs no array: it lies in the scratch of the item's worker.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from lowering import build, ops
from lowering.analysis.placement import Stage, stages
from lowering.ir.nodes import Node, Program, buffer_of, buffers
from lowering.ir.rewrite import ByRule, Rewriter
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.rewriting.nests import statements
from lowering.schedule.sites import Scheduler
from lowering.simplify.linear import Linear, linear
from lowering.thresholds import CACHED


class _Slots(NamedTuple):
    """A temporary's new buffer, and the indices of each access in that."""

    buffer: Buffer
    indices: dict[Node, list[Node]]


def _moving(stage: Stage) -> dict[Node, int]:
    return {coordinate: length for coordinate, length in zip(stage.coordinates, stage.grid) if length > 1}


def _unshared(plan: Program, stage: Stage) -> dict[Buffer, dict[Node, int]]:
    """The temporaries that a stage reads back, and has to itself. With each access, how many loops lie around it."""
    depths: dict[Buffer, dict[Node, int]] = {}
    for node, nest in statements(stage.body) if stage.repeat is None else ():
        if isinstance(node.op, ops.Memory):
            depths.setdefault(buffer_of(node), {})[node] = len(nest)

    def is_own(buffer: Buffer) -> bool:
        is_read = any(isinstance(node.op, ops.Load) for node in depths[buffer])
        if not is_read or buffer.initial or buffer.symbols or buffer not in plan.temporaries:
            return False
        others = buffers([statement for statement in plan.body.effects if statement is not stage.loops[0]])
        return all(other.home is not buffer for other in others)

    return {buffer: depths[buffer] for buffer in filter(is_own, depths)}


def _window(forms: Sequence[Linear], coordinate: Node) -> int | None:
    """How far these indices move with a coordinate, if they otherwise stay within that distance."""
    width = forms[0].terms.get(coordinate, 0)
    rests = (form - Linear(0, {coordinate: width}) for form in forms)
    return width if width > 0 and all(low >= 0 and high < width for low, high in (x.bounds for x in rests)) else None


def _slots(stage: Stage, buffer: Buffer, depths: dict[Node, int]) -> _Slots | None:
    shape, moving = list(buffer.shape), _moving(stage)
    forms = [[linear(access(node)[1][dim]) for node in depths] for dim in range(len(shape))]
    for coordinate in moving:
        windows = ((dim, width) for dim, own in enumerate(forms) if (width := _window(own, coordinate)))
        if (found := next(windows, None)) is None:
            return None
        dim, shape[dim] = found
        forms[dim] = [form - Linear(0, {coordinate: shape[dim]}) for form in forms[dim]]
    if math.prod(shape) > CACHED:
        return None

    def along(dim: int) -> tuple[list[int], bool]:
        """The loops around each access that has a vector there. Of equals, the grid's own needs no sum across lanes."""
        vectors = (depth for node, depth in depths.items() if access(node)[1][dim].rank)
        return sorted(vectors, reverse=True), shape[dim] != buffer.shape[dim]

    order = sorted(range(len(shape)), key=max(reversed(range(len(shape))), key=along, default=0).__eq__)
    indices = {
        node: [*moving, *(build.broadcast(forms[dim][k].node(), access(node)[1][dim].shape) for dim in order)]
        for k, node in enumerate(depths)
    }
    return _Slots(dataclasses.replace(buffer, shape=(*moving.values(), *(shape[dim] for dim in order))), indices)


def into_slots(plan: Program, scheduler: Scheduler) -> Program:
    unshared = ((stage, *item) for stage in stages(plan) for item in _unshared(plan, stage).items())
    found = {buffer: own for stage, buffer, depths in unshared if (own := _slots(stage, buffer, depths))}

    def moved(new: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, ops.Memory) or node.op.buffer not in found:
            return None
        buffer, indices = found[node.op.buffer]
        others = node.args[: len(node.args) - len(node.op.buffer.shape)]
        return new.remake(node, new.all([*others, *indices[node]]), node.op.moved_to(buffer))

    return ByRule(moved).program(plan, filled=tuple(x for x in plan.filled if x not in found)) if found else plan


def in_scratch(plan: Program, stage: Stage) -> list[Buffer]:
    """The temporaries whose first indices are the stage's coordinates, and whose slots fit the cache."""
    moving = tuple(_moving(stage))
    return [
        buffer
        for buffer, depths in _unshared(plan, stage).items()
        if all(tuple(access(node)[1][: len(moving)]) == moving for node in depths)
        and math.prod(buffer.shape[len(moving) :]) <= CACHED
    ]
