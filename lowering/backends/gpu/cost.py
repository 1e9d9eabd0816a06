"""The seconds of a GPU kernel whose warps and registers are known.

The constants are fitted to kernels that were timed on an H100. `docs/gpu-figures.md` says how near they come.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import cast

from lowering import ops
from lowering.backends.accelerator.contractions import matrices
from lowering.backends.accelerator.stages import Launch
from lowering.backends.gpu.resources import SHORTEST_SIDE, UNIT, Resources
from lowering.backends.gpu.rules import WARP
from lowering.devices import MATRIX_ROWS
from lowering.ir.nodes import Node
from lowering.ir.types import F32, F64
from lowering.machine import Machine
from lowering.ops.contraction import label_sizes
from lowering.schedule.cost.accelerators import LOAD_WAIT, InRegisters

_APPROXIMATE, _EXACT, _DOUBLE = 0.6, 1.6, 3.8
"""Instructions for one unit of `Op.cost`: beside large products, elsewhere, and in f64."""
_F32_OPERAND, _SHARED_OPERAND, _PICKED = 5.6, 1.6, 4.1
"""Instructions for an element: of an operand that is rounded to TF32 on its way through shared memory; of one that
every warp reads, since its product has too few rows to share out; and of a block, in each step of a loop over it."""
_PRODUCT_WAIT, _NEAR_LOAD_WAIT, _REDUCTION_WAIT = 110, 140, 380
"""Cycles. A reduction has its threads meet twice."""
_STALL = 1.3
"""The cycles that a warp waits after each instruction, in which another warp of its scheduler can run."""
_SPILLING_BESIDE_PRODUCTS, _SPILLING = 3.2, 5
"""How many times as long the work and the waits take again, if all values are spilled: beside large products, and
elsewhere. The second is no fit. It is set by hand, since few such kernels were timed."""
_SCHEDULERS, _WARP_REGISTERS, _OWN_REGISTERS, _MOST_REGISTERS = 4, 2048, 32, 255
"""Of a core: its schedulers, and its registers for each lane. Of a thread: those for addresses, and the most."""


class InWarps(InRegisters):
    def __init__(self, launch: Launch, needs: Resources, machine: Machine, spilled_share: float) -> None:
        self.exact, self.needs, self.spilled_share = launch.exact, needs, spilled_share
        self.is_rough = launch.may_approximate
        super().__init__(launch.inventory, machine)

    def add_step(self, nodes: list[Node], runs: float) -> None:
        for node in nodes:
            if isinstance(node.op, ops.Contract) and self.add_product(node, runs):
                continue
            if node.op.cost and not isinstance(node.op, ops.Memory):
                self.add_arithmetic(node, runs)
        if any(isinstance(node.op, ops.Load) for node in nodes):
            self.waits += runs * (LOAD_WAIT if self.needs.stages == 1 else 0 if self.is_rough else _NEAR_LOAD_WAIT)

    def add_instructions(self, count: float) -> None:
        self.vector_cycles += count / self.machine.lanes

    def add_arithmetic(self, node: Node, runs: float) -> None:
        """A value with fewer elements than there are threads is computed by every thread."""
        each = _DOUBLE if node.dtype is F64 else _APPROXIMATE if self.is_rough else _EXACT
        self.add_instructions(runs * max(self.size(node), WARP * self.needs.warps) * self.instructions(node) * each)
        if isinstance(node.op, ops.Reduction | ops.Cumulate) and self.size(node) > 1 and not self.is_rough:
            self.waits += runs * _REDUCTION_WAIT

    def add_product(self, node: Node, runs: float) -> bool:
        """Says whether the tensor cores take it. An axis that is none of their three is looped over."""
        found, rate, lengths = matrices(node, UNIT, self.exact), self.matrix_terms(node), label_sizes(node)
        left, right, result = (self.elements(x.shape) for x in (*node.args[:2], node))
        groups = (found.rows, found.columns, found.summed) if found else ()
        sides = [math.prod(cast(Mapping[str, int], lengths)[label] for label in group) for group in groups]
        is_looped = self.size(node) > max(UNIT.products, left, right, result)
        steps = self.size(node) // math.prod(sides) if found else self.size(node) // result if is_looped else 1
        if steps > 1:
            self.add_instructions(runs * steps * (left + right + result) * _PICKED)
            self.waits += runs * steps * 2 * _REDUCTION_WAIT
        if not (found and rate):
            return False
        self.flops += 2 * runs * self.size(node)
        self.matrix_cycles += runs * steps * math.prod(max(side, SHORTEST_SIDE) for side in sides) / rate
        each = _F32_OPERAND * (found.operands is F32) + _SHARED_OPERAND * self.needs.warps * (sides[0] < MATRIX_ROWS)
        self.add_instructions(runs * (left + right) * each)
        self.waits += runs * steps * _PRODUCT_WAIT
        return True

    @property
    def resident(self) -> int:
        """The programs that a core runs at once."""
        registers = self.needs.warps * min(self.needs.registers + _OWN_REGISTERS, _MOST_REGISTERS)
        return max(min(self.rounds, _WARP_REGISTERS // registers), 1)

    @property
    def exposed(self) -> float:
        return 1 if self.is_rough else math.ceil(self.rounds / self.resident) / self.rounds

    @functools.cached_property
    def seconds(self) -> float:
        stalling = 1 + _STALL * _SCHEDULERS / (self.resident * self.needs.warps)
        spilling = 1 + (_SPILLING_BESIDE_PRODUCTS if self.is_rough else _SPILLING) * self.spilled_share
        computing, waits = (self.matrix_cycles + self.vector_cycles * stalling) * spilling, self.waits * spilling
        moving = sum(self.moved().values()) / self.machine.shared_bandwidth
        cycles = (max(computing, moving) if self.needs.stages > 1 else computing + moving) + waits * self.exposed
        return max(cycles / self.busy / self.machine.clock, self.memory_seconds) + self.launch_seconds
