"""Which sites of a tiled program the search changes, one at a time, by the cost model.

Each try runs the passes again, so only programs that are slow, and far from what the machine could do, get any. No
speed is worth a temporary that dwarfs the program's other arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lowering.analysis.work import Work
from lowering.decisions import Choice, Choices
from lowering.errors import Unsupported
from lowering.ir.nodes import Program, buffers, postorder
from lowering.machine import Machine
from lowering.schedule.cost import NEAR_THE_LIMIT, estimates, least_seconds, seconds
from lowering.schedule.search import Candidate, search
from lowering.schedule.space.storing import room

_WORTH_A_SEARCH = 2_000_000
"""Cycles."""
_CLEAR_GAIN = 0.75
_MOST_TRIES, _NODES_IN_ALL_TRIES = 5, 400
_CYCLES_FOR_A_TRY = 4_000_000
_KINDS = ("share", "vectorize", "axis")
"""In the order of what a change is likely to gain."""


def _is_promising(way: Choice, repeats_work: bool) -> bool:
    """The other ways give up parallel work. That pays only where tiles repeat each other's."""
    return repeats_work if way == "whole" else not str(way).endswith("in order")


def _changes(tiled: Program, repeats_work: bool) -> Iterator[list[Choices]]:
    for kind in _KINDS:
        for decision in (own for own in tiled.schedule if own.kind == kind):
            ways = (way for way in decision.others if _is_promising(way, repeats_work))
            yield from ([tiled.schedule.changed(decision, way)] for way in ways)


def _largest_array(program: Program) -> int:
    return max((buffer.size for buffer in buffers(program.body.roots)), default=0)


def improved(program: Program, cut: Callable[[Choices], Program], machine: Machine) -> Program:
    """The best tiled program. `cut` gives that of some choices."""
    first = cut(())
    affordable = _NODES_IN_ALL_TRIES // max(len(list(postorder(program.body.roots))), 1)
    if not machine.near_bytes or not affordable or Work(program.body.effects).total < _WORTH_A_SEARCH:
        return first
    most = room(buffer.size for buffer in buffers(first.body.roots))

    def measure(choices: Choices) -> Candidate[Program] | None:
        try:
            tiled = cut(choices)
        except Unsupported:
            return None
        return Candidate(tiled, seconds(tiled, machine)) if _largest_array(tiled) <= most else None

    stages = estimates(first, machine)
    guess = Candidate(first, seconds(first, machine, stages))
    least = min(least_seconds(program, machine), sum(stage.least_seconds for stage in stages))  # masks lower the second
    enough = max(NEAR_THE_LIMIT * least, _WORTH_A_SEARCH / machine.clock)
    tries = min(_MOST_TRIES, affordable, guess.seconds * machine.clock // _CYCLES_FOR_A_TRY)
    repeats_work = sum(sum(stage.work.values()) for stage in stages) > 2 * enough
    return search(guess, lambda tiled: _changes(tiled, repeats_work), measure, enough, tries, _CLEAR_GAIN).found
