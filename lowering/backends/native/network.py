"""The routine that sorts unsigned words by a bitonic network, a block of several vectors at a time.

An exchange pairs each place with that place xor a number, and puts the lesser word first. So blocks past the end can be
left out. The first exchange of a merge mirrors each run, and the others halve the distance.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lowering.backends.native.llvm import LlvmFunction, Register, constant, type_of
from lowering.backends.native.radix import ARRAY, element_at, unsettled
from lowering.schedule.cost.sorting import WORDS


def block_of(bits: int) -> int:
    """The words in a block."""
    return WORDS * WORDS * 64 // bits


def _halving(run: int) -> list[int]:
    return [run >> shift for shift in range(1, run.bit_length())]


def _exchanged(f: LlvmFunction, vectors: Sequence[Register], xor: int) -> list[Register]:
    lanes, found = vectors[0].lanes, list(vectors)
    far, near = divmod(xor, lanes)

    def turned(x: Register) -> Register:
        return f.shuffle(x, None, [k ^ near for k in range(lanes)]) if near else x

    for first in (k for k in range(len(vectors)) if k <= k ^ far):
        pair = vectors[first], turned(vectors[first ^ far])
        low, high = f.intrinsic("umin", *pair), f.intrinsic("umax", *pair)
        if far:
            found[first], found[first ^ far] = low, turned(high)
        else:
            found[first] = f.shuffle(low, high, [k + lanes * (k > k ^ near) for k in range(lanes)])
    return found


def _exchange_in(f: LlvmFunction, bits: int, blocks: Sequence[Register], xors: Sequence[int]) -> None:
    """Among the words of some blocks, as if those were neighbours."""
    word, lanes = f"i{bits}", block_of(bits) // WORDS
    kind = type_of(word, lanes)
    starts = [element_at(f, ARRAY, f"[{WORDS} x {kind}]", block) for block in blocks]
    places = [element_at(f, start, kind, constant(k)) for start in starts for k in range(WORDS)]
    vectors = [f.op(f"load {kind}, {place}, align 8", word, lanes) for place in places]
    for place, vector in zip(places, functools.reduce(functools.partial(_exchanged, f), xors, vectors)):
        f.line(f"store {vector}, {place}, align 8")


@functools.cache
def network_sort(bits: int) -> LlvmFunction:
    """The array has room for a block beyond its length."""
    f = LlvmFunction(f"internal void @network_sort_{bits}({ARRAY}, i64 %length) noinline")
    word, size, length = f"i{bits}", block_of(bits), Register("%length", "i64")
    f.line(f"store {constant(-1, word, size)}, {element_at(f, ARRAY, word, length)}, align 1")
    blocks = f.binary("udiv", f.binary("add", unsettled(f, length) if bits == 64 else length, size - 1), size)

    def each_block(body: Callable[[Register], None]) -> None:
        f.count(0, blocks, 1, [], lambda block, _: body(block))

    def between(xor: Register, mirrors: bool, block: Register) -> None:
        other = f.binary("xor", block, xor)
        with f.when(f.binary("and", f.binary("icmp slt", block, other), f.binary("icmp slt", other, blocks))):
            _exchange_in(f, bits, [block, other], [2 * size - 1 if mirrors else size])

    def halve(carried: list[Register]) -> list[Register]:
        each_block(functools.partial(between, carried[0], False))
        return [f.binary("lshr", carried[0], 1)]

    def merge(carried: list[Register]) -> list[Register]:
        """Of runs of so many blocks."""
        doubled = f.binary("shl", carried[0], 1)
        each_block(functools.partial(between, f.binary("sub", doubled, 1), True))
        f.repeat([f.binary("lshr", carried[0], 1)], lambda own: f.binary("icmp ne", own[0], 0), halve)
        each_block(lambda block: _exchange_in(f, bits, [block], _halving(size)))
        return [doubled]

    within = [xor for run in reversed(_halving(size)) for xor in (2 * run - 1, *_halving(run))]
    each_block(lambda block: _exchange_in(f, bits, [block], within))
    f.repeat([constant(1)], lambda own: f.binary("icmp slt", own[0], blocks), merge)
    f.line("ret void")
    return f
