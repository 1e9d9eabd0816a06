"""What the search tries on a CPU: other steps for a statement, and other ways at the sites that shape the loops.

Other steps are only priced again. Each other way runs the passes again, so only slow programs get any.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from lowering import ops
from lowering.decisions import Choice, Choices
from lowering.errors import Unsupported
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, buffers
from lowering.machine import Machine
from lowering.schedule.cost import NEAR_THE_LIMIT, estimates, limit, seconds
from lowering.schedule.cost.sorting import MOST_EXCHANGED
from lowering.schedule.cost.vector_code import VectorCode
from lowering.schedule.features import Work, inventories
from lowering.schedule.search import Candidate, affordable_tries, improve
from lowering.schedule.space.storing import room

Steps: TypeAlias = frozenset[tuple[Node, int]]
_EFFORT_OF_TILING = 60
"""For each node of the program."""
_KINDS = ("share", "vectorize", "axis")
"""In the order of what a change is likely to gain."""


def _resizings(steps: Steps, limits: Mapping[Node, int], least: Mapping[Node, int]) -> Iterator[Iterator[Steps]]:
    """One step doubled or halved, again and again. Then one doubled at the cost of another."""

    def line(longer: Node | None, shorter: Node | None) -> Iterator[Steps]:
        own = dict(steps)
        while (longer is None or own[longer] < limits[longer]) and (shorter is None or own[shorter] > least[shorter]):
            if longer is not None:
                own[longer] = min(1 << own[longer].bit_length(), limits[longer])
            if shorter is not None:
                own[shorter] = 1 << (own[shorter] - 1).bit_length() - 1
            yield frozenset(own.items())

    singles = [(size, None) for size in limits], [(None, size) for size in limits]
    return itertools.starmap(line, itertools.chain(*singles, itertools.permutations(limits, 2)))


def better_steps(
    statement: Node, steps: dict[Node, int], limits: Mapping[Node, int], machine: Machine
) -> dict[Node, int]:
    """`limits` has the longest of each step that may change."""
    stages = list(inventories([statement]))

    def measure(own: Steps) -> Candidate[Steps]:
        return Candidate(own, sum(VectorCode(stage, machine, dict(own)).seconds for stage in stages))

    guessed = [VectorCode(stage, machine, steps) for stage in stages]
    guess = Candidate(frozenset(steps.items()), sum(own.seconds for own in guessed))
    tries = affordable_tries(guess.seconds * machine.clock, sum(stage.entries for stage in stages))
    # The model puts the lanes along whichever axis fills them. The code may need this one, so it stays a vector long.
    sorts = (node for stage in stages for kind in (ops.Argsort, ops.Sort) for _, node in stage.of_kind(kind))
    lines = {size for node in sorts if upper(node.shape[-1]) > MOST_EXCHANGED for size in node.shape}  # one at a time
    shortest = {size: machine.lanes if steps[size] >= machine.lanes and size not in lines else 1 for size in limits}
    least = sum(own.least_seconds for own in guessed)
    return dict(improve(guess, lambda own: _resizings(own, limits, shortest), measure, least, tries))


def _is_promising(way: Choice, repeats_work: bool) -> bool:
    """The other ways give up parallel work. That pays only where tiles repeat each other's."""
    return repeats_work if way == "whole" else not str(way).endswith("in order")


def _changes(tiled: Program, repeats_work: bool) -> Iterator[list[Choices]]:
    for kind in _KINDS:
        for decision in (own for own in tiled.schedule if own.kind == kind):
            ways = (way for way in decision.others if _is_promising(way, repeats_work))
            yield from ([tiled.schedule.changed(decision, way)] for way in ways)


def better_tiling(program: Program, cut: Callable[[Choices], Program], machine: Machine) -> Program:
    """`cut` tiles the program by some choices. No speed is worth a temporary that dwarfs the other arrays."""
    first, effort = cut(()), _EFFORT_OF_TILING * (1 + len(program.body.reached))
    if not machine.near_bytes or not affordable_tries(Work(program.body.effects).total, effort):
        return first
    most = room(buffer.size for buffer in buffers(first.body.roots))

    def measure(choices: Choices) -> Candidate[Program] | None:
        try:
            tiled = cut(choices)
        except Unsupported:
            return None
        fits = all(buffer.size <= most for buffer in buffers(tiled.body.roots))
        return Candidate(tiled, seconds(tiled, machine)) if fits else None

    stages = estimates(first, machine)
    guess, good = Candidate(first, seconds(first, machine, stages)), NEAR_THE_LIMIT * limit(program, machine, stages)
    repeats_work = sum(stage.work_seconds for stage in stages) > 2 * good
    tries = affordable_tries(guess.seconds * machine.clock, effort)
    return improve(guess, lambda tiled: _changes(tiled, repeats_work), measure, good, tries)
