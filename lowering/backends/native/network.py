"""The routine that sorts 64-bit words by a bitonic network, a block of several vectors at a time.

An exchange pairs each place with that place xor a number, and puts the lesser word first. So blocks past the end can be
left out. The first exchange of a merge mirrors each run, and the others halve the distance.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.backends.native.radix import ARRAY, element_at, unsettled
from lowering.schedule.cost.sorting import WORDS

BLOCK = WORDS * WORDS


def _halving(run: int) -> list[int]:
    return [run >> shift for shift in range(1, run.bit_length())]


def _exchanged(f: LlvmFunction, vectors: Sequence[Register], xor: int) -> list[Register]:
    far, near = divmod(xor, WORDS)
    found = list(vectors)

    def turned(x: Register) -> Register:
        return f.shuffle(x, None, [k ^ near for k in range(WORDS)]) if near else x

    for first in (k for k in range(len(vectors)) if k <= k ^ far):
        pair = vectors[first], turned(vectors[first ^ far])
        low, high = f.intrinsic("umin", *pair), f.intrinsic("umax", *pair)
        if far:
            found[first], found[first ^ far] = low, turned(high)
        else:
            found[first] = f.shuffle(low, high, [k + WORDS * (k > k ^ near) for k in range(WORDS)])
    return found


def _exchange_in(f: LlvmFunction, blocks: Sequence[Register], xors: Sequence[int]) -> None:
    """Among the words of some blocks, as if those were neighbours."""
    kind = constant(0, "i64", WORDS).type
    starts = [element_at(f, ARRAY, f"[{BLOCK} x i64]", block) for block in blocks]
    places = [element_at(f, start, kind, constant(k)) for start in starts for k in range(WORDS)]
    vectors = [f.op(f"load {kind}, {place}, align 8", "i64", WORDS) for place in places]
    for place, vector in zip(places, functools.reduce(functools.partial(_exchanged, f), xors, vectors)):
        f.line(f"store {vector}, {place}, align 8")


@functools.cache
def network_sort() -> LlvmFunction:
    """The array has room for a block beyond its length."""
    f, length = LlvmFunction(f"internal void @network_sort({ARRAY}, i64 %length) noinline"), Register("%length", "i64")
    f.line(f"store {constant(-1, 'i64', BLOCK)}, {element_at(f, ARRAY, 'i64', length)}, align 8")
    blocks = f.binary("udiv", f.binary("add", unsettled(f, length), BLOCK - 1), BLOCK)

    def each_block(body: Callable[[Register], None]) -> None:
        f.count(0, blocks, 1, [], lambda block, _: body(block))

    def between(xor: Register, mirrors: bool, block: Register) -> None:
        other = f.binary("xor", block, xor)
        with f.when(f.binary("and", f.binary("icmp slt", block, other), f.binary("icmp slt", other, blocks))):
            _exchange_in(f, [block, other], [2 * BLOCK - 1 if mirrors else BLOCK])

    def halve(carried: list[Register]) -> list[Register]:
        each_block(functools.partial(between, carried[0], False))
        return [f.binary("lshr", carried[0], 1)]

    def merge(carried: list[Register]) -> list[Register]:
        """Of runs of so many blocks."""
        doubled = f.binary("shl", carried[0], 1)
        each_block(functools.partial(between, f.binary("sub", doubled, 1), True))
        f.repeat([f.binary("lshr", carried[0], 1)], lambda own: f.binary("icmp ne", own[0], 0), halve)
        each_block(lambda block: _exchange_in(f, [block], _halving(BLOCK)))
        return [doubled]

    within = [xor for run in reversed(_halving(BLOCK)) for xor in (2 * run - 1, *_halving(run))]
    each_block(lambda block: _exchange_in(f, [block], within))
    f.repeat([constant(1)], lambda own: f.binary("icmp slt", own[0], blocks), merge)
    f.line("ret void")
    return f
