"""The routine that sorts 64-bit words by their upper halves: a stable radix sort, from the lowest byte up."""

from __future__ import annotations

import functools

from lowering.backends.native.llvm import LlvmFunction, Register, constant
from lowering.machine import LINE

_DIGITS, _VALUES = 4, 256
ARRAY, _SPARE, _COUNTS = (Register(name, "ptr") for name in ("%words", "%spare", "%counts"))


def element_at(f: LlvmFunction, base: Register, element: str, place: Register) -> Register:
    return f.op(f"getelementptr {element}, {base}, {place}", "ptr")


def load_at(f: LlvmFunction, base: Register, element: str, place: Register) -> Register:
    return f.op(f"load {element}, {element_at(f, base, element, place)}", element)


def _counter(f: LlvmFunction, word: Register, digit: Register) -> Register:
    """The counters of one value of all digits lie side by side, so that one vector takes their running sums."""
    value = f.binary("and", f.binary("lshr", word, f.binary("add", f.binary("mul", digit, 8), 32)), _VALUES - 1)
    return element_at(f, element_at(f, _COUNTS, "i32", digit), f"[{_DIGITS} x i32]", value)


def _counted(f: LlvmFunction, counter: Register) -> Register:
    """Adds one, and gives what it held before."""
    before = f.op(f"load i32, {counter}", "i32")
    f.line(f"store {f.binary('add', before, 1)}, {counter}")
    return f.convert("zext", before, "i64")


def unsettled(f: LlvmFunction, length: Register) -> Register:
    """The length without the greatest keys at the end, which are in their places. Padding has such keys."""

    def is_settled(carried: list[Register]) -> Register:
        last = load_at(f, ARRAY, "i64", f.binary("sub", carried[0], 1))
        return f.binary("and", f.binary("icmp sgt", carried[0], 1), f.binary("icmp uge", last, -1 << 32))

    return f.repeat([length], is_settled, lambda carried: [f.binary("sub", carried[0], 1)])[0]


def _find_starts(f: LlvmFunction, length: Register) -> None:
    """Each counter becomes the number of words whose digit is less."""

    def tally(place: Register, _: list[Register]) -> None:
        word = load_at(f, ARRAY, "i64", place)
        for digit in range(_DIGITS):
            _counted(f, _counter(f, word, constant(digit)))

    def add_up(value: Register, carried: list[Register]) -> list[Register]:
        where = element_at(f, _COUNTS, carried[0].type, value)
        counts = f.op(f"load {carried[0].type}, {where}", "i32", _DIGITS)
        f.line(f"store {carried[0]}, {where}")
        return [f.binary("add", carried[0], counts)]

    size = constant(4 * _DIGITS * (_VALUES + 1))
    f.call("llvm.memset.p0.i64", [_COUNTS, constant(0, "i8"), size, constant(0, "i1")])
    f.count(0, length, 1, [], tally)
    f.count(0, _VALUES + 1, 1, [constant(0, "i32", _DIGITS)], add_up)


def _by_digit(f: LlvmFunction, length: Register, digit: Register, source: Register, target: Register) -> list[Register]:
    """Gives where the words are afterwards, and the other array. They stay if all have the same digit."""

    def move(place: Register, _: list[Register]) -> None:
        word = load_at(f, source, "i64", place)
        where = element_at(f, target, "i64", _counted(f, _counter(f, word, digit)))
        f.line(f"store {word}, {where}")
        # No processor follows so many streams by itself.
        hints = (constant(number, "i32") for number in (0, 3, 1))
        f.call("llvm.prefetch.p0", [element_at(f, where, "i8", constant(LINE)), *hints])

    def moved() -> list[Register]:
        f.count(0, length, 1, [], move)
        return [target, source]

    first = _counter(f, load_at(f, source, "i64", constant(0)), digit)
    start, end = (load_at(f, first, "i32", constant(k)) for k in (0, _DIGITS))
    alike = f.convert("zext", f.binary("sub", end, start), "i64")
    return f.branch(f.binary("icmp eq", alike, length), lambda: [source, target], moved)


@functools.cache
def radix_sort() -> LlvmFunction:
    """In place. The spare array has room for as many words, and there is at least one."""
    f = LlvmFunction(f"internal void @radix_sort({ARRAY}, {_SPARE}, i64 %length) noinline")
    f.line(f"{_COUNTS.text} = alloca [{_DIGITS * (_VALUES + 1)} x i32], align {LINE}")
    length, arrays = unsettled(f, Register("%length", "i64")), [ARRAY, _SPARE]
    _find_starts(f, length)
    for digit in range(_DIGITS):
        arrays = _by_digit(f, length, constant(digit), *arrays)
    with f.when(f.binary("icmp ne", arrays[0], ARRAY)):
        f.call("llvm.memcpy.p0.p0.i64", [ARRAY, _SPARE, f.binary("mul", length, 8), constant(0, "i1")])
    f.line("ret void")
    return f
