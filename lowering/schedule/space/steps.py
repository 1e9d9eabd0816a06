"""Improves the steps that `sizes` proposes, by the cost model. They change only for a clear gain."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from lowering.analysis.work import Work
from lowering.ir.nodes import Node
from lowering.machine import Machine
from lowering.schedule.cost.vector_code import VectorCode
from lowering.schedule.features import inventories
from lowering.schedule.search import Candidate, search

_WORTH_A_SEARCH = 300_000
"""Cycles."""
_CLEAR_GAIN = 0.85
_SMALLEST_MOVE = 0.98
_NEAR_ENOUGH = 1.2
_MOST_TRIES, _ENTRIES_IN_ALL_TRIES = 60, 1500


Steps: TypeAlias = frozenset[tuple[Node, int]]


def _lines(steps: Steps, limits: Mapping[Node, int], least: Mapping[Node, int]) -> Iterator[Iterator[Steps]]:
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


def refined(statement: Node, steps: dict[Node, int], limits: Mapping[Node, int], machine: Machine) -> dict[Node, int]:
    if not machine.near_bytes or not limits or Work([statement]).total < _WORTH_A_SEARCH:
        return steps
    stages = list(inventories([statement]))

    def measure(own: Steps) -> Candidate[Steps]:
        return Candidate(own, sum(VectorCode(stage, machine, dict(own)).seconds for stage in stages))

    guessed = [VectorCode(stage, machine, steps) for stage in stages]
    first = Candidate(frozenset(steps.items()), sum(own.seconds for own in guessed))
    enough = max(_NEAR_ENOUGH * sum(own.least_seconds for own in guessed), _WORTH_A_SEARCH / machine.clock)
    if _CLEAR_GAIN * first.seconds < enough:
        return steps
    tries = min(_ENTRIES_IN_ALL_TRIES // sum(stage.entries for stage in stages), _MOST_TRIES)
    # The model puts the lanes along whichever axis fills them. The code may need this one, so it stays a vector long.
    least = {size: machine.lanes if steps[size] >= machine.lanes else 1 for size in limits}
    best = search(first, lambda own: _lines(own, limits, least), measure, enough, tries, _SMALLEST_MOVE)
    return dict(best.found) if best.beats(first, _CLEAR_GAIN) else steps
