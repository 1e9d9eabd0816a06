"""The cycles of native code's sorts, for one line. They are counted from its instructions, and not fitted."""

from __future__ import annotations

import functools
import math

from lowering.ir.types import DType
from lowering.machine import LINE, Machine

WORDS = LINE // 8
"""Of 64 bits, in the widest vector. A network holds as many vectors at once, which make a block."""
MOST_EXCHANGED = 32
"""Up to this length each lane sorts a line of its own, by exchanges that are all written out."""
MOST_SORTED = 1 << 17
"""Beyond this length, a network of values takes longer than a radix sort of their places."""


@functools.cache
def exchanges(length: int) -> list[tuple[int, int]]:
    """Batcher's merge exchange: the pairs of places that are put in order, one after another."""
    found: list[tuple[int, int]] = []
    powers = [1 << shift for shift in reversed(range((length - 1).bit_length()))]
    for run in powers:
        rounds = [(run, 0), *((span - run, run) for span in powers if span > run)]
        found += [(k, k + gap) for gap, side in rounds for k in range(length - gap) if k & run == side]
    return found


def _radix(length: int, keys: DType) -> float:
    return (16 * length + 512) * keys.bytes / 4


def _network(length: int) -> float:
    """Each block is sorted. Then each level exchanges words between blocks, and finishes each block."""
    blocks = max(math.ceil(length / WORDS**2), 1)
    levels = (blocks - 1).bit_length()
    return blocks * WORDS * (54 + 12 * levels + 2 * levels * (levels + 1)) / Machine.instructions


def takes_network(length: int, keys: DType, lanes: int) -> bool:
    """A word must hold a whole key. Only the widest vectors have an instruction for the lesser of two words."""
    return keys.bytes == 4 and lanes == 2 * WORDS and _network(length) < _radix(length, keys)


def sorting_values(length: int, lanes: int) -> float:
    """A vector holds twice as many, and each block has one more round."""
    return 1.25 * _network(-(-length // 2)) * 2 * WORDS / lanes


def sorting(length: int, keys: DType, lanes: int) -> float:
    if length <= MOST_EXCHANGED:
        return 7 * len(exchanges(length)) * keys.bytes / 4 / lanes / Machine.instructions
    return _network(length) if takes_network(length, keys, lanes) else _radix(length, keys)
