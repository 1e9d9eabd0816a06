"""Shape rules that several ops share."""

from __future__ import annotations

import math
from collections.abc import Iterable

from lowering.errors import IntentError
from lowering.ir.nodes import Node
from lowering.ir.op import AxisFlow
from lowering.ir.types import Shape


def show(shape: Shape) -> str:
    def named(length: Node) -> str:
        return length.name or getattr(length.op, "symbol", "a runtime length")

    return "[" + ", ".join(str(d) if isinstance(d, int) else named(d) for d in shape) + "]"


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape to which scalars and tensors of one rank stretch."""
    joint: Shape = ()
    for shape in shapes:
        if not joint:
            joint = shape
        elif shape and shape != joint:
            lengths = [b if a == 1 else a for a, b in zip(joint, shape) if a == b or a == 1 or b == 1]
            if not len(lengths) == len(shape) == len(joint):
                raise IntentError(f"shapes {show(joint)} and {show(shape)} do not broadcast")
            joint = tuple(lengths)
    return joint


def varying(shape: Shape) -> list[int]:
    """The dimensions that are not 1."""
    return [axis for axis, length in enumerate(shape) if length != 1]


def varies(node: Node, axis: int | None) -> bool:
    return axis is not None and node.rank > 0 and node.shape[axis] != 1


def factors(shape: Shape) -> tuple[int, list[int]]:
    """Equal for shapes that hold equally many elements, whatever their runtime lengths are."""
    runtime = sorted(d.serial for d in shape if isinstance(d, Node))
    return math.prod(d for d in shape if isinstance(d, int)), runtime


def operand_axes(node: Node, axis: int) -> AxisFlow:
    """The op's flow, without the dimensions of 1 that only stretch."""
    found = node.op.flow(node, axis)
    return None if found is None else unstretched(node.args, found)


def unstretched(args: Iterable[Node], axes: Iterable[int | None]) -> list[int | None]:
    return [axis if varies(x, axis) else None for x, axis in zip(args, axes)]
