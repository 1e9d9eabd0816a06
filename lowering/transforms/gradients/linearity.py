"""Whether a program is linear in some of its inputs, so that its derivative anywhere is the program itself."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import ops
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.passes.canonical.simplify import prune
from lowering.transforms.gradients.activity import Activity


def nonlinear_step(program: Program, active: Sequence[bool]) -> Node | None:
    """The first operation that is not linear in the `active` inputs. As in JAX, adding a constant goes unnoticed."""
    program = prune(program)
    activity = Activity(program, [buffer for buffer, own in zip(program.inputs, active) if own])
    for node in postorder(program.body.roots):
        moving = [arg in activity for arg in node.args]
        is_touched = any(moving) or (isinstance(node.op, ops.Store) and buffer_of(node) in activity)
        if is_touched and not node.regions and not node.op.is_linear(moving):
            return node
    return None
