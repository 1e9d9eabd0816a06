"""Finding the maxima that exponentials are taken relative to, as in `exp(s - max(s))`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.exponents import relatives, scores_of
from lowering.ir.intervals import lower
from lowering.ir.nodes import Node, Program, children, postorder
from lowering.ir.rewrite import replaced
from lowering.ir.shapes import varies
from lowering.ops.dynamic import is_fixed


@dataclass(frozen=True)
class Peak:
    """A maximum, or a minimum, of some scores along one axis."""

    extreme: Node
    scores: Node
    axis: int
    rates: dict[Node, float]
    """The exponentials of the form `exp(rate * scores + a row value)` that this extreme keeps from overflowing."""

    @property
    def function(self) -> ops.Function:
        return self.extreme.op_as(ops.Reduce).combine


def outside_folds(program: Program) -> list[Node]:
    """The nodes that no fold or scan holds, operands first."""
    roots = program.body.roots
    return list(postorder(roots, lambda node: node.operands if isinstance(node.op, ops.Chunked) else children(node)))


def is_extreme(node: Node) -> bool:
    """Whether it is a maximum or a minimum of floats along one axis of fixed length."""
    if not isinstance(node.op, ops.Reduce) or node.op.combine not in (ops.MAXIMUM, ops.MINIMUM):
        return False
    length = node.args[0].shape[node.op.axes[0]]
    has_one_axis = len(node.op.axes) == 1 and is_fixed(length) and lower(length) > 1
    return has_one_axis and node.dtype.is_float and not node.dtype.is_float8


def _bare(x: Node) -> Node:
    if isinstance(x.op, ops.View):
        return build.view(_bare(x.args[0]), x.op.dims)
    return _bare(x.args[0]) if x.op is ops.STOP_GRADIENT else x


def with_extremes_shared(program: Program) -> Program:
    """`max(x - top)` is `max(x) - top` where `top` is `max(x)`, to the bit. That saves a pass over the scores."""
    found = {}
    for node in (node for node in outside_folds(program) if is_extreme(node) and node.args[0].op is ops.SUB):
        (x, top), axes = node.args[0].args, node.op_as(ops.Reduce).axes
        if x.shape == node.args[0].shape and _bare(top) is build.unreduce(earlier := build.emit(node.op, x), axes):
            found[node] = earlier - build.view(top, (k for k in range(x.rank) if k not in axes))
    return replaced(program, found)


def row_values(exponential: Node, peak: Peak) -> list[Node]:
    """Those that an exponent starts from, beside the scores."""
    reached = postorder([exponential], lambda x: x.args if varies(x, peak.axis) else (), lambda x: x is not peak.scores)
    return [node for node in reached if not varies(node, peak.axis)]


def peaks(program: Program) -> Iterator[Peak]:
    """An exponent may take off one logarithm, which is above the least exponent of its type."""
    nodes = outside_folds(program)
    rates: dict[Node, dict[Node, float]] = {node: {} for node in nodes if is_extreme(node)}
    for node in nodes if rates else ():
        for own in relatives(node):
            if own.extreme in rates and own.logarithms < 1.001 and not own.is_detached:
                rates[own.extreme][node] = own.rate
    for extreme, found in rates.items():
        if found:
            yield Peak(extreme, scores_of(extreme), extreme.op_as(ops.Reduce).axes[0], found)
