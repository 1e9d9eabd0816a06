"""Interval rules, written once for two algebras: Python numbers, and nodes that compute the bounds at run time.

A boolean's interval is (must, may).
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from lowering.ir.nodes import Node, cached

Interval: TypeAlias = tuple[Any, Any]


class Algebra(NamedTuple):
    least: Callable[[Any, Any], Any]
    greatest: Callable[[Any, Any], Any]
    choose: Callable[[Any, Any, Any], Any]
    negate: Callable[[Any], Any]
    number: Callable[[Interval], int | None]
    """The interval's only value, if that is known at compile time."""


NUMBERS = Algebra(
    min, max, lambda flag, a, b: a if flag else b, operator.not_, lambda ends: ends[0] if ends[0] == ends[1] else None
)


def product(m: Algebra, a: Interval, b: Interval) -> Interval:
    corners = [x * y for x in a for y in b]
    return functools.reduce(m.least, corners), functools.reduce(m.greatest, corners)


def quotient(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    divisor = m.number(b)
    if not divisor:
        size = m.greatest(-a[0], a[1])
        return (-size, size) if m is NUMBERS else None
    return (a[0] // divisor, a[1] // divisor)[:: 1 if divisor > 0 else -1]


def remainder(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    period = m.number(b)
    if period is None or period <= 0:
        return (min(b[0] + 1, 0), max(b[1] - 1, 0)) if m is NUMBERS else None
    one_period = a[1] // period <= a[0] // period
    return m.choose(one_period, a[0] % period, 0), m.choose(one_period, a[1] % period, period - 1)


def shifted_right(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    bits = m.number(b)
    return (a[0] // (1 << bits), a[1] // (1 << bits)) if bits is not None and 0 <= bits < 62 else None


def shifted_left(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    bits = m.number(b)
    return (a[0] * (1 << bits), a[1] * (1 << bits)) if bits is not None and 0 <= bits < 62 else None


def _is_boolean(interval: Interval) -> bool:
    return isinstance(interval[0], bool) or (isinstance(interval[0], Node) and interval[0].dtype.kind == "bool")


def conjunction(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    if _is_boolean(a):
        return a[0] & b[0], a[1] & b[1]
    tops = [high for low, high in (a, b) if m is NUMBERS and low >= 0]
    return (0, min(tops)) if tops else None


def disjunction(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    return (a[0] | b[0], a[1] | b[1]) if _is_boolean(a) else difference(m, a, b)


def difference(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    if _is_boolean(a):
        must = (a[0] & m.negate(b[1])) | (b[0] & m.negate(a[1]))
        return must, (a[1] & m.negate(b[0])) | (b[1] & m.negate(a[0]))
    if m is NUMBERS and min(a[0], b[0]) >= 0:
        return 0, (1 << max(a[1], b[1]).bit_length()) - 1
    return None


def complement(m: Algebra, a: Interval) -> Interval:
    return (m.negate(a[1]), m.negate(a[0])) if _is_boolean(a) else (-1 - a[1], -1 - a[0])


def equality(m: Algebra, a: Interval, b: Interval) -> Interval | None:
    if _is_boolean(a):
        unequal = difference(m, a, b)
        return unequal and complement(m, unequal)
    return (a[1] <= b[0]) & (b[1] <= a[0]), (a[0] <= b[1]) & (b[0] <= a[1])


def choice(m: Algebra, condition: Interval, a: Interval, b: Interval) -> Interval:
    must, may = condition
    low, high = (a[0] & b[0], a[1] | b[1]) if _is_boolean(a) else (m.least(a[0], b[0]), m.greatest(a[1], b[1]))
    return m.choose(must, a[0], m.choose(may, low, b[0])), m.choose(must, a[1], m.choose(may, high, b[1]))


def magnitude(m: Algebra, a: Interval) -> Interval:
    return m.greatest(m.greatest(a[0], -a[1]), 0), m.greatest(-a[0], a[1])


@cached
def unwrapped(node: Node) -> Interval | None:
    """Bounds of an integer or boolean node in exact arithmetic, before its type wraps them; None if unknown."""
    return node.op.bounds(node)


def is_exact(node: Node) -> bool:
    """Whether an integer op provably does not wrap."""
    exact, (least, greatest) = unwrapped(node), node.dtype.limits
    return exact is not None and least <= exact[0] and exact[1] <= greatest


@cached
def bounds(node: Node) -> Interval:
    """The least and greatest value that any element can have."""
    exact = None if node.dtype.is_float else unwrapped(node)
    return exact if exact is not None and is_exact(node) else node.dtype.limits


def lower(length: int | Node) -> int:
    return length if isinstance(length, int) else bounds(length)[0]


def upper(length: int | Node) -> int:
    return length if isinstance(length, int) else bounds(length)[1]


def fits_32_bits(node: Node) -> bool:
    low, high = bounds(node)
    return low >= -(1 << 31) and high < 1 << 31
