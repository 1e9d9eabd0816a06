"""Shape rules that several ops share."""

from __future__ import annotations

from collections.abc import Iterable

from lowering.errors import IntentError
from lowering.ir.nodes import Node
from lowering.ir.types import Dim, Shape


def require(condition: bool, message: str) -> None:
    if not condition:
        raise IntentError(message)


def show(shape: Shape) -> str:
    return "[" + ", ".join(str(d) if isinstance(d, int) else d.name or "a runtime length" for d in shape) + "]"


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape to which scalars and tensors of one rank stretch."""
    joint: Shape = ()
    for shape in shapes:
        if not joint:
            joint = shape
        elif shape and shape != joint:
            if len(shape) != len(joint) or any(a != b and a != 1 and b != 1 for a, b in zip(shape, joint)):
                raise IntentError(f"shapes {show(joint)} and {show(shape)} do not broadcast")
            joint = tuple(b if a == 1 else a for a, b in zip(joint, shape))
    return joint


def varying(shape: Shape) -> list[int]:
    """The dimensions that are not 1."""
    return [axis for axis, length in enumerate(shape) if length != 1]


def labels(node: Node) -> tuple[str, str, str]:
    """A contraction's labels: of each operand, and of the result."""
    operands, out = node.attrs["spec"].split("->")
    a, b = operands.split(",")
    return a, b, out


def label_sizes(node: Node) -> dict[str, Dim]:
    a, b, _ = labels(node)
    return dict(zip(a + b, node.args[0].shape + node.args[1].shape))


def summed_labels(node: Node) -> list[str]:
    a, _, out = labels(node)
    return [label for label in a if label not in out]


def access(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """The mask and the indices of a `load`, `store`, `take` or `put`."""
    first = {"load": 0, "store": 1, "take": 1, "put": 2}[node.op]
    return node.args[first], node.args[first + 1 :]


def indexed_shape(node: Node) -> Shape:
    """The lengths that an access's indices run along."""
    return node.attrs["buffer"].shape if "buffer" in node.attrs else node.args[0].shape[: len(access(node)[1])]


def access_shape(node: Node) -> Shape:
    """The shape of the elements that an access moves."""
    match node.op:
        case "store":
            return joint_shape(arg.shape for arg in node.args)
        case "put":
            rest = node.shape[len(access(node)[1]) :]
            return joint_shape([rest, *(arg.shape for arg in node.args[1:])])
    return node.shape
