"""How values move when each row of a reference point moves by an amount of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lowering.ir.degree import STILL, Degree
from lowering.ir.nodes import Node, inputs, postorder
from lowering.ir.shapes import operand_axes, varying


@dataclass(frozen=True)
class Motion:
    degree: Degree
    rows: tuple[int, ...]
    """The axes of the value along which the reference point's own axes lie."""

    def matches(self, other: Motion) -> bool:
        return self.degree.matches(other.degree) and self.rows == other.rows


AT_REST = Motion(STILL, ())


def shifted(point: Node) -> Motion:
    """The motion of a reference point itself."""
    return Motion(Degree(shift=1), tuple(varying(point.shape)))


def _rows(node: Node, args: Sequence[Motion]) -> tuple[int, ...] | None:
    """None unless every element of the node takes all its moving arguments from one row."""
    flows = [operand_axes(node, axis) for axis in range(node.rank)]
    found = set()
    for position, motion in enumerate(args):
        if motion != AT_REST:
            landing = {flow[position]: axis for axis, flow in enumerate(flows) if flow is not None}
            if not all(axis in landing for axis in motion.rows):
                return None
            found.add(tuple(landing[axis] for axis in motion.rows))
    return found.pop() if len(found) == 1 else None


def applied(node: Node, args: Sequence[Motion]) -> Motion | None:
    """How a node moves when its arguments do."""
    degree = node.op.degree(node, *(motion.degree for motion in args))
    if degree is None or (rows := _rows(node, args)) is None:
        return None
    return AT_REST if degree == STILL else Motion(degree, rows)


def motions(roots: Sequence[Node], moving: Mapping[Node, Motion], slightly: bool = False) -> list[Motion | None]:
    """How each root moves when the `moving` nodes do, or None where that is unknown.

    If they move `slightly`, it is as a derivative sees it: what has no derivative stays where it is.
    """
    found: dict[Node, Motion | None] = dict(moving)
    for node in postorder(roots, inputs, lambda node: node not in moving):
        own = [found[value] for value in inputs(node)]
        known = [motion for motion in own if motion is not None]
        is_flat = node.op.is_flat or not any(type.dtype.is_float for type in node.types)
        if (slightly and is_flat) or all(motion == AT_REST for motion in own):
            found[node] = AT_REST
        else:
            found[node] = None if len(known) < len(own) or node.regions else applied(node, known[: len(node.args)])
    return [found[root] for root in roots]
