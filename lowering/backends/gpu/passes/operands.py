"""Compute beforehand what the loops of many grid items would each work out from the same memory.

    grid tile:                                grid chunk:  staged[chunk] = 1 / total[chunk]
      for chunk:                    ->        grid tile:
        p * (1 / total[chunk])                  for chunk:  p * staged[chunk]

Three kinds of value are worth it, beside products on a matrix unit. A vector is held by every thread that has a part of
the block, so each would compute it. An operand that comes straight from memory can be fetched ahead. And whatever
fetches ahead must know the bounds of the loops, without looking at any block.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.matrices import has_large_product, is_retry, is_thin, reads_memory
from lowering.analysis.placement import Stage, may_not_end
from lowering.analysis.rounding import is_cleared, operand_type
from lowering.analysis.work import Work
from lowering.ir.intervals import bounds, fits_32_bits
from lowering.ir.nodes import Node, Program, buffers, postorder
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, F16, INDEX, DType, Type
from lowering.machine import Machine
from lowering.rewriting.stages import Known, StageRewriter, extents
from lowering.schedule.sites import Scheduler

_OFTEN = 4
_DEAR = 12
_MOST_GROWTH = 2
"""Of the staged bytes, over those of the largest array that they come from."""
_PADDED = 1.25
"""Staged elements for each of that array's, which are allowed however narrow it is."""
_SMALL_TABLE = 1 << 20


def _comes_from_memory(value: Node) -> bool:
    """By elementwise steps alone, which are safe at any value of the counters."""
    parts = list(postorder([value]))
    simple = ops.Elementwise | ops.Movement | ops.Load | ops.Span | ops.Const | ops.Param
    return all(isinstance(part.op, simple) and not part.effect for part in parts) and reads_memory(value)


def _is_plain_load(value: Node) -> bool:
    while isinstance(value.op, ops.Movement) or (isinstance(value.op, ops.Cast) and not value.dtype.is_narrow):
        value = value.args[0]
    if value.op is ops.SELECT and is_cleared(value):
        value = value.args[1]
    return isinstance(value.op, ops.Load) and (is_thin(value) or not reads_memory(value.args[0]))


def _is_dear(value: Node) -> bool:
    """Whether it takes many operations for each element, as decoding an 8-bit float does."""
    return Work([value]).total >= _DEAR * Work(()).elements(value.shape)


@dataclass(frozen=True)
class _Wanted:
    value: Node
    dtype: DType
    coordinates: tuple[Node, ...]
    counters: tuple[Node, ...]
    """Of the loops inside the stage on which the value depends."""

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(length for length in self.value.shape if isinstance(length, int) and length != 1)


class _Chooser:
    def __init__(self, stage: Stage, machine: Machine) -> None:
        self.stage, self.machine = stage, machine
        self.nodes = list(postorder(stage.body.roots))
        loops = [node for node in reversed(self.nodes) if isinstance(node.op, ops.Loop)]
        self.counters = [loop.regions[0].params[0] for loop in loops]
        self.outer = {*stage.coordinates, *(() if stage.repeat is None else stage.repeat.regions[0].params)}

    def uses(self) -> Iterator[tuple[Node, DType]]:
        halves = [BF16, F16] if self.machine.multiplies_f16 else [BF16]
        for node in self.nodes:
            if isinstance(node.op, ops.Contract):
                dtype, _ = operand_type(node, halves, not self.machine.rounds_products) or (node.dtype, True)
                blocks = (x for x in node.args[:2] if not is_thin(x))
                yield from ((x, dtype) for x in blocks if dtype in halves or (dtype is x.dtype and _is_dear(x)))
            elif isinstance(node.op, ops.Elementwise) and not is_thin(node):
                yield from ((x, x.dtype) for x in node.args if x.dtype.is_float and len(varying(x.shape)) == 1)

    def wanted(self) -> Iterator[_Wanted]:
        for value, dtype in dict.fromkeys(self.uses()):
            counters = tuple(own for own in self.counters if own in value.free)
            if not counters or not value.free <= {*self.outer, *counters} or any(bounds(x)[0] < 0 for x in counters):
                continue
            if _is_plain_load(value) or not _comes_from_memory(value):
                continue
            coordinates = tuple(own for own in self.stage.coordinates if own in value.free)
            repeats = math.prod(self.stage.grid) // math.prod(extents(coordinates))
            size = math.prod(extents(coordinates + counters)) * Work(()).elements(value.shape) * dtype.bytes
            most = (max(_MOST_GROWTH * own.bytes, _PADDED * own.size * dtype.bytes) for own in buffers([value]))
            room = max(_SMALL_TABLE, *most)
            if repeats >= _OFTEN and size <= room:
                yield _Wanted(value, dtype, coordinates, counters)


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
    def __init__(self, plan: Program, machine: Machine) -> None:
        super().__init__(plan)
        self.machine = machine

    def rewrite(self, stage: Stage) -> None:
        if is_retry(stage) or not has_large_product(stage.body.roots, self.machine.matrix_rows):
            return self.keep(stage)
        groups: dict[object, list[_Wanted]] = defaultdict(list)
        for wanted in _Chooser(stage, self.machine).wanted():
            groups[wanted.coordinates, len(wanted.counters), wanted.lengths].append(wanted)
        loads = {value: load for group in groups.values() for value, load in self.operands(group)} | self.bounds(stage)
        if not loads:
            return self.keep(stage)
        self.launch(stage.coordinates, lambda known: _Reader(known, loads).effects(stage.body))

    def bounds(self, stage: Stage) -> dict[Node, Node]:
        """Loads in their place, clamped to what was known of them."""
        ends = _bounds_from_blocks(stage)
        homes = self.hoist(ends, [own for own in stage.coordinates if any(own in end.free for end in ends)], "bound")
        return {end: build.minimum(build.maximum(homes[end].load(), bounds(end)[0]), bounds(end)[1]) for end in ends}

    def operands(self, group: Sequence[_Wanted]) -> Iterator[tuple[Node, Node]]:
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
    return _Hoister(program, scheduler.machine).run()
