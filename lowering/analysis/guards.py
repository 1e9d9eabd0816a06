"""Proving an index in bounds from the conditions and the loops around it, where its interval alone does not show it."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node
from lowering.ir.types import U64, Dim
from lowering.simplify.linear import Linear, coordinate_axis, linear

_MOST_FACTS = 3
"""That one proof adds up."""


def implied(condition: Node, holds: bool = True) -> list[Linear]:
    """Forms that are not negative wherever a condition has the value `holds`."""
    op, args = condition.op, condition.args
    if op is ops.NOT or isinstance(op, ops.Broadcast):
        return implied(args[0], holds != (op is ops.NOT))
    if op is (ops.AND if holds else ops.OR):
        return [fact for arg in args for fact in implied(arg, holds)]
    if isinstance(op, ops.View):
        return [linear(build.view(x, op.dims) if (x := fact.node()).rank else x) for fact in implied(args[0], holds)]
    if op in (ops.LT, ops.LE) and args[0].dtype.is_integer and args[0].dtype is not U64:
        slack = linear(args[1]) - linear(args[0]) - Linear(int(op is ops.LT))
        return [slack if holds else Linear(-1) - slack]
    return []


def _is_not_negative(form: Linear, facts: Sequence[Linear], depth: int = _MOST_FACTS) -> bool:
    if form.bounds[0] >= 0:
        return True
    useful = (fact for fact in facts if any(k * form.terms.get(atom, 0) > 0 for atom, k in fact.terms.items()))
    return depth > 0 and any(_is_not_negative(form - fact, facts, depth - 1) for fact in useful)


def is_inside(index: Node, length: Dim, facts: Sequence[Linear]) -> bool:
    """Whether every element is from 0 to `length - 1`, where none of the `facts` is negative."""

    def room(n: Dim, form: Linear) -> Linear:
        return linear(build.index(n)) - form - Linear(1)

    form = linear(index)
    coordinates = ((atom, coordinate_axis(atom)) for atom in form.terms)
    facts = [*facts, *(room(atom.shape[axis], linear(atom)) for atom, axis in coordinates if axis is not None)]
    return _is_not_negative(form, facts) and _is_not_negative(room(length, form), facts)
