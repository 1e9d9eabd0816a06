"""The cycles of one loop nest of vector code, by which native code chooses its lanes and its accumulators."""

from __future__ import annotations

import functools
import math

GATHER, HORIZONTAL = 1.3, 6.0
"""An element that moves alone, and a reduction across one vector."""
ADDITION = 4
"""Until its result can be used."""
CHAINS = 2 * ADDITION
"""The independent sums that keep a core busy, since it starts two additions a cycle."""


def transposing(side: int) -> float:
    """For an element. Each row of a square block is loaded, shuffled once for each doubling, and stored."""
    return (2 + math.log2(side)) / side


def running_across(lanes: int) -> float:
    """For a vector of one line's running values: a shuffle beside an op for each doubling, and for what came before."""
    return math.log2(lanes) + 1


@functools.cache
def register_block(rows: int, columns: int, registers: int) -> tuple[int, int, float]:
    """The rows and columns of a contraction's accumulators, and the cycles that one step of all blocks takes."""

    def pieces(length: int, side: int) -> list[tuple[int, int]]:
        return [(side, length // side), (length % side, 1)][: 1 + (length % side > 0)]

    def cycles(r: int, c: int) -> float:
        each = ((a, b, m * n) for a, m in pieces(rows, r) for b, n in pieces(columns, c))
        return sum(count * (max(a * b, a + b, CHAINS) + 0.3 * (a + b)) / 2 for a, b, count in each)

    fitting = [
        (r, c)
        for r in range(1, min(rows, 16) + 1)
        for c in range(1, min(columns, 8) + 1)
        if r * c + c + 2 <= registers and r * c <= 25
    ]
    best = min(fitting, key=lambda block: (cycles(*block), -block[1]))
    return *best, cycles(*best)
