"""Changes decisions one at a time, and keeps each change that the cost model finds clearly faster.

Each try runs the passes again, so only programs that are slow, and far from what the machine could do, get any. The
number of tries depends on the program alone, so the same program always gets the same plan. No speed is worth
a temporary that dwarfs the program's other arrays.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from lowering.analysis.predicates import has_masks
from lowering.analysis.work import Work
from lowering.decisions import Choice, Choices, Schedule
from lowering.errors import Unsupported
from lowering.ir.nodes import Program, buffers, postorder
from lowering.machine import Machine
from lowering.schedule.cost import least_cycles, total_cycles
from lowering.schedule.space.axes import MOST_GROWTH

_WORTH_A_SEARCH = 2_000_000
"""Cycles."""
_NEAR_ENOUGH = 2
_CLEAR_GAIN = 0.75
_MOST_TRIES, _NODES_IN_ALL_TRIES = 5, 400
_CYCLES_FOR_A_TRY = 4_000_000
_KINDS = ("share", "vectorize", "axis")
"""In the order of what a change is likely to gain."""


def _is_promising(way: Choice) -> bool:
    """The other ways give up parallel work, and the choosers take them only where nothing else fits."""
    return way != "whole" and not str(way).endswith("in order")


def _changes(schedule: Schedule) -> Iterator[Choices]:
    for kind in _KINDS:
        for decision in (own for own in schedule if own.kind == kind):
            yield from (schedule.changed(decision.name, way) for way in decision.others if _is_promising(way))


def _largest_array(program: Program) -> int:
    return max((buffer.size for buffer in buffers(program.body.roots)), default=0)


def improved(program: Program, first: Program, cut: Callable[[Choices], Program], machine: Machine) -> Choices | None:
    """`cut` gives the program in stages under some choices, and `first` is that for none. None if none is better."""
    if not machine.near_bytes or Work(program.body.effects).total < _WORTH_A_SEARCH:
        return None

    def cycles(staged: Program) -> float:
        return total_cycles(staged, machine)

    best, least, chosen = first, cycles(first), None
    enough = max(_NEAR_ENOUGH * least_cycles(program, machine), _WORTH_A_SEARCH)
    if least < enough or has_masks(first.body.effects):
        return None
    tried, room = set[Choices](), MOST_GROWTH * _largest_array(first)
    affordable = _NODES_IN_ALL_TRIES // len(list(postorder(program.body.roots)))
    for _ in range(min(_MOST_TRIES, affordable, int(least / _CYCLES_FOR_A_TRY))):
        choices = next((own for own in _changes(best.schedule) if own not in tried), None)
        if choices is None or least < enough:
            break
        tried.add(choices)
        with contextlib.suppress(Unsupported):
            staged = cut(choices)
            if _largest_array(staged) <= room and (found := cycles(staged)) < _CLEAR_GAIN * least:
                best, least, chosen = staged, found, choices
    return chosen
