"""Which values depend on the inputs being differentiated, and whether they do so linearly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from lowering import ops
from lowering.ir.nodes import Node, Program, buffer_of, postorder
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import adds
from lowering.rewriting.pruning import prune
from lowering.transforms.scatters import one_by_one


def _feeds(node: Node) -> Iterable[Node | Buffer | tuple[Node, int]]:
    if isinstance(node.op, ops.Load):
        return [buffer_of(node).home]
    if isinstance(node.op, ops.Result):
        return [(node.args[0], node.op.index)]
    return () if node.op.is_flat else node.args


class Activity:
    """A carried value is known by its control node and position."""

    def __init__(self, program: Program, inputs: Iterable[Buffer]) -> None:
        self.found: set[object] = set(inputs)
        self.found.update(buffer for buffer in program.outputs + program.temporaries if buffer.initial in self.found)
        self.extend(program.body.roots)

    def extend(self, roots: Iterable[Node]) -> None:
        flows: list[tuple[object, object]] = []
        for node in postorder(roots):
            if node.regions:
                flows += [(x, (node, k)) for k in range(len(node.types)) for x in control.sources(node, k)]
                flows += [(field, param) for param, field in control.carriers([node]).items()]
            elif isinstance(node.op, ops.Store):
                flows.append((node.args[0], buffer_of(node)))
            elif node.types and node.dtype.is_float:
                flows += [(source, node) for source in _feeds(node)]
        users = defaultdict(list)
        for source, user in flows:
            users[source].append(user)
        self.found = set(postorder(self.found, users.__getitem__))

    def __contains__(self, item: object) -> bool:
        return item in self.found

    def fields(self, node: Node) -> list[int]:
        return [k for k in range(len(node.types)) if (node, k) in self.found]


def scatters_in_order(program: Program, active: Sequence[Buffer]) -> Program:
    """A scatter by product, maximum or minimum is differentiated one element after another."""
    activity = Activity(program, active)
    return one_by_one(program, lambda store: not adds(store) and buffer_of(store) in activity)


def nonlinear_step(program: Program, active: Sequence[bool]) -> Node | None:
    """The first operation that is not linear in the `active` inputs. As in JAX, adding a constant goes unnoticed."""
    program = prune(program)
    activity = Activity(program, [buffer for buffer, own in zip(program.inputs, active) if own])
    for node in program.body.reached:
        moving = [arg in activity for arg in node.args]
        is_touched = any(moving) or (isinstance(node.op, ops.Store) and buffer_of(node) in activity)
        if is_touched and not node.regions and not node.op.is_linear(moving):
            return node
    return None
