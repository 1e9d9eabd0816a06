"""Indices that are affine only in pieces, as `(i + 1) % n`, `minimum(i + 1, n - 1)`, `i ^ 1` and `i // 2` are."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowering import ops
from lowering.ir.intervals import bounds, upper
from lowering.ir.nodes import Node, cached, constant, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.simplify.linear import Linear, coordinate_axis, linear
from lowering.thresholds import NEAR, SMALL_COPIES


def moving(form: Linear, axis: int) -> Linear:
    """The terms that change along an axis."""
    return form.split(lambda atom: axis in varying(atom.shape))[0]


def _unviewed(atom: Node, axis: int) -> tuple[Node, int]:
    inner = atom.op.dims[axis] if isinstance(atom.op, ops.View) else None
    return (atom, axis) if inner is None else (atom.args[0], inner)


def _operands(atom: Node, axis: int) -> list[Node]:
    return [arg for arg in atom.args if axis in varying(arg.shape)]


@cached
def is_computed(atom: Node) -> bool:
    """Whether integer arithmetic makes it of coordinates and scalars."""
    is_arithmetic = isinstance(atom.op, ops.Elementwise | ops.View | ops.Broadcast | ops.Span)
    return not atom.rank or (is_arithmetic and not atom.dtype.is_float and all(map(is_computed, atom.args)))


def stays_near(form: Linear, axis: int) -> bool:
    """Whether neighbours along an axis mostly have neighbouring values. It is a guess, for costs."""

    def is_near(atom: Node) -> bool:
        x, own = _unviewed(atom, axis)
        parts = _operands(x, own)
        if x.op is ops.SELECT:
            parts = [part for part in parts if part is not x.args[0]]
        elif x.op in (ops.XOR, ops.FLOORDIV):
            parts = parts if any(constant(arg) is not None for arg in x.args) else []
        elif x.op not in (ops.MOD, ops.MINIMUM, ops.MAXIMUM, ops.ABS):
            return coordinate_axis(atom) is not None
        return bool(parts) and is_computed(x) and all(stays_near(linear(part), own) for part in parts)

    terms = moving(form, axis).terms
    return bool(terms) and all(abs(factor) <= NEAR and is_near(atom) for atom, factor in terms.items())


def rises_by_at_most_one(form: Linear, axis: int, may_fall: bool = True) -> bool:
    """From each element to the next. So where the ends of a run are as far apart as in a slice, it is one."""
    terms = moving(form, axis).terms
    if list(terms.values()) != [1]:
        return False
    if coordinate_axis(atom := next(iter(terms))) is not None:
        return True
    x, axis = _unviewed(atom, axis)
    parts = _operands(x, axis)
    is_wrapped = may_fall and x.op is ops.MOD and parts == [x.args[0]]
    is_clamped = x.op in (ops.MINIMUM, ops.MAXIMUM) and len(parts) == 1
    return x.dtype is INDEX and (is_wrapped or is_clamped) and rises_by_at_most_one(linear(parts[0]), axis, False)


def turn(low: Node, high: Node, is_strict: bool = False) -> int | None:
    """The first position at which `low <= high`, or `low < high`, changes, if one side is a coordinate."""
    slack = linear(high) - linear(low) - Linear(int(is_strict))
    slopes = [factor for atom, factor in slack.terms.items() if coordinate_axis(atom) is not None]
    if len(slack.terms) != 1 or slopes not in ([1], [-1]):
        return None
    return -slack.offset if slopes == [1] else slack.offset + 1


@cached
def cases(x: Node) -> Any:
    """A vector's or a scalar's values, in a row for each value of the one counter that it may depend on.

    None if data decides, or they are too many.
    """
    length, *others = [own for own in x.shape if own != 1] or [1]
    if others or not isinstance(length, int) or len(x.free) > 1:
        return None
    found: dict[Node, Any] = {}
    for node in postorder([x]):
        args = [found[arg] for arg in node.args]
        if isinstance(node.op, ops.Param) and node.dtype is INDEX and not node.rank:
            low, high = bounds(node)
            if (high - low + 1) * length > NEAR * SMALL_COPIES:
                return None
            found[node] = np.arange(low, high + 1)[:, None]
        elif node.dtype.is_float or len(varying(node.shape)) > 1:
            return None
        elif isinstance(node.op, ops.Const):
            found[node] = np.asarray(node.op.value, node.dtype.numpy)
        elif isinstance(node.op, ops.Span):
            found[node] = args[0] + np.arange(upper(node.shape[0]))
        elif isinstance(node.op, ops.View | ops.Broadcast):
            found[node] = args[0]
        elif isinstance(node.op, ops.Elementwise):
            with np.errstate(all="ignore"):
                found[node] = np.asarray(node.op.evaluate(np, *args)).astype(node.dtype.numpy)
        else:
            return None
    return found[x] + np.zeros((1, length), np.int64)


def table(form: Linear, axis: int) -> Any:
    """What the terms that change along an axis add up to, with a row for each case. None if that is not known."""
    terms = moving(form, axis).terms
    if not terms or len(frozenset[Node]().union(*(atom.free for atom in terms))) > 1:
        return None
    parts = [cases(atom) for atom in terms]
    return None if any(x is None for x in parts) else sum(x * factor for x, factor in zip(parts, terms.values()))
