"""The one cost model: the seconds that a stage takes on a `Machine`, from its inventory and its trips.

A stage runs in one of three ways, which the machine's fields tell apart: as vector code over caches, as a kernel whose
blocks lie in registers, or as one launch for each op. Being wrong costs speed alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from lowering.ir.nodes import Program
from lowering.machine import Machine
from lowering.schedule.cost.accelerators import InRegisters, OpByOp
from lowering.schedule.cost.estimate import Estimate, streaming
from lowering.schedule.cost.vector_code import FRESH_BYTE, WRITTEN_BACK, VectorCode
from lowering.schedule.features import inventories

NEAR_THE_LIMIT = 2
"""A good plan seldom takes more times its `least_seconds`."""
MOST_ERROR = 2
"""An estimate is seldom more times too long or too short. `benchmarks/model.py` measures how seldom."""
CLEAR_GAIN, SMALLEST_GAIN = 0.8, 0.98
"""The share of its time from which the model can tell that a plan is faster than another, and that a move helps."""
GRADIENT_PASSES, GRADIENT_ERROR = 3, 1.5
"""A value and its gradient cost so many times the value, since a step has a derivative for each of two operands. Their
plans seldom take more times that guess."""
MOVED_ELEMENT = 24
"""The operations, in the units of `Op.cost`, that take as long as bringing one element from memory."""


def is_surely_faster(seconds: float, other: float) -> bool:
    """Of two estimates whose errors have nothing in common, as those for two back ends."""
    return seconds * MOST_ERROR < other / MOST_ERROR


def estimates(program: Program, machine: Machine) -> list[Estimate]:
    """Of each stage of a tiled program or of a plan."""
    kind = OpByOp if machine.spreads_ops else InRegisters if machine.blocks_in_registers else VectorCode
    return [kind(stage, machine) for stage in inventories(program.body.effects)]


def seconds(program: Program, machine: Machine, stages: Iterable[Estimate] | None = None) -> float:
    """Of a tiled program, or of a plan. A back end that knows more of its `stages` may give them."""
    fresh = sum(buffer.bytes for buffer in program.temporaries if buffer.writable)
    stages = estimates(program, machine) if stages is None else stages
    return sum(stage.seconds for stage in stages) + _supplying(fresh, machine)


def _supplying(size: float, machine: Machine) -> float:
    return FRESH_BYTE * size / machine.workers / machine.clock if machine.near_bytes else 0


def storing(size: float, machine: Machine) -> float:
    """The seconds in which a new array of so many bytes is written to main memory."""
    return _supplying(size, machine) + streaming(WRITTEN_BACK * size, math.inf, machine)


def _as_written(program: Program, machine: Machine) -> list[Estimate]:
    return [Estimate(stage, machine) for stage in inventories(program.body.effects, skips=False)]


def work_seconds(program: Program, machine: Machine) -> float:
    """Of the arithmetic of a logical program, at the machine's peak. What a mask hides counts too."""
    return sum(stage.work_seconds for stage in _as_written(program, machine))


def least_seconds(program: Program, machine: Machine) -> float:
    """What no schedule can beat without skipping: its arithmetic, or one pass over what it reads and writes."""
    stages = _as_written(program, machine)
    moves = [stage.moved() for stage in stages]
    ends = {buffer: sum(own.get(buffer, 0) for own in moves) for buffer in (*program.inputs, *program.outputs)}
    touched = sum(min(moved, buffer.bytes) for buffer, moved in ends.items())
    return max(sum(stage.work_seconds for stage in stages), streaming(touched, touched, machine))


def limit(program: Program, machine: Machine, stages: Iterable[Estimate]) -> float:
    """The least seconds of a logical program, or of the `stages` made from it, where those skip what a mask hides."""
    return min(least_seconds(program, machine), sum(stage.least_seconds for stage in stages))
