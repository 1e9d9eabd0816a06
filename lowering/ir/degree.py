"""How a value moves when a fold's frame moves by d: the algebra behind re-basing."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from lowering.ir.nodes import Node, constant, is_factor


@dataclass(frozen=True)
class Degree:
    """The value becomes `value + shift * d`, or `value * exp(scale * d)`. At most one of the two is not zero."""

    shift: float = 0.0
    scale: float = 0.0

    def matches(self, other: Degree) -> bool:
        # Constants such as log2(e) arrive rounded to f32.
        return math.isclose(self.shift, other.shift, rel_tol=1e-6, abs_tol=1e-12) and math.isclose(
            self.scale, other.scale, rel_tol=1e-6, abs_tol=1e-12
        )


STILL = Degree()
DegreeRule = Callable[..., Degree | None]
"""From a node, and the degrees of its arguments."""


def _total(node: Node, a: float, b: float = 0) -> float:
    """What is left within the rounding of the node's constants is nothing."""
    return 0.0 if math.isclose(a, -b, rel_tol=1e-14 if node.dtype.bits == 64 else 1e-6) else a + b


def _absorbs(operand: Node, degree: Degree) -> bool:
    """Whether a constant is its own image: 0 under any scale, an infinity under any shift."""
    value = constant(operand)
    return value is not None and (value == 0 if degree.scale else math.isinf(value))


def common(node: Node, *degrees: Degree) -> Degree | None:
    """For ops that commute with a shift or a scale of all their operands."""
    moving = next((degree for degree in degrees if degree != STILL), STILL)
    operands = node.args[-len(degrees) :]
    alike = all(degree.matches(moving) or _absorbs(operand, moving) for operand, degree in zip(operands, degrees))
    return moving if alike else None


def compared(node: Node, a: Degree, b: Degree) -> Degree | None:
    return None if common(node, a, b) is None else STILL


def summed(node: Node, *degrees: Degree) -> Degree | None:
    """For a sum, a difference or a negation, whose `coefficients` are the signs."""
    if any(degree.scale for degree in degrees):
        return common(node, *degrees)
    signs = node.op.coefficients(node) or ()
    return Degree(shift=_total(node, *(sign * degree.shift for sign, degree in zip(signs, degrees, strict=True))))


def multiplied(node: Node, a: Degree, b: Degree) -> Degree | None:
    if not (a.shift or b.shift):
        return Degree(scale=_total(node, a.scale, b.scale))
    left, right = map(constant, node.args[:2])
    if is_factor(right):
        return Degree(shift=a.shift * right)
    return Degree(shift=b.shift * left) if is_factor(left) else None


def divided(node: Node, a: Degree, b: Degree) -> Degree | None:
    if not (a.shift or b.shift):
        return Degree(scale=_total(node, a.scale, -b.scale))
    divisor = constant(node.args[1])
    return Degree(shift=a.shift / divisor) if is_factor(divisor) else None


def exponential(base: float) -> DegreeRule:
    return lambda node, a: None if a.scale else Degree(scale=a.shift * math.log(base))


def logarithm(base: float) -> DegreeRule:
    return lambda node, a: None if a.shift else Degree(shift=a.scale / math.log(base))


def power(exponent: float) -> DegreeRule:
    return lambda node, a: None if a.shift else Degree(scale=a.scale * exponent)
