"""Arithmetic beside a mask, for values whose NaN a later step can see. JAX has no strong zeros.

A zero stays strong where it can cancel nothing. Where the NaN is seen only after a reduction, scores are taken to be
finite unless a step such as a logarithm or a division makes them otherwise: no block could be skipped without that.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, constant, postorder
from lowering.ops import strong
from lowering.ops.contraction import relabelled
from lowering.ops.elementwise import widened

Plain = Callable[[Node, Node], Node]
FILL = 1000
"""The compiler may take a constant of this size for a mask."""
_TAME = (
    ops.ADD, ops.SUB, ops.MUL, ops.NEG, ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.SELECT, ops.TANH, ops.SIGMOID, ops.SIN,
    ops.COS, ops.ERF, ops.FLOOR, ops.CEIL, ops.ROUND, ops.STOP_GRADIENT, ops.FMA, ops.ATAN, ops.ATAN2,
)  # fmt: skip
"""These make finite numbers of finite ones."""


def _steps(x: Node) -> Iterator[Node]:
    """The floats on the way to it, back to the last reductions."""

    def operands(node: Node) -> Sequence[Node]:
        return () if isinstance(node.op, ops.Reduction) else node.args

    return postorder([x], operands, lambda node: node.dtype.is_float)


def _has_fill(x: Node) -> bool:
    fills = (constant(own) for node in _steps(x) if node.op is ops.SELECT for own in node.args[1:])
    return any(fills) or any(abs(constant(node) or 0) >= FILL for node in _steps(x))


def _has_zeros(x: Node) -> bool:
    """Strong ones, or the masked weights that become such."""
    weights = (node for node in _steps(x) if node.op in (ops.EXP, ops.EXP2))
    return strong.live(x) is not None or any(map(_has_fill, weights))


def _is_finite(x: Node, trusts_inputs: bool, allowed: float = 0) -> bool:
    """`allowed` is one more constant that it may hold."""

    def keeps_finite(node: Node) -> bool:
        if (number := constant(node)) is not None:
            return math.isfinite(number) or number == allowed
        if node.op is ops.SELECT or isinstance(node.op, ops.Movement):
            return True
        if node.op is ops.DIV:
            return trusts_inputs and bool(constant(node.args[1]) or not node.args[1].rank)
        is_function = isinstance(node.op, ops.Function)
        return trusts_inputs and (node.op in _TAME or not is_function)

    return all(map(keeps_finite, postorder([x], within=lambda node: node.dtype.is_float)))


def _is_data(x: Node) -> bool:
    """Whether it comes from arrays in memory, with no sum on the way as scores have."""
    steps = list(_steps(x))
    is_read = any(isinstance(node.op, ops.Load) and node.rank for node in steps)
    return is_read and not any(isinstance(node.op, ops.Reduction) for node in steps)


def _ordinary(x: Node) -> Node:
    """The same bits, in which nothing looks for a mask."""
    return ops.FMA(x, 1, -0.0)


def without_zeros(x: Node) -> Node:
    return _ordinary(x) if x.dtype.is_float and _has_zeros(x) else x


def _product(plain: Plain, a: Node, b: Node, is_direct: bool) -> Node:
    def beside(x: Node, other: Node) -> Node:
        return x if _is_finite(other, not is_direct and not _is_data(other)) else without_zeros(x)

    return plain(beside(a, b), beside(b, a))


def _quotient(plain: Plain, a: Node, b: Node, is_direct: bool) -> Node:
    """The weights of a row that sees nothing are as written. In any other, the visible ones show a bad divisor."""
    is_by_rows = strong.live(a) is None and elements(b.shape) < elements(a.shape)
    is_safe = abs(constant(b) or 0) > 0 or (is_by_rows and not is_direct)
    return plain(a if is_safe else without_zeros(a), b)


def _sum(plain: Plain, a: Node, b: Node, is_direct: bool) -> Node:
    def hides(addend: Node, other: Node) -> bool:
        is_mask = _has_fill(addend) and not any(isinstance(own.op, ops.Reduction) for own in _steps(addend))
        return is_mask and not _is_finite(other, not is_direct, -math.inf)

    return _ordinary(plain(a, b)) if hides(a, b) or hides(b, a) else plain(a, b)


KEEPING_NAN = {"add": _sum, "sub": _sum, "mul": _product, "div": _quotient}
"""For each primitive: from its plain rule, its operands, and whether its NaN is seen before a reduction."""


def with_hidden_nans(product: Node, operands: Sequence[tuple[Node, str]], out: str) -> Node:
    """A contraction of labelled operands, with a NaN wherever a mask kept it from a number that is not finite.

    No sum over such a number is finite in JAX, so one that is has left it out.
    """
    found = product
    for (operand, own), (other, _) in itertools.permutations(operands):
        if _has_zeros(other):
            is_bad = build.reduce(~is_finite(operand), ops.OR, (k for k, label in enumerate(own) if label not in out))
            is_lost = relabelled(is_bad, "".join(label for label in own if label in out), out) & is_finite(product)
            found = found + _ordinary(build.select(is_lost, build.const(math.nan, product.dtype), -0.0))
    return found


def is_finite(x: Node) -> Node:
    return ops.ABS(widened(x)) < math.inf
