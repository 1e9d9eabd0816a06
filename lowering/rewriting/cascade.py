"""A long chain of combinations, kept in levels so that rounding does not grow with its length.

    running = combine(running, x)      ->      running = combine(running, x)
                                               every 128 steps: hand it up to the next level, and start again

A float that has taken a million terms is so large that the next is mostly rounded away. Here no accumulator takes
more than a few hundred. `combine` is associative, and the levels are joined oldest first, so the meaning is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lowering import build
from lowering.ir.nodes import Node
from lowering.ir.types import I32

Summary = Sequence[Node]
Combine = Callable[[Summary, Summary], Summary]
_MOST_LEVELS = 3


class Cascade:
    """A loop carries its running summary, and after it this `initial` state. A short chain has no such state."""

    def __init__(self, steps: int, identity: Summary, combine: Combine, longest: int) -> None:
        self.identity, self.combine = list(identity), combine
        rounds = any(field.dtype.is_float for field in identity)
        self.upper_levels = sum(steps > longest**level for level in range(1, _MOST_LEVELS)) if rounds else 0
        self.fan = min(math.ceil(max(steps, 1) ** (1 / (self.upper_levels + 1))), longest)
        self.initial = [*self.identity * self.upper_levels, build.const(0, I32)] if self.upper_levels else []
        """The upper levels, lowest first, and the count of steps."""

    def names(self, fields: Sequence[str]) -> tuple[str, ...]:
        earlier = [f"earlier_{name or 'total'}" for name in fields]
        return (*earlier * self.upper_levels, "steps") if self.upper_levels else ()

    def _levels(self, carried: Summary) -> list[Summary]:
        count = len(self.identity)
        return [carried[level * count : (level + 1) * count] for level in range(self.upper_levels + 1)]

    def total(self, carried: Summary) -> Summary:
        """The summary of every step so far, from the running summary and the state."""
        total, *earlier = self._levels(carried)
        for level in earlier:
            total = self.combine(level, total)
        return total

    def advanced(self, carried: Summary) -> list[Node]:
        """The running summary and the state, after a step has been combined into the former."""
        if not self.upper_levels:
            return list(carried)
        steps = carried[-1] + 1

        def handed_up(levels: Sequence[Summary], period: int) -> Summary:
            if len(levels) == 1:
                return levels[0]

            def full() -> Summary:
                upper = [self.combine(levels[1], levels[0]), *levels[2:]]
                return [*self.identity, *handed_up(upper, period * self.fan)]

            return build.branch(build.equal(steps % period, 0), full, lambda: [x for own in levels for x in own])

        return [*handed_up(self._levels(carried), self.fan), steps]
