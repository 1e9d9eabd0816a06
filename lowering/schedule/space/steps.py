"""Improves the steps that `sizes` proposes, by the cost model. They change only for a clear gain."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from lowering.analysis.predicates import has_masks
from lowering.analysis.work import Work
from lowering.ir.nodes import Node
from lowering.machine import Machine
from lowering.schedule.cost import Estimate
from lowering.schedule.features import inventories

_WORTH_A_SEARCH = 300_000
"""Cycles."""
_CLEAR_GAIN = 0.85
_SMALLEST_MOVE = 0.98
_NEAR_ENOUGH = 1.3
_MOST_TRIES, _ENTRIES_IN_ALL_TRIES = 60, 1500


def _neighbours(steps: Mapping[Node, int], limits: Mapping[Node, int]) -> Iterator[dict[Node, int]]:
    """One step doubled or halved. Then one doubled at the cost of another."""
    longer = {size: min(1 << steps[size].bit_length(), most) for size, most in limits.items() if steps[size] < most}
    shorter = {size: 1 << (steps[size] - 1).bit_length() - 1 for size in limits if steps[size] > 1}
    yield from ({size: step} for size, step in (*longer.items(), *shorter.items()))
    pairs = itertools.product(longer, shorter)
    yield from ({one: longer[one], other: shorter[other]} for one, other in pairs if one is not other)


def refined(statement: Node, steps: dict[Node, int], limits: Mapping[Node, int], machine: Machine) -> dict[Node, int]:
    """The model does not see skipped blocks, so a statement with masks keeps its steps."""
    if not machine.near_bytes or not limits or Work([statement]).total < _WORTH_A_SEARCH or has_masks([statement]):
        return steps
    stages = list(inventories([statement]))
    proposed = [Estimate(stage, machine, steps) for stage in stages]
    first, enough = sum(own.cycles for own in proposed), _NEAR_ENOUGH * sum(own.least() for own in proposed)
    best, least, tries = steps, first, _ENTRIES_IN_ALL_TRIES // sum(stage.entries for stage in stages)
    changes = _neighbours(best, limits)
    for _ in range(min(tries, _MOST_TRIES)):
        if least < max(enough, _WORTH_A_SEARCH) or (change := next(changes, None)) is None:
            break
        found = sum(Estimate(stage, machine, best | change).cycles for stage in stages)
        if found < _SMALLEST_MOVE * least:
            best, least = best | change, found
            onwards = {size: limits[size] for size in change}
            changes = itertools.chain(_neighbours(best, onwards), _neighbours(best, limits))
    return best if least < _CLEAR_GAIN * first else steps
