"""The type in which the matrix unit takes a contraction's operands."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import ops
from lowering.analysis.exponents import TrueMasks, relatives
from lowering.analysis.predicates import conditions
from lowering.ir.nodes import Node, constant
from lowering.ir.types import BF16, F16, F32, DType


def _size(x: Node, known: TrueMasks) -> float | None:
    """The constant by which a weight has been scaled. None if it is no weight."""
    if (number := constant(x)) is not None:
        return 1 if number in (-1, 0, 1) else None
    match x.op:
        case ops.SELECT:
            sizes = _size(x.args[1], known | conditions(x.args[0])), _size(x.args[2], known)
            return None if sizes[0] is None or sizes[1] is None else min(sizes[0], sizes[1])
        case ops.View() | ops.Broadcast():
            return _size(x.args[0], frozenset())
        case ops.SUB:
            is_flag = [arg.op is ops.SELECT and {*map(constant, arg.args[1:])} <= {0, 1} for arg in x.args]
            return 1 if all(is_flag) else None
        case ops.MUL if 0 < (factor := constant(x.args[1]) or 0) <= 1:
            return (size := _size(x.args[0], known)) and size * factor
    return 1 if any(not own.logarithms and not own.is_rounded for own in relatives(x, known)) else None


def is_weight(x: Node) -> bool:
    """Whether a value is at most 1 in magnitude, as a flag or an exponential relative to its maximum is."""
    return _size(x, frozenset()) is not None


def fits_f16(x: Node) -> bool:
    """Whether it is a weight that nothing has scaled down, so that f16 has its range."""
    return _size(x, frozenset()) == 1


def is_cleared(select: Node) -> bool:
    """Whether it zeroes only what a masked load has. The load can then go straight to the matrix unit."""
    mask, x, fill = select.args
    is_zero = repr(constant(fill)) in ("0", "0.0")
    is_masked_load = isinstance(x.op, ops.Load) and conditions(mask) <= conditions(x.args[0])
    return is_zero and is_masked_load and x.shape == select.shape


def narrowest(x: Node) -> DType:
    """The narrowest type that is known to hold a value exactly."""
    if isinstance(x.op, ops.View | ops.Broadcast) or (isinstance(x.op, ops.Cast) and x.dtype is F32):
        return narrowest(x.args[0])
    if x.op is ops.SELECT and constant(x.args[2]) == 0:
        return narrowest(x.args[1])
    return x.dtype


def may_be_huge(x: Node) -> bool:
    """Whether a long sum of its elements could overflow."""
    dtype, number = narrowest(x), constant(x)
    return (dtype is BF16 or (dtype.is_float and not dtype.is_narrow)) and not (number and 1 / 256 < abs(number) < 256)


def operand_type(node: Node, halves: Sequence[DType], exact: bool) -> tuple[DType, bool] | None:
    """One of `halves` or f32, and whether it holds both operands. None if the matrix unit has no such type."""
    kinds = [narrowest(arg) for arg in node.args[:2]]
    if not node.dtype.is_float:
        # Products of bytes are exact in bf16, and so are their sums in f32 while they are few.
        return (BF16, True) if all(arg.dtype.bits == 8 for arg in node.args[:2]) else None
    if node.dtype.bits == 64:
        return None
    for half in halves:
        fits = [kind is half or (kind.is_integer and kind.bits == 8) for kind in kinds]
        if all(fits):
            return half, True
        if any(fits) and not exact and half in kinds and (half is not F16 or fits_f16(node.args[fits[0]])):
            return half, False
    return F32, exact
