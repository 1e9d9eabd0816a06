"""Which values a stage loads from an earlier one, since the loops of many workers would each compute them again.

On any machine, those are sums that a stage's order of loops repeats. Beside a matrix unit, they are also vectors and
the operands of products, if they come from memory by elementwise steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.matrices import has_large_product, is_thin, reads_memory
from lowering.analysis.placement import Stage, certain, may_not_end
from lowering.analysis.rounding import is_cleared, operand_type
from lowering.analysis.work import elements
from lowering.ir.intervals import bounds
from lowering.ir.nodes import Node, Region, buffers, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, F16, DType
from lowering.machine import Machine
from lowering.rewriting.materialise import place_of
from lowering.rewriting.nests import Level, counters_of, largest
from lowering.rewriting.stages import extents
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler, Site
from lowering.schedule.space.grids import Grid
from lowering.schedule.space.storing import is_worth_storing, room


def _counts(value: Node, copies: float) -> tuple[float, float, float]:
    """The operations, the terms of products and the loaded bytes of so many copies of a value."""
    work = Work([value])
    terms = sum(work.of(x) for x in work.nodes if isinstance(x.op, ops.Contract))
    loads = (x for x in work.nodes if isinstance(x.op, ops.Load))
    read = sum(elements(x.shape) * work.runs[x] * x.dtype.bytes for x in loads)
    return (work.total - terms) * copies, terms * copies, read * copies


def _repeats(value: Node, grid: Grid) -> int:
    """How often a stage computes a value inside its ordered loops."""
    if all(value.free.isdisjoint(level.params) for level in grid.serial):
        return 1
    return math.prod(level.steps for level in grid.parallel if value.free.isdisjoint(level.params))


def choose_sums(nest: list[Level], effects: Sequence[Node], grids: Sequence[Grid], scheduler: Scheduler) -> list[Node]:
    if not any(grid.serial for grid in grids):
        return []
    counters = counters_of([level for level in nest if level.is_fixed])
    needed = certain(Region((), tuple(effects), ()))
    stalls_products = has_large_product(effects, scheduler.machine.matrix_rows)

    def is_kept(node: Node) -> bool:
        is_sum = isinstance(node.op, ops.Reduce) and node.op.combine is ops.ADD and node.dtype.is_float
        if not is_sum or node not in needed or not node.free <= counters or may_not_end(node):
            return False
        repeats, place = max(_repeats(node, grid) for grid in grids), place_of(node.shape, node.free, nest)
        if repeats <= 1 or place is None:
            return False
        counts = _counts(node, place.size / max(elements(node.shape), 1))
        size = place.size * node.dtype.bytes
        pays = is_worth_storing(scheduler.machine, size, repeats, *counts, launches=not stalls_products)
        return scheduler.agrees(Site.at("keep", "the sum", node), pays)

    return largest(effects, is_kept)


@dataclass(frozen=True)
class Operand:
    value: Node
    dtype: DType
    """In which it is stored."""
    coordinates: tuple[Node, ...]
    counters: tuple[Node, ...]
    """Of the stage's grid, and of the loops inside it: those on which the value depends."""


def _comes_from_memory(value: Node) -> bool:
    """By elementwise steps alone, which are safe at any value of the counters."""
    simple = ops.Elementwise | ops.Movement | ops.Load | ops.Span | ops.Const | ops.Param
    return all(isinstance(part.op, simple) and not part.effect for part in postorder([value])) and reads_memory(value)


def _is_plain_load(value: Node) -> bool:
    while isinstance(value.op, ops.Movement) or (isinstance(value.op, ops.Cast) and not value.dtype.is_narrow):
        value = value.args[0]
    if value.op is ops.SELECT and is_cleared(value):
        value = value.args[1]
    return isinstance(value.op, ops.Load) and (is_thin(value) or not reads_memory(value.args[0]))


def _operands(nodes: Iterable[Node], machine: Machine) -> Iterator[tuple[Node, DType]]:
    halves = [BF16, F16] if machine.multiplies_f16 else [BF16]
    for node in nodes:
        if isinstance(node.op, ops.Contract):
            dtype, _ = operand_type(node, halves, not machine.rounds_products) or (node.dtype, True)
            yield from ((x, dtype) for x in node.args[:2] if not is_thin(x) and dtype in (*halves, x.dtype))
        elif isinstance(node.op, ops.Elementwise) and not is_thin(node):
            yield from ((x, x.dtype) for x in node.args if x.dtype.is_float and len(varying(x.shape)) == 1)


def choose_operands(stage: Stage, scheduler: Scheduler) -> Iterator[Operand]:
    nodes = list(stage.body.reached)
    inner = [node.regions[0].params[0] for node in reversed(nodes) if isinstance(node.op, ops.Loop)]
    outer = {*stage.coordinates, *(() if stage.repeat is None else stage.repeat.regions[0].params)}
    for value, dtype in dict.fromkeys(_operands(nodes, scheduler.machine)):
        counters = tuple(own for own in inner if own in value.free)
        if not counters or not value.free <= {*outer, *counters} or any(bounds(x)[0] < 0 for x in counters):
            continue
        coordinates = tuple(own for own in stage.coordinates if own in value.free)
        repeats = math.prod(stage.grid) // math.prod(extents(coordinates))
        copies = math.prod(extents(coordinates + counters))
        stored = copies * elements(value.shape)
        fits = stored <= room(own.size for own in buffers([value]))
        if repeats <= 1 or not fits or _is_plain_load(value) or not _comes_from_memory(value):
            continue
        # A block of 32 bits passes through registers either way, so storing it saves only its arithmetic.
        is_prefetched = is_thin(value) or dtype.is_narrow_float
        (operations, _, read), size = _counts(value, copies), stored * dtype.bytes
        read += size * (not is_thin(value))  # once computed, a block goes back to memory for the matrix unit
        pays = is_worth_storing(scheduler.machine, size, repeats, operations, 0, read * is_prefetched, is_prefetched)
        if scheduler.agrees(Site.at("hoist", "the vector" if is_thin(value) else "the operand", value), pays):
            yield Operand(value, dtype, coordinates, counters)
