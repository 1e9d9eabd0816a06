"""The one search. It climbs from a first guess, and keeps each move that a measure finds clearly faster.

The measure is the cost model while planning, and a stopwatch in the tuner. The planner counts tries and not seconds, so
a program always gets the same plan on one machine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
M = TypeVar("M", bound=Hashable)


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
