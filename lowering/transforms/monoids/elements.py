"""Summarise a chunk of an author's monoid over elements by plain reductions.

    top, total = x[0], 1                          top = max(x)
    for i in range(1, size):             ->       total = sum(exp(x - top))
      top, total = combine((top, total), (x[i], 1))

A field that `combine` joins by one commutative function is reduced by it. The others must be sums that `combine` only
rescales and adds, which `additive` proves of the new fold. Each element is then rescaled once, to the chunk's frame.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from lowering import build, ops
from lowering.analysis.frames import Additive, additive, without_terms
from lowering.ir.nodes import Node, Program
from lowering.ir.rewrite import Rewriter, substitute
from lowering.ops import control
from lowering.rewriting.batching import Batcher, Divergent, elements_at

_COMMUTATIVE = ops.ADD, ops.MAXIMUM, ops.MINIMUM


def _is_of_elements(node: Node) -> bool:
    return isinstance(node.op, ops.Fold) and node.op.of_elements


def _summary(fold: Node, terms: Mapping[int, Node], start: Node, size: Node) -> list[Node]:
    """`terms` has, for each field that is rescaled, the part of `combine` that comes from the later side."""
    sides, joined = control.carried(fold), fold.regions[1].results
    elements = elements_at(fold, build.span(start, size))
    totals = {k: build.reduce(elements[k], x.op_as(ops.Function), [0]) for k, x in enumerate(joined) if k not in terms}
    frame: dict[Node, Node] = {}
    for k, total in totals.items():
        if joined[k].op is not ops.ADD:  # joining an extreme with one of its elements leaves it
            frame |= dict.fromkeys((sides[k][0], joined[k], build.emit(joined[k].op, *joined[k].args[::-1])), total)
    batcher = Batcher({later: own for (_, later), own in zip(sides, elements)}, (size,))
    for k, term in zip(terms, substitute(list(terms.values()), frame)):
        totals[k] = build.reduce(batcher.whole(term), ops.ADD, [0])
    return [totals[k] for k in range(len(joined))]


def _by_reductions(fold: Node) -> Node:
    sides, combine = control.carried(fold), fold.regions[1]
    is_plain = [x.op in _COMMUTATIVE and set(x.args) == set(own) for x, own in zip(combine.results, sides)]
    rescaled = [k for k, plain in enumerate(is_plain) if not plain]
    earlier = {sides[k][0] for k in rescaled}
    if any(node.regions and not node.free.isdisjoint(earlier) for node in combine.nodes):
        return fold
    terms = {k: term for k in rescaled if (term := without_terms(combine.results[k], earlier)) is not None}
    if not any(is_plain) or len(terms) < len(rescaled) or any(type.dtype.is_narrow for type in fold.types):
        return fold
    try:
        summarize = build.region(control.chunk_params(fold.args[0]), functools.partial(_summary, fold, terms))
    except Divergent:
        return fold
    if any(not x.free.isdisjoint(combine.params) for x in summarize.results):
        return fold
    op = dataclasses.replace(fold.op_as(ops.Fold), of_elements=False, role=ops.Role.SUM)
    reduced = build.assemble(op, fold.args, [summarize, combine])
    if not rescaled:
        return reduced
    proof = additive(reduced)
    return reduced if isinstance(proof, Additive) and set(rescaled) <= set(proof.payload) else fold


class _Reducer(Rewriter):
    def control(self, node: Node) -> list[Node]:
        return list(super().control(_by_reductions(node) if _is_of_elements(node) and not node.effect else node))


def with_plain_reductions(program: Program) -> Program:
    return _Reducer().program(program) if any(map(_is_of_elements, program.body.reached)) else program
