"""Compute beforehand what the loops of many grid items would each work out from the same memory.

    grid tile:                                grid chunk:  staged[chunk] = 1 / total[chunk]
      for chunk:                    ->        grid tile:
        p * (1 / total[chunk])                  for chunk:  p * staged[chunk]

A vector is held by every thread that has a part of the block, so each would compute it. An operand that comes straight
from memory can be fetched ahead. And whatever fetches ahead must know the bounds of the loops, without looking at any
block, so those are always stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, is_thin
from lowering.analysis.placement import Stage, may_not_end
from lowering.ir.intervals import bounds, fits_32_bits
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX, Type
from lowering.rewriting.stages import Known, StageRewriter, extents
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.hoisting import Operand, choose_operands


class _Reader(Rewriter):
    def __init__(self, known: Known, loads: Mapping[Node, Node]) -> None:
        super().__init__(known)
        self.loads = loads

    def visit(self, node: Node) -> Node:
        if isinstance(node.op, ops.Contract):  # only a product may take an operand that has been rounded
            return self.remake(node, [self(self.loads.get(x, x)) for x in node.args])
        return self(self.loads[node]) if node in self.loads and is_thin(node) else super().visit(node)


def _bounds_from_blocks(stage: Stage) -> list[Node]:
    """The bounds of loops that take a reduction, such as the least of a tile's document ids."""
    loops = (node for node in postorder(stage.body.roots) if isinstance(node.op, ops.Loop))
    ends = dict.fromkeys(end for loop in loops for end in loop.args[:2] if end.free <= set(stage.coordinates))
    return [
        end
        for end in ends
        if fits_32_bits(end) and not may_not_end(end) and any(isinstance(x.op, ops.Reduce) for x in postorder([end]))
    ]


class _Hoister(StageRewriter):
    def __init__(self, plan: Program, scheduler: Scheduler) -> None:
        super().__init__(plan)
        self.scheduler = scheduler

    def rewrite(self, stage: Stage) -> None:
        if stage.is_cold or not has_large_product(stage.body.roots, self.scheduler.machine.matrix_rows):
            return self.keep(stage)
        groups: dict[object, list[Operand]] = defaultdict(list)
        for own in choose_operands(stage, self.scheduler):
            lengths = tuple(length for length in own.value.shape if length != 1)
            groups[own.coordinates, len(own.counters), lengths].append(own)
        loads = {value: load for group in groups.values() for value, load in self.operands(group)} | self.bounds(stage)
        if not loads:
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: _Reader(known, loads).effects(stage.body))

    def bounds(self, stage: Stage) -> dict[Node, Node]:
        """Loads in their place, clamped to what was known of them."""
        ends = _bounds_from_blocks(stage)
        homes = self.hoist(ends, [own for own in stage.coordinates if any(own in end.free for end in ends)], "bound")
        return {end: build.minimum(build.maximum(homes[end].load(), bounds(end)[0]), bounds(end)[1]) for end in ends}

    def operands(self, group: Sequence[Operand]) -> Iterator[tuple[Node, Node]]:
        """One stage for the values of several loops. The loops over full and over mixed blocks share most of them."""
        longest = map(max, zip(*(extents(own.counters) for own in group)))
        counters = [build.param(Type(INDEX), (0, length - 1), "chunk") for length in longest]
        moved = (substitute([own.value], dict(zip(own.counters, counters)))[0] for own in group)
        values = [build.cast(build.view(x, varying(x.shape)), own.dtype) for own, x in zip(group, moved)]
        homes = self.hoist(values, (*group[0].coordinates, *counters))
        for own, value in zip(group, values):
            indices = self.block_indices(own.value.shape, own.coordinates + own.counters)
            yield own.value, build.load(homes[value].finished, indices)


def hoist_operands(program: Program, scheduler: Scheduler) -> Program:
    return _Hoister(program, scheduler).run()
