"""Values along a reduction's axis. A *row value* is one that does not vary along it."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.work import elements
from lowering.ir.nodes import Node
from lowering.ir.shapes import operand_axes, varies
from lowering.ir.types import Shape
from lowering.ops.contraction import labels, relabelled
from lowering.rewriting.slicing import Slicer, Slot


def without_axis(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def over_axis(x: Node, combine: ops.Function, axis: int) -> Node:
    """A reduction that keeps the axis, with length 1."""
    return build.unreduce(build.reduce(x, combine, [axis]), [axis]) if varies(x, axis) else x


def moved(row: Node, movement: Node, axis: int) -> Node:
    """A row value of a movement's argument, laid out beside its result, in which the axis is `axis`."""
    if not row.rank or isinstance(movement.op, ops.Broadcast):
        return row
    if isinstance(movement.op, ops.View):
        return build.view(row, movement.op.dims)
    (before,) = operand_axes(movement, axis) or (None,)
    assert before is not None
    whole = build.broadcast(row, without_axis(movement.args[0].shape, before))
    return build.reshape(whole, without_axis(movement.shape, axis))


def beside_result(row: Node, contraction: Node, side: int) -> Node:
    """A value of one operand's layout that does not vary along the summed labels, in the layout of the result."""
    return relabelled(row, labels(contraction)[side], labels(contraction)[2])


def _is_pairs(node: Node) -> bool:
    """Whether a contraction is larger than its operands."""
    return all(elements(node.shape) > elements(arg.shape) for arg in node.args[:2])


def chunks(slots: Sequence[tuple[Node, int | None]], positions: Node) -> list[Node]:
    """A product that is no larger than its operands is taken whole, so that an earlier stage can compute it."""
    known: dict[Slot, Node] = {
        (node, axis): build.take_along(node, axis, positions)
        for node, axis in Slicer(positions, slots).reached
        if isinstance(node.op, ops.Result) or (isinstance(node.op, ops.Contract) and not _is_pairs(node))
    }
    slicer = Slicer(positions, slots, known)
    return [slicer.cut(*slot) for slot in slots]
