"""Solving a condition on a block's number for the range of numbers that meet it."""

from __future__ import annotations

from dataclasses import dataclass

from lowering import build, ops
from lowering.ir.nodes import Node, constant
from lowering.ir.types import INDEX
from lowering.scoping import assigned
from lowering.simplify.linear import Linear, linear

_DEEPEST = 8


@dataclass(frozen=True)
class Range:
    """[begin, end) holds every number that meets the condition; if `exact`, no other. It may be inverted: empty."""

    begin: Node
    end: Node
    exact: bool = True


class Solver:
    def __init__(self, number: Node, count: Node) -> None:
        self.number, self.count, self.zero = number, count, build.index(0)
        self.depth = 0
        self.solved: dict[tuple[Node, bool, int], Range] = {}

    def where(self, condition: Node, holds: bool = True) -> Range:
        """The numbers in [0, count) at which a scalar condition has the value `holds`."""
        if (key := (condition, holds, self.depth)) not in self.solved:
            self.solved[key] = self.solve(condition, holds)
        return self.solved[key]

    def solve(self, condition: Node, holds: bool) -> Range:
        args = condition.args
        if self.number not in condition.free:
            return Range(self.zero, build.select(condition if holds else ~condition, self.count, 0))
        if condition.op is ops.NOT:
            return self.where(args[0], not holds)
        if condition.op in (ops.AND, ops.OR):
            join = self.both if (condition.op is ops.AND) == holds else self.either
            return join(self.where(args[0], holds), self.where(args[1], holds))
        if condition.op in (ops.LT, ops.LE) and args[0].dtype is INDEX:
            slack = linear(args[1]) - linear(args[0]) - Linear(int(condition.op is ops.LT))
            return self.not_negative(slack if holds else slack * -1 - Linear(1))
        return Range(self.zero, self.count, exact=False)

    def both(self, a: Range, b: Range) -> Range:
        return Range(build.maximum(a.begin, b.begin), build.minimum(a.end, b.end), a.exact and b.exact)

    def either(self, a: Range, b: Range) -> Range:
        exact = a.exact and b.exact and (a.begin is b.begin or a.end is b.end)
        if exact:
            return Range(build.minimum(a.begin, b.begin), build.maximum(a.end, b.end))
        begins = [build.select(own.begin < own.end, own.begin, self.count) for own in (a, b)]
        ends = [build.select(own.begin < own.end, own.end, 0) for own in (a, b)]
        return Range(build.minimum(*begins), build.maximum(*ends), exact=False)

    def not_negative(self, form: Linear) -> Range:
        moving, rest = form.split(lambda atom: self.number in atom.free)
        if not moving.terms:
            return self.where(rest.node() >= 0)
        if self.depth < _DEEPEST:
            with assigned(self, depth=self.depth + 1):
                if found := self.by_cases(form, moving) or self.by_inverse(moving, rest):
                    return found
        return Range(self.zero, self.count, exact=False)

    def by_cases(self, form: Linear, moving: Linear) -> Range | None:
        for atom, factor in moving.terms.items():
            if atom.op in (ops.MINIMUM, ops.MAXIMUM):
                a, b = (self.not_negative(form + (linear(arm) - linear(atom)) * factor) for arm in atom.args)
                return self.both(a, b) if (atom.op is ops.MINIMUM) == (factor > 0) else self.either(a, b)
        return None

    def by_inverse(self, moving: Linear, rest: Linear) -> Range | None:
        if len(moving.terms) > 1:
            return None
        ((atom, factor),) = moving.terms.items()
        # factor * atom + rest >= 0 bounds the atom from one side.
        bound = build.ceil_div((rest * -1).node(), factor) if factor > 0 else rest.node() // -factor + 1
        if atom is self.number:
            clamped = build.minimum(build.maximum(bound, 0), self.count)
            return Range(clamped, self.count) if factor > 0 else Range(self.zero, clamped)
        if atom.op is ops.FLOORDIV and (divisor := constant(atom.args[1]) or 0) > 0:
            past = linear(atom.args[0]) - linear(bound) * divisor
            return self.not_negative(past if factor > 0 else past * -1 - Linear(1))
        return None
