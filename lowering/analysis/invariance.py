"""Whether a program's results stay the same when a fold's reference point moves. Then its cotangent is zero.

Where the reference point is infinite or a constant, no input moves it, so those rows are left aside. In the others
some element attains it: the *winner*. An author's guard for empty rows is dropped only if the winner disproves it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.exponents import Regular, holds, relatives
from lowering.analysis.frames import HUGE, Additive, ReferencePoint, unguarded
from lowering.analysis.motion import AT_REST, motions, shifted
from lowering.analysis.predicates import conditions
from lowering.ir.nodes import Node, constant
from lowering.ops import control
from lowering.ops.movement import unviewed
from lowering.ops.reductions import reduces_by


class _Winner:
    """What is known at the element that attains a maximum or a minimum, if that element is no constant."""

    def __init__(self, extreme: Node) -> None:
        self.extreme, (value,), self.masks = extreme, extreme.args, frozenset[Node]()
        self.axes = extreme.op_as(ops.Reduce).axes
        while value.op is ops.SELECT and constant(value.args[2]) is not None:
            self.masks |= conditions(value.args[0])
            value = value.args[1]

    def is_among(self, reduction: Node, combine: ops.Function) -> bool:
        """Whether a reduction runs over the same elements."""
        if reduction.op != ops.Reduce(combine, self.axes):
            return False
        return reduction.args[0].shape == self.extreme.args[0].shape

    def adds_one(self, total: Node) -> bool:
        """Whether a sum of exponentials has the term exp(0), and so is at least 1."""
        if not self.is_among(total, ops.ADD):
            return False
        term = total.args[0]
        while term.op is ops.SELECT and holds(term.args[0], self.masks) and constant(term.args[2]) == 0:
            term = term.args[1]
        found = relatives(term, self.masks, HUGE)
        return any(own.extreme is self.extreme and not own.is_less and not own.logarithms for own in found)


class _NotEmpty(Regular):
    """Assumes that the reference point is finite, and that each of the `totals` is at least 1."""

    def __init__(self, flags: dict[Node, Node], reference: Node, totals: Sequence[Node]) -> None:
        super().__init__(flags, [reference], far=math.inf)
        self.totals = totals

    def is_below(self, number: float, value: Node) -> bool | None:
        is_total = unviewed(value) in self.totals
        return (is_total and number < 1) or super().is_below(number, value)


def _guarantees(fold: Node, proof: Additive, reference: ReferencePoint) -> tuple[list[int], list[int]]:
    """Where some input moves the reference point: the fields that are at least 1, and those that are true."""
    (summarize, combine), sides = fold.regions, control.carried(fold)
    extreme = unguarded(summarize.results[reference.field])
    if not reduces_by(extreme, ops.MAXIMUM, ops.MINIMUM):
        return [], []
    winner = _Winner(extreme)
    rescaled_by_others = {
        k for other in proof.references if other is not reference for k in other.payload if other.payload[k] != AT_REST
    }
    totals = [k for k in proof.payload if k not in rescaled_by_others and winner.adds_one(summarize.results[k])]
    not_empty = _NotEmpty({}, extreme, [summarize.results[k] for k in totals])

    def is_true(k: int) -> bool:
        flag, joined = summarize.results[k], combine.results[k]
        is_passed = winner.is_among(flag, ops.OR) and holds(flag.args[0], winner.masks)
        is_set = is_passed or constant(not_empty(flag)) is True
        return is_set and joined.op is ops.OR and set(joined.args) == set(sides[k])

    return totals, list(filter(is_true, proof.regular))


def is_invariant(fold: Node, proof: Additive, reference: ReferencePoint, consumers: Sequence[Node]) -> bool:
    results, (totals, flags) = build.results(fold), _guarantees(fold, proof, reference)
    known = {results[k]: build.full(results[k].type, True) for k in flags}
    moving = {results[k]: motion for k, motion in reference.payload.items()}
    moving[results[reference.field]] = shifted(results[reference.field])
    regular = _NotEmpty(known, results[reference.field], [results[k] for k in totals]).all(consumers)
    return all(motion == AT_REST for motion in motions(regular, moving, slightly=True))
