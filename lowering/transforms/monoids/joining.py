"""One fold for an extreme and the sums that scale with it.

    top = max(s)                        top, total, weighted = fold:
    e = exp(s - top)            ->        summarize: the same three, of a chunk, relative to its own top
    out = (e / sum(e)) @ v                combine: rescale both sides to the greater top, and add
                                        out = weighted / total

The fold's top has no derivative, and needs none: each sum is multiplied afterwards by its exponential as it was
written, at the score `top`, so the result is the same for any top. Where the program's own use of the extreme does not
cancel, the reduction stays for that use, and shares its derivative among equals as it always does.

A sum of values is divided by the total before anything else meets it: the pass `headroom` keeps that mean finite where
the sum is not. And what a chunk summed, perhaps to infinity, is dropped once its weights underflow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import ml_dtypes

from lowering import build, ops
from lowering.analysis.digits import seen_in_full
from lowering.analysis.exponents import growth
from lowering.analysis.rounding import may_be_huge
from lowering.ir.nodes import Node, Program, constant, inputs, postorder
from lowering.ir.rewrite import ByRule, Rewriter, substitute
from lowering.ir.types import BOOL, Type, accumulator
from lowering.ops import strong
from lowering.ops.elementwise import widened
from lowering.ops.functions import neutral
from lowering.ops.reductions import reduced_axes, reduces_by
from lowering.rewriting.slicing import Slicer
from lowering.transforms.monoids.cancellation import cancelling
from lowering.transforms.monoids.masks import needless_hints
from lowering.transforms.monoids.peaks import Peak, outside_folds
from lowering.transforms.monoids.rows import beside_result, chunks
from lowering.transforms.monoids.terms import Entangled, Expansion, Term

_Fields = dict[Node, tuple[Term, Sequence[int | None]]]
"""The sums that the fold takes, each with its term, and where its arguments have the axis."""


@dataclass(frozen=True)
class _PeakSum:
    """A sum along the peak's axis, as terms. Their pairs are summed, and their row values lie beside those sums."""

    node: Node
    terms: list[Term]
    axes: Sequence[int | None]
    """Where the arguments of each term's sum have the axis."""
    rest: Callable[[Node], Node]
    """From the sum along that axis, to the node's value."""


class Joiner:
    def __init__(self, program: Program, peak: Peak) -> None:
        self.program, self.peak, self.nodes = program, peak, outside_folds(program)
        self.dependent = {peak.extreme}
        for node in self.nodes:
            if not self.dependent.isdisjoint(inputs(node)):
                self.dependent.add(node)
        self.type = Type(accumulator(peak.extreme.dtype), peak.extreme.shape)
        self.top, self.found_top = build.param(self.type), build.param(self.type)
        beside_scores = (build.unreduce(own, [peak.axis]) for own in (self.top, self.found_top))
        self.expansion = Expansion(peak, self.dependent, *beside_scores)
        self.in_full = seen_in_full(program)

    def bounded(self, top: Node) -> Node:
        """What the sums are relative to where a score is infinite or NaN, and a later mask may hide it.

        A formula that then subtracts 0 gets its exponentials as written. In any other, an infinity makes those of the
        finite scores 0.
        """
        peak, infinite = self.peak, -neutral(self.peak.function, self.type.dtype)

        def is_guarded(number: float) -> bool:
            known = {x: build.full(x.type, value) for x, value in ((peak.extreme, number), (peak.scores, 0))}
            return any((constant(x) or 0) > 0 for x in substitute(peak.rates, known))

        greatest = math.copysign(float(ml_dtypes.finfo(peak.extreme.dtype.numpy).max), infinite)
        top = build.select(build.equal(top, top), top, 0) if is_guarded(math.nan) else top
        return build.select(build.equal(top, infinite), 0 if is_guarded(infinite) else greatest, top)

    def sums(self) -> Iterator[_PeakSum]:
        length = self.peak.scores.shape[self.peak.axis]
        for node in self.nodes:
            is_sum = reduces_by(node, ops.ADD) or isinstance(node.op, ops.Contract)
            if node not in self.dependent or not is_sum or not node.dtype.is_float:
                continue
            for axes in (own.axes for own in reduced_axes(node) if own.length == length):
                try:
                    found = self.reduction(node, axes) if isinstance(node.op, ops.Reduce) else self.product(node, axes)
                except Entangled:
                    continue
                if node in self.in_full and any(term.skips_a_cast for term in found.terms):
                    continue
                scaled = [term.pairs for term in found.terms if term.rate and term.pairs is not None]
                if scaled and all(pairs.free <= self.peak.scores.free | {self.top} for pairs in scaled):
                    yield found
                    break

    def siblings(self) -> Iterator[tuple[Node, Sequence[int | None]]]:
        """The plain sums over the products that the scores come from. Beside a mask they would keep blocks running."""
        peak = self.peak
        positions = build.span(0, peak.scores.shape[peak.axis])
        reached = Slicer(positions, [(peak.scores, peak.axis)]).reached
        if any(node.dtype is BOOL for node, _ in reached):
            return
        products = {slot for slot in reached if isinstance(slot[0].op, ops.Contract)}
        for node in self.nodes:
            is_plain = reduces_by(node, ops.ADD) and node not in self.dependent and node.free <= peak.scores.free
            if is_plain and node.dtype is self.type.dtype and len(axes := reduced_axes(node)) == 1:
                own = Slicer(positions, zip(node.args, axes[0].axes)).reached
                if not products.isdisjoint(own) and not any(growth(x) for x, _ in own):
                    yield node, axes[0].axes

    def terms(self, node: Node, axis: int | None) -> Iterator[tuple[Term, Node]]:
        terms = self.expansion.terms(node, axis)
        for term in terms:
            if term.pairs is None or (not term.rate and (term.factors or term.divisors)):
                raise Entangled
            share = build.const(_share(terms), term.pairs.dtype)
            yield term, build.broadcast(build.multiply(term.pairs, share), node.shape)

    def reduction(self, node: Node, axes: Sequence[int | None]) -> _PeakSum:
        (x,), (axis,) = node.args, axes
        assert axis is not None
        kept = [k for k in range(x.rank) if k != axis]
        terms = [
            replace(term.laid_out(lambda row: build.view(row, kept) if row.rank else row), pairs=_sum(pairs, axis))
            for term, pairs in self.terms(x, axis)
        ]
        others = [kept.index(k) for k in node.op_as(ops.Reduce).axes if k != axis]
        shape = tuple(x.shape[k] for k in kept)
        return _PeakSum(node, terms, axes, lambda y: build.reduce(build.broadcast(y, shape), ops.ADD, others))

    def product(self, node: Node, axes: Sequence[int | None]) -> _PeakSum:
        op, side = node.op_as(ops.Contract), int(node.args[1] in self.dependent)
        if len(op.summed) > 1 or not self.dependent.isdisjoint(node.args[1 - side :: 2]):
            raise Entangled
        terms = []
        for term, pairs in self.terms(node.args[side], axes[side]):
            args = list(node.args)
            live = strong.live(pairs)
            args[side], args[2 + side] = pairs, build.const(True, BOOL) if live is None else live
            with build.setting(simplifying=False):
                total = build.emit(ops.Contract(op.spec, accumulator(node.dtype)), *args)
            terms.append(replace(term.laid_out(lambda row: beside_result(row, node, side)), pairs=total))
        return _PeakSum(node, terms, op.axes_of(op.summed[0]), lambda y: y)

    def joined(self) -> Program | None:
        """None if no sum scales with this peak."""
        sums, peak = list(self.sums()), self.peak
        if not sums:
            return None
        fields = {x.pairs: (x, own.axes) for own in sums for x in own.terms if x.rate and x.pairs is not None}
        needed = set(postorder([peak.scores, *fields]))
        siblings = {node: (Term(node), axes) for node, axes in self.siblings() if node not in needed}
        fields |= siblings
        top, *totals = self.fold(fields)
        known = dict(zip(fields, totals))
        replacements = {node: known[node] for node in siblings}
        counts = (known[x] for x, (term, _) in fields.items() if term.rate and not _may_overflow(term))
        count = next((ops.STOP_GRADIENT(ops.MAXIMUM(x, 1)) for x in counts if x.type == self.type), None)

        def finished(term: Term) -> Node:
            assert term.pairs is not None
            total = known.get(term.pairs, term.pairs)
            if count is None or term.top is None or not _may_overflow(term):
                return term.finished(total)
            return term.finished(total, build.cast(substitute([term.top], {self.top: count})[0], total.dtype))

        for own in sums:
            with build.setting(source=own.node.source):
                parts = map(finished, own.terms)
                total = functools.reduce(ops.ADD, (build.cast(part, accumulator(own.node.dtype)) for part in parts))
                total = own.rest(*substitute([total], {self.found_top: self.bounded(top)})) * (1 / _share(own.terms))
                replacements[own.node] = build.broadcast(build.cast(total, own.node.dtype), own.node.shape)
        frozen = cancelling(self.program, peak)
        if frozen is not None:
            replacements[peak.extreme] = build.cast(top, peak.extreme.dtype)

        def replacement(new: Rewriter, node: Node) -> Node:
            value = new(replacements[node]) if node in replacements else Rewriter.visit(new, node)
            return ops.STOP_GRADIENT(value) if node in (frozen or ()) else value

        program = ByRule(replacement).program(self.program)
        return replace(program, notes=(*program.notes, self.note(fields, frozen)))

    def fold(self, fields: _Fields) -> Sequence[Node]:
        peak, terms = self.peak, [term for term, _ in fields.values()]
        empty = neutral(peak.function, self.type.dtype)
        unexposed = needless_hints(peak, list(fields))  # a row that sees nothing gets its NaN from the factors

        def anchor(top: Node) -> Node:
            return build.select(build.equal(top, empty), 0, self.bounded(top))

        def summarize(start: Node, size: Node) -> list[Node]:
            slots = [(peak.scores, peak.axis), *(slot for x, (_, axes) in fields.items() for slot in zip(x.args, axes))]
            whole = substitute([x for x, _ in slots], unexposed)
            cut = iter(chunks([(x, axis) for x, (_, axis) in zip(whole, slots)], build.span(start, size)))
            top = ops.STOP_GRADIENT(build.reduce(widened(next(cut)), peak.function, [peak.axis]))
            totals = [build.emit(x.op, *(next(cut) for _ in x.args)) for x in fields]
            return [top, *substitute(totals, {self.top: anchor(top)})]

        def combine(*sides: Node) -> list[Node]:
            earlier, later = sides[: len(sides) // 2], sides[len(sides) // 2 :]
            top = peak.function(earlier[0], later[0])

            def rescaled(term: Term, own_top: Node, total: Node) -> Node:
                if term.top is None:
                    return total
                gap = self.bounded(own_top) - anchor(top)
                (scale,) = substitute([term.top], {self.top: ops.EXP(gap * term.rate)})
                product = build.cast(scale, total.dtype) * total
                return build.select(build.equal(scale, 0), 0, product) if term.has_values else product

            pairs = zip(terms, earlier[1:], later[1:])
            return [top, *(rescaled(term, earlier[0], a) + rescaled(term, later[0], b) for term, a, b in pairs)]

        identity = [build.full(self.type, empty), *(build.full(x.type, 0) for x in fields)]
        op, length = ops.Fold(fields=_names(fields)), peak.scores.shape[peak.axis]
        with build.setting(source=peak.extreme.source):
            return build.control(op, [build.index(length), *identity], [summarize, combine])

    def note(self, fields: _Fields, frozen: list[Node] | None) -> str:
        peak, (top, *names) = self.peak, _names(fields)
        sums = [f"'{name}' is a {_kind_of_sum(term.rate)}" for name, (term, _) in zip(names, fields.values())]
        kept = "; the extreme is also found by itself, since the results depend on it" * (frozen is None)
        what = f"'{top}' is the {peak.function.name}, {', '.join(sums)}"
        return f"a monoid is derived for the reductions at {peak.extreme.source}: {what}{kept}"


def _share(terms: Sequence[Term]) -> float:
    """Terms that cancel in part may each be greater than their sum, so they are summed at half their size."""
    return 0.5 if len(terms) > 1 else 1.0


def _may_overflow(term: Term) -> bool:
    """Whether its sum may be far greater than the weighted mean that the formula asks for."""
    assert term.pairs is not None
    is_product = isinstance(term.pairs.op, ops.Contract)
    return term.has_values or (is_product and all(map(may_be_huge, term.pairs.args[:2])))


def _kind_of_sum(rate: float) -> str:
    gap = "top - new top" if rate == 1 else f"{rate:.4g} * (top - new top)"
    return f"sum that scales by exp({gap})" if rate else "plain sum"


def _sum(pairs: Node, axis: int) -> Node:
    with build.setting(simplifying=False):
        return build.reduce(pairs, ops.ADD, [axis])


def _names(sums: Iterable[Node]) -> tuple[str, ...]:
    kinds = ["weighted" if isinstance(total.op, ops.Contract) else "total" for total in sums]
    counts = [kinds[:position].count(kind) for position, kind in enumerate(kinds)]
    return "top", *(f"{kind}_{count + 1}" if count else kind for kind, count in zip(kinds, counts))
