"""Whether a program is linear in some of its inputs, so that its derivative anywhere is the program itself."""

from __future__ import annotations

from collections.abc import Sequence

from lowering.ir.nodes import Node, Program, postorder
from lowering.passes.prune import prune
from lowering.transforms.gradients.activity import Activity

_LINEAR = frozenset(
    ("add", "sub", "neg", "select", "view", "broadcast", "reshape", "take", "put", "reduce", "cumulate", "store")
)


def _keeps_linear(node: Node, moving: Sequence[bool]) -> bool:
    match node.op:
        case "mul" | "fma" | "contract":
            return not (moving[0] and moving[1])
        case "div":
            return not moving[1]
        case "cast":
            return node.dtype.is_float
    return node.op in _LINEAR and node.attrs.get("combine") in (None, "add", "ordered")


def nonlinear_step(program: Program, active: Sequence[bool]) -> Node | None:
    """The first operation that is not linear in the `active` inputs. As in JAX, adding a constant goes unnoticed."""
    program = prune(program)
    activity = Activity(program, [buffer for buffer, own in zip(program.inputs, active) if own])
    for node in postorder(program.body.roots):
        moving = [arg in activity for arg in node.args]
        is_touched = any(moving) or (node.op == "store" and node.attrs["buffer"] in activity)
        if is_touched and not node.regions and not _keeps_linear(node, moving):
            return node
    return None
