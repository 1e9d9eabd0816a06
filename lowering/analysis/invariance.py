"""Whether a program's results stay the same when a fold's reference point moves. Then its cotangent is zero.

Where the reference point is infinite or a constant, no input moves it, so those rows are left aside. In the others
some element attains it: the *winner*. An author's guard for empty rows is dropped only if the winner disproves it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.frames import Additive, Reference, Regular, degrees, unguarded
from lowering.analysis.predicates import conjuncts
from lowering.ir.degree import STILL, Degree
from lowering.ir.nodes import Node, constant
from lowering.ops import control


class _Winner:
    """What is known at the element that attains a maximum or a minimum, if that element is no constant."""

    def __init__(self, extreme: Node) -> None:
        self.extreme, (self.value,), self.masks = extreme, extreme.args, set[Node]()
        self.axes = extreme.op_as(ops.Reduce).axes
        while self.value.op is ops.SELECT and constant(self.value.args[2]) is not None:
            self.masks.update(conjuncts(self.value.args[0]))
            self.value = self.value.args[1]

    def passes(self, mask: Node) -> bool:
        return self.masks.issuperset(conjuncts(mask))

    def chosen(self, node: Node) -> Node:
        while node.op is ops.SELECT and self.passes(node.args[0]):
            node = node.args[1]
        return node

    def is_among(self, reduction: Node, combine: ops.Function) -> bool:
        """Whether a reduction runs over the same elements."""
        if reduction.op != ops.Reduce(combine, self.axes):
            return False
        return reduction.args[0].shape == self.extreme.args[0].shape

    def is_extreme(self, node: Node) -> bool:
        """Whether a value is the extreme, laid along the axes that it came from."""
        axes, whole = self.axes, self.extreme.args[0].shape
        fits = not node.rank or node.shape == tuple(1 if k in axes else length for k, length in enumerate(whole))
        while isinstance((node := unguarded(node)).op, ops.View):
            order = [k for k, length in zip(node.op.dims, node.shape) if k is not None and length != 1]
            node, fits = node.args[0], fits and order == sorted(order)
        return fits and node is self.extreme

    def equates(self, a: Node, b: Node) -> bool:
        a, b = self.chosen(a), self.chosen(b)
        if a is b or (a is self.value and self.is_extreme(b)) or (b is self.value and self.is_extreme(a)):
            return True
        return a.op == b.op and a.op in (ops.MUL, ops.DIV, ops.NEG) and all(map(self.equates, a.args, b.args))

    def is_zero(self, node: Node) -> bool:
        node = self.chosen(node)
        if node.op is ops.SUB:
            return self.equates(*node.args)
        return node.op in (ops.MUL, ops.DIV, ops.NEG) and any(map(self.is_zero, node.args[: 1 + (node.op is ops.MUL)]))

    def adds_one(self, total: Node) -> bool:
        """Whether a sum of exponentials has the term exp(0), and so is at least 1."""
        if not self.is_among(total, ops.ADD):
            return False
        term = total.args[0]
        while term.op is ops.SELECT and self.passes(term.args[0]) and constant(term.args[2]) == 0:
            term = term.args[1]
        return term.op in (ops.EXP, ops.EXP2) and self.is_zero(term.args[0])


class _NotEmpty(Regular):
    """Assumes that the reference point is finite, and that each of the `totals` is at least 1."""

    def __init__(self, flags: dict[Node, Node], reference: Node, totals: Sequence[Node]) -> None:
        super().__init__(flags, [reference], far=math.inf)
        self.totals = totals

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        for side in (0, 1) if new.op in (ops.LT, ops.LE, ops.EQ, ops.MAXIMUM) else ():
            floor, other = constant(new.args[side]), new.args[1 - side]
            if (
                floor is not None
                and floor < 1
                and (other.args[0] if isinstance(other.op, ops.View) else other) in self.totals
            ):
                if new.op is ops.MAXIMUM:
                    return build.broadcast(other, new.shape)
                return build.full(new.type, new.op is not ops.EQ and side == 0)
        return new


def _guarantees(fold: Node, proof: Additive, reference: Reference) -> tuple[list[int], list[int]]:
    """Where some input moves the reference point: the fields that are at least 1, and those that are true."""
    (summarize, combine), sides = fold.regions, control.carried(fold)
    extreme = unguarded(summarize.results[reference.field])
    if not isinstance(extreme.op, ops.Reduce) or extreme.op.combine not in (ops.MAXIMUM, ops.MINIMUM):
        return [], []
    winner = _Winner(extreme)
    rescaled_by_others = {
        k for other in proof.references if other is not reference for k, c in other.scales.items() if c
    }
    totals = [k for k in proof.payload if k not in rescaled_by_others and winner.adds_one(summarize.results[k])]
    not_empty = _NotEmpty({}, extreme, [summarize.results[k] for k in totals])

    def is_true(k: int) -> bool:
        flag, joined = summarize.results[k], combine.results[k]
        is_passed = isinstance(flag.op, ops.Reduce) and flag.op.combine is ops.OR and winner.passes(flag.args[0])
        holds = (is_passed and winner.is_among(flag, ops.OR)) or constant(not_empty(flag)) is True
        return holds and joined.op is ops.OR and set(joined.args) == set(sides[k])

    return totals, list(filter(is_true, proof.regular))


def is_invariant(fold: Node, proof: Additive, reference: Reference, consumers: Sequence[Node]) -> bool:
    results, (totals, flags) = build.results(fold), _guarantees(fold, proof, reference)
    known = {results[k]: build.full(results[k].type, True) for k in flags}
    moving = {results[k]: Degree(scale=scale) for k, scale in reference.scales.items()}
    moving[results[reference.field]] = Degree(shift=1)
    regular = _NotEmpty(known, results[reference.field], [results[k] for k in totals]).all(consumers)
    return all(degree == STILL for degree in degrees(regular, moving, slightly=True))
