"""What the cost of a stage is on any machine: its arithmetic at the peak, its bytes, and its launches."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from lowering import ops
from lowering.analysis.matrices import sides
from lowering.analysis.rounding import operand_type
from lowering.errors import Source
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.types import BF16, F16, F32, F64, I8, Buffer, Dim
from lowering.machine import Machine
from lowering.schedule.features import Inventory
from lowering.schedule.trips import Spot, Trips
from lowering.thresholds import SHORT_SUM

_CALL = 40
"""Cycles for a function of f64 for which each lane calls the C library."""
_CALLED = ops.EXP2, ops.EXPM1, ops.LOG2, ops.LOG1P, ops.POW, ops.ATAN, ops.ATAN2, ops.TANH, ops.ERF
DEAREST_OP = 8
"""Instructions. An accelerator has units of its own for the dear functions."""


def is_a_call(node: Node) -> bool:
    return node.op in _CALLED and node.dtype is F64


class Cause(Enum):
    """Of time that is spent on something other than the arithmetic and the bytes that a program asks for."""

    LANES = auto()
    GATHER = auto()
    ORDER = auto()


class Charge(NamedTuple):
    cycles: float
    """On one worker."""
    source: Source | None = None
    cause: Cause | None = None
    node: Node | None = None


def misses(touched: float, machine: Machine) -> float:
    """The share of some bytes that the shared cache has no room for."""
    return max(1 - machine.shared_bytes / max(touched, 1), 0)


def streaming(moved: float, touched: float, machine: Machine) -> float:
    """The seconds in which all workers move some bytes in order, to or from so many that are `touched`."""
    far = misses(touched, machine)
    cycles = moved * (far / machine.memory_bandwidth + (1 - far) / machine.shared_bandwidth)
    return cycles / machine.workers / machine.clock


class Estimate:
    """Of one stage, over all its launches. `steps` are given by their chunks' sizes, and replace the stage's own."""

    def __init__(self, stage: Inventory, machine: Machine, steps: Mapping[Node, int] | None = None) -> None:
        self.stage, self.machine = stage, machine
        self.trips = Trips([*stage.inside.nest, *stage.loops], steps or {}, machine.matrix is not None)
        self.runs: Callable[[Spot], float] = self.trips.runs
        self.turns, self.length = self.trips.turns, self.trips.length
        self.launches = self.runs(stage.launch)

    def elements(self, shape: Iterable[Dim]) -> int:
        return math.prod(map(self.length, shape))

    def size(self, node: Node) -> int:
        return self.elements(node.op.domain(node))

    def matrix_terms(self, node: Node) -> float | None:
        """Those of a contraction that the matrix unit finishes in a cycle. None if it does not take them."""
        unit = self.machine.matrix
        if unit is None or not isinstance(node.op, ops.Contract) or min(sides(node)) <= 1:
            return None
        found = operand_type(node, (BF16, F16) if unit.takes_f16 else (BF16,), not unit.rounds)
        if found is None or self.size(node) <= SHORT_SUM * self.elements(node.shape):
            return None
        return unit.terms if found[0] is not F32 else unit.terms / 2 if unit.rounds else None

    def instructions(self, node: Node) -> float:
        """For each element or term. A packed operand has fewer terms already."""
        if isinstance(node.op, ops.Contract) and node.args[0].dtype is node.args[1].dtype:
            return 1 / {BF16: self.machine.bf16_terms, I8: self.machine.int8_terms}.get(node.args[0].dtype, 1)
        if is_a_call(node) and not self.machine.matrix:
            return _CALL * self.machine.lanes * self.machine.instructions
        return min(node.op.cost, DEAREST_OP) if self.machine.matrix else node.op.cost

    def peak_cycles(self, node: Node) -> float:
        """With its unit at full speed."""
        rate = self.matrix_terms(node)
        each = 1 / rate if rate else self.instructions(node) / self.machine.lanes / self.machine.instructions
        return each and each * self.size(node)

    @functools.cached_property
    def work(self) -> dict[Source | None, float]:
        """The seconds of its arithmetic at the whole machine's peak, by the user's line."""
        found: defaultdict[Source | None, float] = defaultdict(float)
        for place, node in self.stage.of_kind(ops.Op):
            if node.op.cost:
                found[node.source] += self.runs(place) * self.peak_cycles(node)
        return {source: cycles / self.machine.workers / self.machine.clock for source, cycles in found.items()}

    @property
    def work_seconds(self) -> float:
        return sum(self.work.values())

    def moved(self, kind: type[ops.Memory] = ops.Memory) -> dict[Buffer, float]:
        """The bytes that all items access."""
        found: defaultdict[Buffer, float] = defaultdict(float)
        for place, node in self.stage.of_kind(kind):
            found[buffer_of(node).home] += self.runs(place) * self.size(node) * buffer_of(node).dtype.bytes
        return found

    @property
    def memory_seconds(self) -> float:
        """If each launch moves a byte once at the most."""
        touched = sum(min(moved, buffer.bytes * self.launches) for buffer, moved in self.moved().items())
        return streaming(touched, touched / (self.launches or 1), self.machine)

    @property
    def launch_seconds(self) -> float:
        return self.launches * self.machine.launch_seconds

    @property
    def least_seconds(self) -> float:
        """What other steps could hardly beat."""
        return max(self.work_seconds, self.memory_seconds) + self.launch_seconds

    @property
    def busy(self) -> float:
        """The workers that have an item, on average."""
        items = max(self.runs(self.stage.inside) / (self.launches or 1), 1)
        return items / math.ceil(items / self.machine.workers)

    @property
    def charges(self) -> list[Charge]:
        """What the workers spend their cycles on, where that is told apart."""
        return []

    @property
    def seconds(self) -> float:
        raise NotImplementedError
