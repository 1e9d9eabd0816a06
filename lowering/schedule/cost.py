"""The cost model: roughly how many cycles a stage takes on a `Machine`, for some choice of steps.

It counts arithmetic at vector width, padding included; the bytes that come from each level of memory; idle workers; and
launches. It does not know which blocks a mask skips. It only ranks schedules, so being wrong costs speed alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from lowering import ops
from lowering.analysis.work import Work, estimate
from lowering.errors import Source
from lowering.ir.nodes import Node, Program, buffer_of
from lowering.ir.types import Buffer, Dim
from lowering.machine import Machine
from lowering.ops.access import adds
from lowering.ops.contraction import label_sizes, labels
from lowering.schedule.features import Inventory, Nest, Site, Traffic, Turns, inventories
from lowering.simplify.linear import linear

_INSTRUCTION = 0.5
"""Cycles. Two vector instructions start in each."""
_TURN, _ITEM, _NEST, _ACROSS_LANES, _GATHERED = 6, 40, 4, 10, 2
"""Cycles for a turn of a loop, an item of the grid, the start of a loop nest, a sum of one vector, one lone element."""
_FRESH_BYTE = 0.3
"""Cycles that the system takes to supply a byte of a temporary."""
_LINE = 64
_RUN_START = 768
"""A jump to another place in main memory costs as much as reading so many bytes, until the prefetcher follows."""
_STREAMS = 16
"""Runs that the prefetcher follows at once."""
_OVERLAP = 0.25
"""The part of the lesser of arithmetic and waiting for memory that is not hidden behind the greater."""


class Estimate:
    def __init__(self, stage: Inventory, machine: Machine, steps: Mapping[Node, int] | None = None) -> None:
        self.stage, self.workers, self.machine = stage, machine.workers, machine
        loops = [*stage.outer, *(site.nest[-1] for site in stage.loops)]
        self.steps = {turns.size: turns.step for turns in loops if turns.size is not None} | dict(steps or {})
        self.turns = functools.cache(self._turns)
        self.runs = functools.cache(self._runs)
        self.footprint = functools.cache(self._footprint)

    def length(self, length: Dim) -> int:
        if isinstance(length, int):
            return length
        chunks = (
            self.steps[atom] for atom, factor in linear(length).terms.items() if factor == 1 and atom in self.steps
        )
        return self.steps.get(length) or next(chunks, None) or max(estimate(length), 1)

    def elements(self, shape: Iterable[Dim]) -> int:
        return math.prod(map(self.length, shape))

    def _turns(self, loop: Turns) -> float:
        step = 1 if loop.size is None else self.length(loop.size)
        return -(-self.length(loop.length) // step)

    def _runs(self, site: Site) -> float:
        return site.chance * math.prod(map(self.turns, site.nest))

    def vectors(self, shape: Iterable[Dim]) -> float:
        """With the lanes along whichever dimension fills them best."""
        lengths, lanes = list(map(self.length, shape)), self.machine.lanes
        return math.prod(lengths) * min((-(-n // lanes) / n for n in lengths if n), default=1)

    def product_cycles(self, node: Node) -> float:
        (left, right, _), sizes = labels(node), label_sizes(node)
        rows, columns = (self.elements(d for k, d in sizes.items() if k not in other) for other in (right, left))
        # An operand is read once for every few results in registers, and a result is written once.
        loads = 1 / min(rows, 4) + 1 / min(columns, 4)
        packing = sum(self.vectors(x.shape) for x in node.args[:2]) * (min(rows, columns) >= 16)
        return self.vectors(sizes.values()) * _INSTRUCTION * max(loads, 1) + 2 * self.vectors(node.shape) + packing

    def sum_cycles(self, node: Node) -> float:
        if isinstance(node.op, ops.Contract):
            return _NEST + self.product_cycles(node)
        x = node.args[0]
        if isinstance(node.op, ops.Cumulate):
            return _NEST + 4 * self.vectors(x.shape)
        is_across = node.op.flow(node, node.rank - 1) != [x.rank - 1] if node.rank else True
        return _NEST + self.vectors(x.shape) * _INSTRUCTION + _ACROSS_LANES * self.elements(node.shape) * is_across

    def run_bytes(self, access: Traffic) -> int:
        elements = 1
        for taken, whole in access.run:
            elements *= self.length(taken)
            if self.length(taken) < whole:
                break
        return elements * buffer_of(access.node).dtype.bytes

    def bytes(self, access: Traffic) -> int:
        return self.elements(access.shape) * buffer_of(access.node).dtype.bytes

    def access_cycles(self, access: Traffic) -> float:
        """What it costs even from the near cache."""
        runs = self.bytes(access) / self.run_bytes(access)
        is_gathered = runs > 1 and runs == self.elements(access.shape)
        each = _GATHERED if is_gathered else max(self.run_bytes(access) / self.machine.near_bandwidth / 2, _INSTRUCTION)
        return runs * each * (2 if adds(access.node) else 1)

    @functools.cached_property
    def arithmetic(self) -> dict[Source | None, float]:
        """Cycles on one worker, by the user's line."""
        found: defaultdict[Source | None, float] = defaultdict(float)
        for (site, shape, source), cost in self.stage.arithmetic.items():
            found[source] += self.runs(site) * self.vectors(shape) * cost * _INSTRUCTION
        for site, node in self.stage.sums:
            found[node.source] += self.runs(site) * self.sum_cycles(node)
        return found

    def operations(self) -> dict[Source | None, float]:
        """By the user's line, in the units of `Work`."""
        found: defaultdict[Source | None, float] = defaultdict(float)
        for (site, shape, source), cost in self.stage.arithmetic.items():
            found[source] += self.runs(site) * self.elements(shape) * cost
        for site, node in self.stage.sums:
            found[node.source] += self.runs(site) * self.elements(node.op.domain(node))
        return found

    def overhead(self) -> float:
        stage, machine = self.stage, self.machine
        held = [(site, self.elements(type.shape) * type.dtype.bytes) for site, type in stage.held]
        spills = sum(size for _, size in held) > machine.near_bytes // 2
        bandwidth = machine.shared_bandwidth / 2 if spills else 2 * machine.near_bandwidth
        cycles = sum(self.runs(site) * size / bandwidth for site, size in held)
        cycles += sum(self.runs(access.site) * self.access_cycles(access) for access in stage.traffic)
        return cycles + _TURN * sum(map(self.runs, stage.loops)) + _ITEM * self.runs(Site(stage.outer))

    def _footprint(self, nest: Nest) -> float:
        """The bytes that one turn of the innermost of these loops touches."""
        most: dict[Buffer, float] = {}
        for access in self.stage.traffic:
            if access.site.nest[: len(nest)] == nest:
                inner = [loop for loop in access.site.nest[len(nest) :] if loop in access.moves_with]
                lines = self.bytes(access) * max(_LINE / self.run_bytes(access), 1)
                buffer = buffer_of(access.node)
                most[buffer] = min(max(most.get(buffer, 0), lines * math.prod(map(self.turns, inner))), buffer.bytes)
        return sum(most.values())

    def stays_near(self, nest: Nest) -> bool:
        return self.footprint(nest) <= self.machine.near_bytes * 0.75

    def waiting(self, access: Traffic) -> float:
        """Cycles for what it takes from beyond the near cache."""
        nest, machine, run = access.site.nest, self.machine, self.run_bytes(access)
        fetches = self.runs(access.site)
        for depth, loop in enumerate(nest, 1):
            if loop not in access.moves_with and self.stays_near(nest[:depth]):
                fetches /= self.turns(loop)
        runs = self.bytes(access) / run
        innermost = next((loop for loop in nest[::-1] if loop in access.moves_with and self.turns(loop) > 1), None)
        goes_on = runs <= _STREAMS and (innermost is None or innermost is access.continues_in)
        is_shared = buffer_of(access.node).bytes <= machine.shared_bytes
        each = run if goes_on else max(run, _LINE) + (_RUN_START / 6 if is_shared else _RUN_START)
        bandwidth = machine.shared_bandwidth if is_shared else machine.memory_bandwidth
        return fetches * runs * each / bandwidth

    def memory(self) -> float:
        """Accesses to one buffer find each other's lines, if little else comes between them."""
        by_buffer: defaultdict[Buffer, dict[Nest, float]] = defaultdict(dict)
        for access in self.stage.traffic:
            own = by_buffer[buffer_of(access.node).home]
            own[access.site.nest] = max(own.get(access.site.nest, 0), self.waiting(access))
        cycles = 0.0
        for own in by_buffer.values():
            common = tuple(loops[0] for loops in itertools.takewhile(lambda loops: len(set(loops)) == 1, zip(*own)))
            cycles += max(own.values()) if self.stays_near(common) else sum(own.values())
        return cycles

    def least(self) -> float:
        """What other steps could hardly beat."""
        once = sum({buffer_of(own.node).home: buffer_of(own.node).bytes for own in self.stage.traffic}.values())
        working = sum(self.operations().values()) / self.machine.lanes * _INSTRUCTION
        return self.stage.repeats * max(working, once / self.machine.memory_bandwidth) / self.workers

    def copy_cycles(self, buffer: Buffer) -> float:
        """A private copy is cleared, added to, and read. One that takes scattered terms is usually widened to f64."""
        is_scattered = any(buffer_of(access.node) is buffer and access.is_scattered for access in self.stage.traffic)
        size = buffer.bytes * (2 if is_scattered else 1)
        return size * (3 / self.machine.memory_bandwidth + _FRESH_BYTE)

    def spread(self) -> tuple[float, float]:
        """How many workers are busy on average, and the cycles that private copies of buffers add for that."""
        shared, workers = self.stage.shared, self.workers
        items = math.prod(self.turns(loop) for loop, buffers in shared.items() if not buffers)
        if items < workers:
            copied = [buffers for loop, buffers in shared.items() if buffers and self.turns(loop) >= workers]
            if copied:
                return workers, workers * min(sum(map(self.copy_cycles, buffers)) for buffers in copied)
            if any(self.turns(fold) >= 4 * workers for fold in self.stage.folds):
                return workers, self.machine.launch_cycles
        return items / math.ceil(items / workers), 0

    @functools.cached_property
    def cycles(self) -> float:
        working, waiting = sum(self.arithmetic.values()) + self.overhead(), self.memory()
        busy, extra = self.spread()
        alone = max(working, waiting) + _OVERLAP * min(working, waiting) + extra
        return self.stage.repeats * (alone / max(busy, 1) + self.machine.launch_cycles)


def estimates(program: Program, machine: Machine) -> list[Estimate]:
    """Of each stage of a program whose steps are chosen."""
    return [Estimate(stage, machine) for stage in inventories(program.body.effects)]


def total_cycles(program: Program, machine: Machine) -> float:
    fresh = sum(buffer.bytes for buffer in program.temporaries if buffer.writable)
    return sum(stage.cycles for stage in estimates(program, machine)) + _FRESH_BYTE * fresh / machine.workers


def least_cycles(program: Program, machine: Machine) -> float:
    """What no schedule can beat: the program's own arithmetic, or one pass over its arguments and results."""
    working = Work(program.body.effects).total / machine.lanes * _INSTRUCTION
    waiting = sum(buffer.bytes for buffer in (*program.inputs, *program.outputs)) / machine.memory_bandwidth
    return max(working, waiting) / machine.workers
