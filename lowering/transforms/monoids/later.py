"""A sum that needs a derived fold's finished results, and cannot join it, is a later fold. It computes its terms again.

An entropy, a divergence and a variance under softmax weights are such sums. Expanding them would cancel digits.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.exponents import growth
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Program, postorder
from lowering.ir.rewrite import replaced
from lowering.ops.dynamic import is_fixed
from lowering.ops.reductions import Reduced, reduced_axes, reduces_by
from lowering.rewriting.slicing import Slicer
from lowering.thresholds import SHORT_AXIS
from lowering.transforms.monoids.peaks import outside_folds
from lowering.transforms.monoids.rows import chunks


def _follows_a_fold(node: Node, axis: Reduced) -> bool:
    """Whether its terms hold an exponential, along that axis, of something that a fold found."""
    if not is_fixed(axis.length) or upper(axis.length) < SHORT_AXIS:
        return False
    reached = Slicer(build.span(0, axis.length), zip(node.args, axis.axes)).reached
    exponentials = [own for own, _ in reached if growth(own)]
    is_of_rows = not any(isinstance(own.op, ops.Result) for own, _ in reached)
    return is_of_rows and any(isinstance(own.op, ops.Fold) for own in postorder(exponentials, lambda own: own.args))


def _as_fold(node: Node, axis: Reduced) -> Node:
    def summarize(start: Node, size: Node) -> list[Node]:
        return [build.emit(node.op, *chunks(list(zip(node.args, axis.axes)), build.span(start, size)))]

    with build.setting(source=node.source):
        first = [build.index(axis.length), build.full(node.type, 0)]
        return build.control(ops.Fold(fields=("total",)), first, [summarize, lambda a, b: [a + b]])[0]


def with_later_folds(program: Program) -> Program:
    replacements = {}
    for node in outside_folds(program):
        is_sum = reduces_by(node, ops.ADD) or isinstance(node.op, ops.Contract)
        if is_sum and node.dtype.is_float and not node.dtype.is_narrow:
            axes = [axis for axis in reduced_axes(node) if _follows_a_fold(node, axis)]
            replacements.update({node: _as_fold(node, axes[-1])} if axes else {})
    return replaced(program, replacements)
