"""The one search. It climbs from a first guess, and keeps each move that a measure finds clearly faster.

The measure is the cost model while planning, and a stopwatch in the tuner. The planner counts tries and not seconds, so
a program always gets the same plan on one machine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from lowering.machine import Machine
from lowering.schedule.cost import CLEAR_GAIN, SMALLEST_GAIN
from lowering.thresholds import WORTH_A_SEARCH

T = TypeVar("T")
M = TypeVar("M", bound=Hashable)

_CYCLES_FOR_EFFORT, _MOST_EFFORT, _MOST_TRIES = 2000, 12_000, 24
"""What a search may spend. To price one entry of an inventory is one unit of effort."""


@dataclass(frozen=True)
class Candidate(Generic[T]):
    found: T
    seconds: float
    flaws: tuple[bool, ...] = ()
    """The worst first. Each outweighs any time."""
    fits: bool = True
    """If not, the search goes on past it."""

    def beats(self, other: Candidate[T], gain: float = 1) -> bool:
        return (self.flaws, self.seconds) < (other.flaws, gain * other.seconds)


def search(
    first: Candidate[T],
    lines: Callable[[T], Iterable[Iterable[M]]],
    measure: Callable[[M], Candidate[T] | None],
    enough: float = 0,
    tries: float = math.inf,
    gain: float = 1,
) -> Candidate[T]:
    """The best that it meets, until that takes `enough` seconds or fewer.

    Each of the `lines` holds moves that go ever further from the best so far, such as a step that is doubled again and
    again. It is followed until a move fits and is no better. A move is better if it takes under `gain` of the time.
    `measure` gives None for a move that leads to no plan.
    """
    best, tried = first, set[M]()
    while True:
        start = best
        for line in lines(start.found):
            for move in line:
                if len(tried) >= tries or (best.fits and best.seconds <= enough):
                    return best
                if move in tried:
                    break
                tried.add(move)
                if (candidate := measure(move)) is not None and candidate.beats(best, gain):
                    best = candidate
                elif candidate is None or candidate.fits:
                    break
            if best is not start:
                break
        else:
            return best


def affordable_tries(cycles: float, effort: int) -> int:
    """For what takes so many cycles to run, and so much effort to try in another way."""
    tries = min(int(min(cycles / _CYCLES_FOR_EFFORT, _MOST_EFFORT) / effort), _MOST_TRIES)
    return tries if cycles > WORTH_A_SEARCH * Machine.clock else 0


def improve(
    guess: Candidate[T],
    lines: Callable[[T], Iterable[Iterable[M]]],
    measure: Callable[[M], Candidate[T] | None],
    least: float,
    tries: int,
) -> T:
    """The first guess, unless the cost model finds a clear gain. The moves could hardly beat the `least` seconds."""
    best = search(guess, lines, measure, least / CLEAR_GAIN, tries, SMALLEST_GAIN)
    return best.found if best.beats(guess, CLEAR_GAIN) else guess.found
