"""A summand as a sum of terms, each `pairs * exp(rate * (scores - top))` times factors that leave the sum."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from lowering import build, ops
from lowering.analysis.rounding import may_be_huge
from lowering.ir.nodes import Node, constant
from lowering.ir.rewrite import substitute
from lowering.ir.shapes import operand_axes, varies
from lowering.ir.types import accumulator
from lowering.ops import strong
from lowering.ops.elementwise import widened
from lowering.transforms.monoids.peaks import Peak, row_values
from lowering.transforms.monoids.rows import moved, over_axis

_MOST_TERMS, _MOST_FACTORS = 4, 32


class Entangled(Exception):
    """The summand depends on the extreme in another way, or expanding it would cancel digits."""


@dataclass(frozen=True)
class Term:
    pairs: Node | None
    """What stays in the sum, with the exponentials taken relative to a stand-in for the top."""
    rate: float = 0.0
    top: Node | None = None
    """That stand-in, laid out beside the pairs."""
    factors: tuple[Node, ...] = ()
    divisors: tuple[Node, ...] = ()
    gates: tuple[Node, ...] = ()
    """The term is zero in the rows where one of these is false, whatever its factors are."""
    has_values: bool = False
    """Whether the pairs hold numbers of any size, beside the exponentials."""
    skips_a_cast: bool = False
    """Whether the formula rounds the exponentials to 16 bits, and the pairs do not."""

    def laid_out(self, place: Callable[[Node], Node]) -> Term:
        """With its row values in another layout."""
        factors, divisors, gates = (tuple(map(place, own)) for own in (self.factors, self.divisors, self.gates))
        top = None if self.top is None else place(self.top)
        return replace(self, top=top, factors=factors, divisors=divisors, gates=gates)

    def finished(self, total: Node, count: Node | None = None) -> Node:
        """From the sum of its pairs. One of values is first divided by a `count` of its weights, to stay in range."""
        scaled, factors = total if count is None else count, self.factors
        first = factors[0].args[0] if factors and isinstance(factors[0].op, ops.View) else (*factors, total)[0]
        if count is not None and first.op is ops.EXP and first.dtype is total.dtype and not self.divisors:
            # As in `exp(s - logsumexp(s))`. By itself this factor would have the whole sum for its derivative.
            scaled, factors = ops.EXP(substitute(factors[:1], {first: first.args[0]})[0] + ops.LOG(count)), factors[1:]
        for factor in factors:
            scaled = scaled * build.cast(factor, total.dtype)
        for divisor in self.divisors:
            scaled = scaled / build.cast(divisor, total.dtype)
        total = scaled if count is None else total / count * scaled
        return functools.reduce(lambda x, gate: build.select(gate, x, 0), self.gates, total)


def _product(a: Term, b: Term) -> Term:
    if a.top is not None and b.top is not None and a.top is not b.top:
        raise Entangled
    if a.pairs is None or b.pairs is None:
        pairs = a.pairs if b.pairs is None else b.pairs
    else:
        pairs = build.multiply(a.pairs, b.pairs)
    top = a.top if b.top is None else b.top
    rows = a.factors + b.factors, a.divisors + b.divisors, a.gates + b.gates
    flags = a.has_values or b.has_values, a.skips_a_cast or b.skips_a_cast
    return Term(pairs, a.rate + b.rate, top, *rows, *flags)


class Expansion:
    def __init__(self, peak: Peak, dependent: Collection[Node], top: Node, found_top: Node) -> None:
        """`top` stands for a chunk's own extreme, and `found_top` for the whole row's. Both are beside the scores."""
        self.peak, self.dependent, self.top, self.found_top = peak, dependent, top, found_top
        self.terms = functools.cache(self.expand)

    def expand(self, node: Node, axis: int | None) -> list[Term]:
        """Narrow floats are widened on the way, so a factor that crosses a cast cannot make the rest overflow."""
        if node not in self.dependent:
            return [Term(widened(node), has_values=may_be_huge(node))]
        if axis is None or not varies(node, axis):
            return [Term(None, factors=(node,))]
        if node in self.peak.rates and axis == self.peak.axis:
            return [self.exponential(node)]
        flow = operand_axes(node, axis)
        if flow is None or node.dtype.is_float8 or not node.dtype.is_float:
            raise Entangled
        with build.setting(source=node.source):
            found = self.through(node, axis, lambda position: self.terms(node.args[position], flow[position]))
        if len(found) > _MOST_TERMS or any(len(own.factors + own.divisors) > _MOST_FACTORS for own in found):
            raise Entangled
        return found

    def exponential(self, node: Node) -> Term:
        peak, rate = self.peak, self.peak.rates[node]
        gap = widened(peak.scores) - self.top
        pairs = build.cast(ops.EXP(gap * rate), accumulator(node.dtype))
        known = {own: own for own in row_values(node, peak)}
        (factor,) = substitute([node], known | {peak.scores: build.cast(self.found_top, peak.scores.dtype)})
        return Term(pairs, rate, self.top, (factor,))

    def through(self, node: Node, axis: int, operand: Callable[[int], list[Term]]) -> list[Term]:
        args = node.args
        match node.op:
            case ops.Movement():
                return [_moved(term, node, axis) for term in operand(0)]
            case ops.Cast() if args[0].dtype.is_float:
                terms = [_changed(term, lambda x: build.cast(x, accumulator(node.dtype))) for term in operand(0)]
                return [replace(term, skips_a_cast=True) for term in terms] if node.dtype.is_narrow else terms
            case ops.NEG:
                return [_changed(term, ops.NEG) for term in operand(0)]
            case ops.ADD:
                return _checked(operand(0) + operand(1))
            case ops.SUB:
                return _checked(operand(0) + [_changed(term, ops.NEG) for term in operand(1)])
            case ops.MUL if 1 in (len(operand(0)), len(operand(1))):
                return [_product(a, b) for a in operand(0) for b in operand(1)]
            case ops.DIV if args[1] not in self.dependent:
                terms = [_changed(term, lambda x: build.divide(x, widened(args[1]))) for term in operand(0)]
                return terms if constant(args[1]) else [replace(term, has_values=True) for term in terms]
            case ops.DIV if not varies(args[1], axis):
                return [replace(term, divisors=(*term.divisors, args[1])) for term in operand(0)]
            case ops.SELECT if strong.is_zero(args[2]):
                return [self.masked(term, args[0], axis) for term in operand(1)]
            case ops.SELECT if strong.is_zero(args[1]):
                return [self.masked(term, ~args[0], axis) for term in operand(2)]
        raise Entangled

    def masked(self, term: Term, condition: Node, axis: int) -> Term:
        inner = condition.args[0] if condition.op is ops.NOT else condition
        if inner in self.dependent and varies(condition, axis):
            raise Entangled
        if inner not in self.dependent:
            term = _changed(term, lambda x: build.select(condition, x, 0))
        if not (term.factors or term.divisors) or _is_never_empty(condition):
            return term
        return replace(term, gates=(*term.gates, over_axis(condition, ops.OR, axis)))


def _is_never_empty(mask: Node) -> bool:
    """Whether it is a mask that was spelt out, which shows an empty row whole."""
    if isinstance(mask.op, ops.Movement):
        return _is_never_empty(mask.args[0])
    return mask.op is ops.OR and mask.args[1].op is ops.HINT


def _changed(term: Term, change: Callable[[Node], Node]) -> Term:
    if term.pairs is None:
        raise Entangled
    return replace(term, pairs=change(term.pairs))


def _moved(term: Term, movement: Node, axis: int) -> Term:
    whole = _changed(term, lambda x: build.emit(movement.op, build.broadcast(x, movement.args[0].shape)))
    return whole.laid_out(lambda row: moved(row, movement, axis))


def _checked(terms: list[Term]) -> list[Term]:
    """A row value that is added, as a mean is, would cancel digits once it left the sum."""
    if any(not term.rate and (term.factors or term.divisors) for term in terms):
        raise Entangled
    return terms
