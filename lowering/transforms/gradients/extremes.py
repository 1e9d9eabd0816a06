"""Forward differentiation of a fold's running maximum or minimum, where several elements reach it.

`maximum(a, b)` gives each of two equals half, and that is not associative: the tangents of all fields would depend on
the chunks. A plan may compute different fields in different chunks, and their tangents would then not fit together.
So the fold also counts the elements that reach the extreme, and two summaries share by their counts.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import F32
from lowering.ops import control
from lowering.ops.functions import neutral
from lowering.ops.reductions import reduce, unreduce

_EXTREMES = (ops.MAXIMUM, ops.MINIMUM)


def reduction_under(node: Node) -> Node | None:
    """The one maximum or minimum over axes that `node` is, or is an elementwise function of."""
    steps = postorder([node], within=lambda own: not own.regions and own.shape == node.shape)
    found = [own for own in steps if isinstance(own.op, ops.Reduce) and own.op.combine in _EXTREMES]
    return found[0] if len(found) == 1 else None


def _compares_again(nodes: Sequence[Node], extreme: Node) -> bool:
    """Whether anything else picks between the extreme's two sides. It would share a tie by halves."""
    picks = (node for node in nodes if node.op in (*_EXTREMES, ops.FMAX, ops.FMIN, ops.ABS, ops.LT, ops.LE, ops.EQ))
    return any(set(extreme.args) <= set(postorder([pick], within=lambda node: node is not extreme)) for pick in picks)


def running_extremes(fold: Node, active: Sequence[int]) -> list[int]:
    """The fields whose ties are counted. Even a lone one must fit its copy in another program, as a gradient's does."""
    if not isinstance(fold.op, ops.Fold):
        return []
    (summarize, combine), sides = fold.regions, control.carried(fold)
    return [
        k
        for k in active
        if combine.results[k].op in _EXTREMES
        and set(combine.results[k].args) == set(sides[k])
        and reduction_under(summarize.results[k]) is not None
        and not _compares_again(list(postorder(combine.roots)), combine.results[k])
    ]


def shares_by_chunk(fold: Node, active: Sequence[int]) -> bool:
    """Whether it has an extreme whose ties cannot be counted."""
    if not isinstance(fold.op, ops.Fold) or fold.effect:
        return False
    uncounted = (fold.regions[0].results[k] for k in active if k not in running_extremes(fold, active))
    return any(reduction_under(field) is not None for field in uncounted)


def count_ties(field: Node, new: Rewriter) -> Node:
    """How many terms reach the extreme. An infinity that hides a term is not counted, so hidden blocks are skipped."""
    reduction = reduction_under(field)
    assert reduction is not None
    op, terms, extreme = reduction.op_as(ops.Reduce), new(reduction.args[0]), new(reduction)
    counts = ops.EQ(terms, unreduce(extreme, op.axes)) & ~ops.EQ(terms, neutral(op.combine, terms.dtype))
    return reduce(build.cast(counts, F32), ops.ADD, op.axes)


def shared_by_count(
    extreme: Node, sides: Sequence[Node], counts: Sequence[Node], tangents: Sequence[Node]
) -> tuple[Node, Node]:
    """The count and the tangent of the extreme of two summaries."""
    reaches = [ops.EQ(side, extreme) for side in sides]
    first, second = (ops.SELECT(own, count, 0) for own, count in zip(reaches, counts))
    total = first + second
    share = build.cast(ops.SELECT(total > 0, first / total, 0.5), tangents[0].dtype)
    mixed = tangents[0] * share + tangents[1] * (1 - share)
    return total, ops.SELECT(reaches[0] & reaches[1], mixed, ops.SELECT(reaches[0], *tangents))
