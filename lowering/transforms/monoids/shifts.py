"""Whether a program's derivative needs an extreme's own. Mostly the extreme cancels, and only keeps numbers small."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lowering import ops
from lowering.ir.degree import STILL, Degree
from lowering.ir.nodes import Node, Program, children, inputs, postorder
from lowering.ir.shapes import operand_axes, varying
from lowering.transforms.monoids.peaks import Peak, outside_folds

Places = tuple[int, ...]
"""The axes of a value along which the rows lie."""


def _places(node: Node, moving: dict[Node, tuple[Degree, Places]]) -> Places | None:
    """None unless every element of the node takes all its moving arguments from one row."""
    flows = [operand_axes(node, axis) for axis in range(node.rank)]
    found = set()
    for position, arg in enumerate(node.args):
        if arg in moving:
            landing = {flow[position]: axis for axis, flow in enumerate(flows) if flow is not None}
            if not all(axis in landing for axis in moving[arg][1]):
                return None
            found.add(tuple(landing[axis] for axis in moving[arg][1]))
    return found.pop() if len(found) == 1 else None


def _cancels(nodes: Sequence[Node], value: Node) -> bool:
    """Whether nothing that is stored or yielded changes when each element of the value moves by its own amount."""
    moving = {value: (Degree(shift=1), tuple(varying(value.shape)))}
    for node in nodes:
        if node is value or moving.keys().isdisjoint((*inputs(node), *children(node))):
            continue
        if node.regions or node.effect:
            if isinstance(node.op, ops.Iteration | ops.If) and not node.types and moving.keys().isdisjoint(node.args):
                continue  # its statements have been looked at
            return False
        degree = node.op.degree(node, *(moving[arg][0] if arg in moving else STILL for arg in node.args))
        places = _places(node, moving)
        if degree is None or places is None:
            return False
        if degree != STILL:
            moving[node] = degree, places
    return True


def _has_derivative(program: Program, value: Node, frozen: Collection[Node]) -> bool:
    def passes(node: Node) -> bool:
        is_flat = node.op is ops.STOP_GRADIENT or (node.types and not any(own.dtype.is_float for own in node.types))
        return node not in frozen and (node.effect or not is_flat)

    return value in postorder(program.body.roots, within=passes)


def cancelling(program: Program, peak: Peak) -> list[Node] | None:
    """Values to take as constants, after which no derivative passes through the extreme. None if one must."""
    if peak.extreme.args[0].op is ops.STOP_GRADIENT or not _has_derivative(program, peak.extreme, ()):
        return []
    nodes, tops = outside_folds(program), [peak.extreme]
    for node in nodes:
        is_guard = node.op in (peak.function, ops.SELECT) or isinstance(node.op, ops.View | ops.Cast | ops.CustomJVP)
        if is_guard and node.dtype.is_float and not set(tops).isdisjoint(node.args):
            tops.append(node)
    for top in tops:
        if not _has_derivative(program, peak.extreme, [top]) and _cancels(nodes, top):
            return [top]
    return None
