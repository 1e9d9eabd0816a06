"""The type in which the matrix unit takes a contraction's operands."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import ops
from lowering.analysis.predicates import conditions
from lowering.ir.nodes import Node, constant
from lowering.ir.shapes import varying
from lowering.ir.types import BF16, F16, F32, DType

Known = frozenset[Node]
"""Masks that are true at the element in question."""


def _holds(mask: Node, known: Known) -> bool:
    def is_known(part: Node) -> bool:
        return part in known or (part.op is ops.SELECT and _holds(part.args[0], known) and _holds(part.args[1], known))

    return all(map(is_known, conditions(mask)))


def _chosen(x: Node, known: Known) -> Node:
    while x.op is ops.SELECT and _holds(x.args[0], known):
        x = x.args[1]
    return x


def _lines_up(reduction: Node, axes: Sequence[int | None]) -> bool:
    kept = [k for k in range(reduction.args[0].rank) if k not in reduction.op_as(ops.Reduce).axes]
    return all(kept[k] == axes[k] for k in varying(reduction.shape))


def _inner(view: Node, axes: Sequence[int | None]) -> list[int | None]:
    dims = view.op_as(ops.View).dims
    return [axes[dims.index(k)] if k in dims else None for k in range(view.args[0].rank)]


def _somewhere(flag: Node, axes: Sequence[int | None], known: Known) -> bool:
    if isinstance(flag.op, ops.View):
        return _somewhere(flag.args[0], _inner(flag, axes), known)
    if flag.op is ops.OR:
        return any(_somewhere(arg, axes, known) for arg in flag.args)
    is_any = isinstance(flag.op, ops.Reduce) and flag.op.combine is ops.OR
    return is_any and _lines_up(flag, axes) and _holds(flag.args[0], known)


def _dominates(top: Node, axes: Sequence[int | None], x: Node, known: Known) -> bool:
    """Whether `top`, whose dimensions lie along `axes` of `x`, is at least `x`, in rows whose maximum is finite."""
    match top.op:
        case ops.View():
            return _dominates(top.args[0], _inner(top, axes), x, known)
        case ops.Reduce():
            return top.op.combine is ops.MAXIMUM and _lines_up(top, axes) and _chosen(top.args[0], known) is x
        case ops.MAXIMUM:
            return any(_dominates(arg, axes, x, known) for arg in top.args)
        case ops.SELECT:
            condition, taken, otherwise = top.args
            if condition.op is ops.EQ and any(abs(constant(arg) or 0) == float("inf") for arg in condition.args):
                tested = {arg.args[0] if arg.op is ops.ABS else arg for arg in condition.args}
                if otherwise in tested:
                    return _dominates(otherwise, axes, x, known)
            arms = [taken] if _somewhere(condition, axes, known) else [taken, otherwise]
            return all(_dominates(arm, axes, x, known) for arm in arms)
    return False


def is_weight(x: Node, known: Known = frozenset()) -> bool:
    """Whether a value is a small whole number, or an exponential relative to its maximum: f16 has its range."""
    if (number := constant(x)) is not None:
        return number in (-1, 0, 1)
    match x.op:
        case ops.SELECT:
            return is_weight(x.args[1], known | conditions(x.args[0])) and is_weight(x.args[2], known)
        case ops.View() | ops.Broadcast():
            return is_weight(x.args[0])
        case ops.SUB:
            return all(
                arg.op is ops.SELECT and None not in map(constant, arg.args[1:]) and is_weight(arg) for arg in x.args
            )
        case ops.EXP | ops.EXP2 if x.args[0].op is ops.SUB:
            exponent, top = x.args[0].args
            return _dominates(top, range(top.rank), _chosen(exponent, known), known)
    return False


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
        if any(fits) and not exact and half in kinds and (half is not F16 or is_weight(node.args[fits[0]])):
            return half, False
    return F32, exact
