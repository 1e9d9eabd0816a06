"""A fold across devices that is a plain sum at its final frame, for its derivative.

If what follows the fold does not depend on the reference point, that point may be held fixed. Every part of the
sources then gets the same cotangent, so a backward pass needs no part's summary, and no order.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.frames import Additive, additive, payload_at
from lowering.analysis.invariance import is_invariant
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import Rewriter, inline, substitute
from lowering.ops import control


def _proved(simplified: Rewriter, results: Sequence[Node]) -> tuple[Node, Additive] | None:
    first = simplified(results[0])
    if not isinstance(first.op, ops.Result) or not isinstance(first.args[0].op, ops.Fold):
        return None
    proof = additive(fold := first.args[0])
    if not isinstance(proof, Additive):
        return None
    others = set(proof.frame) - {reference.field for reference in proof.references}
    return None if any(fold.types[k].dtype.is_float for k in others) else (fold, proof)


def payload_terms(program: Program, fold: Node, local: Sequence[Node], total: Sequence[Node]) -> dict[int, Node] | None:
    """By field, one part's term of each float payload. `local` is that part's summary, and `total` the whole one."""
    effects = [node for node in program.body.reached if node.effect]
    uses = [use for node in effects for use in (*node.args, *(x for region in node.regions for x in region.results))]
    if any(node.effect for use in uses for node in use.free):
        return None
    with build.setting(simplifying=True):
        simplified = Rewriter()
        whole, part = _proved(simplified, build.results(fold)), _proved(simplified, local)
        if whole is None or part is None:
            return None
        if not all(is_invariant(*whole, reference, simplified.all(uses)) for reference in whole[1].references):
            return None
        (fold, proof), summarize = part, part[0].regions[0]
        fields = [k for k in proof.payload if fold.types[k].dtype.is_float]
        terms = substitute([summarize.results[k] for k in fields], payload_at(fold, proof, dict(enumerate(total))))
        bodies: list[build.Body] = [
            lambda *chunk: inline(Region(summarize.params, (), tuple(terms)), chunk),
            lambda *sides: [a + b for a, b in zip(sides, sides[len(fields) :])],
        ]
        zeros, names = [build.full(term.type, 0) for term in terms], tuple(control.fields(fold)[k] for k in fields)
        with build.setting(source=fold.source):
            return dict(zip(fields, build.control(ops.Fold(fields=names), (fold.args[0], *zeros), bodies))) or None
