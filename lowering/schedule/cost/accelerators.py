"""A stage as a kernel whose blocks lie in registers, or as a launch for each op. Constants are from data sheets."""

from __future__ import annotations

import functools
import math

from lowering import ops
from lowering.analysis.matrices import sides
from lowering.ir.nodes import Node, constant, postorder
from lowering.machine import Machine
from lowering.ops import control
from lowering.schedule.cost.estimate import Cause, Charge, Estimate, streaming
from lowering.schedule.features import Inventory

_FED_A_LANE = 700 / 128
"""Terms of a product with too few rows for the matrix unit, whose operands a lane moves in one cycle."""
LOAD_WAIT, _STEP_WAIT = 600, 150
"""The cycles that a step of a loop waits: for loads that nothing fetches ahead, or else for barriers and products."""
_RESIDENT = 4
"""Small programs that a worker runs at once, each while the others wait."""
_LIBRARY_SHARE = 0.8
"""Of the peak, which XLA's products reach."""
_HOST_LAUNCHES = 10 / 3
"""Fetching the test of a loop whose length XLA does not know takes as long as so many launches, in every step."""


class InRegisters(Estimate):
    """A program for each item. Its products run on the matrix unit, and its loads come through the shared cache."""

    def __init__(self, stage: Inventory, machine: Machine) -> None:
        super().__init__(stage, machine)
        self.flops = self.matrix_cycles = self.vector_cycles = self.waits = 0.0
        """Of all items. The flops are those on the matrix unit."""
        for place, nodes in stage.nodes.items():
            self.add_step(nodes, self.runs(place))

    def add_step(self, nodes: list[Node], runs: float) -> None:
        has_products = any([self.add(node, runs) for node in nodes])
        has_loads = any(isinstance(node.op, ops.Load) for node in nodes)
        self.waits += runs * (_STEP_WAIT if has_products else LOAD_WAIT * has_loads)

    def add(self, node: Node, runs: float) -> bool:
        """Says whether the matrix unit takes it."""
        unit, rate = self.machine.matrix, self.matrix_terms(node)
        if unit and rate:
            (rows, columns), terms = sides(node), runs * self.size(node)
            self.flops += 2 * terms
            padding = max(unit.rows / max(rows, columns), unit.shortest_side / min(rows, columns), 1)
            self.matrix_cycles += terms * padding / rate
            self.vector_cycles += terms / _FED_A_LANE / self.machine.lanes * (rows < unit.rows)
        elif node.op.cost and not isinstance(node.op, ops.Memory):
            vectors = max(self.size(node) / self.machine.lanes, 1)
            self.vector_cycles += runs * vectors * self.instructions(node) / self.machine.instructions
        return bool(rate)

    @property
    def charges(self) -> list[Charge]:
        """The waits for loads, in loops whose values fill no vector, and in recurrences without products."""
        found = []
        for own in self.stage.loops:
            nodes, is_fold = self.stage.nodes.get(own, ()), isinstance(own.loop.op, ops.Loop) and own.loop.op.blocks
            load = next((x for x in nodes if isinstance(x.op, ops.Load)), None)
            is_recurrence = own.loop.types and not is_fold and not any(map(self.matrix_terms, nodes))
            if load is not None and (is_recurrence or all(2 * self.size(x) < self.machine.lanes for x in nodes)):
                cycles, cause = self.runs(own) * LOAD_WAIT * self.exposed, Cause.LANES if is_fold else Cause.ORDER
                found.append(Charge(cycles, own.loop.source or load.source, cause))
        return found

    @property
    def rounds(self) -> int:
        """The most programs that one worker has in a launch."""
        return max(math.ceil(self.runs(self.stage.inside) / (self.launches or 1) / self.machine.workers), 1)

    @property
    def exposed(self) -> float:
        """The share of its waits during which no other program runs."""
        return 1 if self.matrix_cycles else math.ceil(self.rounds / _RESIDENT) / self.rounds

    @property
    def least_seconds(self) -> float:
        """If the matrix unit and the memory were all that took time."""
        multiplying = self.matrix_cycles / self.machine.workers / self.machine.clock
        return max(multiplying, self.memory_seconds) + self.launch_seconds

    @functools.cached_property
    def seconds(self) -> float:
        machine = self.machine
        moving = sum(self.moved().values()) / machine.shared_bandwidth
        cycles = max(self.matrix_cycles + self.vector_cycles, moving) + self.waits * self.exposed
        return max(cycles / self.busy / machine.clock, self.memory_seconds) + self.launch_seconds


class Scatter(Estimate):
    """A stage among kernels that is left to XLA, which spreads it over the device and adds by atomics."""

    @property
    def busy(self) -> float:
        return self.machine.workers

    @property
    def least_seconds(self) -> float:
        return self.seconds

    @functools.cached_property
    def seconds(self) -> float:
        moved = sum(self.moved().values()) + sum(self.moved(ops.Store).values())
        return streaming(moved, moved, self.machine) + self.launch_seconds


class OpByOp(Estimate):
    """Each product, reduction and store is a launch that uses the whole machine, with its operands in memory."""

    @property
    def busy(self) -> float:
        return self.machine.workers

    @functools.cached_property
    def launch_seconds(self) -> float:
        loops = (*self.stage.inside.nest, *self.stage.loops)
        steps = sum(self.runs(own) * _launches_of_a_step(own.loop) for own in loops)
        launches = sum(self.runs(place) * sum(map(_is_a_launch, nodes)) for place, nodes in self.stage.nodes.items())
        return (steps + launches) * self.machine.launch_seconds

    def op_cycles(self, node: Node) -> float:
        cycles = self.peak_cycles(node) / (_LIBRARY_SHARE if self.matrix_terms(node) else 1)
        if not _is_a_launch(node):
            return cycles
        values = node.args[1:2] if isinstance(node.op, ops.Put) else (node, *node.args[:2])
        if self.machine.matrix and isinstance(node.op, ops.Reduction) and not self.matrix_terms(node):
            values = (node, *_read_by(node))
        moved = sum(self.elements(x.shape) * x.dtype.bytes for x in values if x.types)
        return max(cycles, moved / self.machine.memory_bandwidth)

    @functools.cached_property
    def seconds(self) -> float:
        cycles = sum(self.runs(place) * sum(map(self.op_cycles, nodes)) for place, nodes in self.stage.nodes.items())
        return cycles / self.machine.workers / self.machine.clock + self.launch_seconds


def _is_a_launch(node: Node) -> bool:
    return isinstance(node.op, ops.Reduction | ops.Cumulate | ops.Ordering | ops.Store | ops.Put)


def _read_by(reduction: Node) -> list[Node]:
    """On an accelerator XLA computes the terms of a reduction as it goes, from what is in memory."""

    def is_stored(node: Node) -> bool:
        return _is_a_launch(node) or isinstance(node.op, ops.Load | ops.Param | ops.Result)

    return list(filter(is_stored, postorder(reduction.args, lambda node: () if is_stored(node) else node.args)))


def _launches_of_a_step(loop: Node) -> float:
    if isinstance(loop.op, ops.While):
        return _HOST_LAUNCHES
    return 1 + _HOST_LAUNCHES * (constant(control.length(loop)) is None)
