"""Which sites of a tiled program the search changes, one at a time, by the cost model.

Each try runs the passes again, so only programs that are slow, and far from what the machine could do, get any. No
speed is worth a temporary that dwarfs the program's other arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lowering.analysis.predicates import has_masks
from lowering.analysis.work import Work
from lowering.decisions import Choice, Choices
from lowering.errors import Unsupported
from lowering.ir.nodes import Program, buffers, postorder
from lowering.machine import Machine
from lowering.schedule.cost import least_cycles, total_cycles
from lowering.schedule.search import Candidate, search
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


def _changes(tiled: Program) -> Iterator[list[Choices]]:
    for kind in _KINDS:
        for decision in (own for own in tiled.schedule if own.kind == kind):
            yield from ([tiled.schedule.changed(decision, way)] for way in decision.others if _is_promising(way))


def _largest_array(program: Program) -> int:
    return max((buffer.size for buffer in buffers(program.body.roots)), default=0)


def improved(program: Program, cut: Callable[[Choices], Program], machine: Machine) -> Program:
    """The best tiled program. `cut` gives that of some choices."""
    first = cut(())
    if not machine.near_bytes or Work(program.body.effects).total < _WORTH_A_SEARCH or has_masks(first.body.effects):
        return first
    room = MOST_GROWTH * _largest_array(first)

    def measure(choices: Choices) -> Candidate[Program] | None:
        try:
            tiled = cut(choices)
        except Unsupported:
            return None
        return Candidate(tiled, total_cycles(tiled, machine)) if _largest_array(tiled) <= room else None

    guess = Candidate(first, total_cycles(first, machine))
    enough = max(_NEAR_ENOUGH * least_cycles(program, machine), _WORTH_A_SEARCH)
    affordable = _NODES_IN_ALL_TRIES // len(list(postorder(program.body.roots)))
    tries = min(_MOST_TRIES, affordable, guess.seconds // _CYCLES_FOR_A_TRY)
    return search(guess, _changes, measure, enough, tries, _CLEAR_GAIN).found
