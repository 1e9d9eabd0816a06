"""Before `fuse_loads`: store a value that is read at several shifts, if computing it for each would cost more.

    u = f(x[left], x[right])                  t[:] = f(x[left], x[right])
    y[:] = g(u[left], u[right])       ->      y[:] = g(t[left], t[right])

Otherwise each `take` computes its own copy of the value, and along a chain of stencils those copies multiply.
"""

from __future__ import annotations

from collections import defaultdict

from lowering import ops
from lowering.analysis.patterns import is_computed
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Program, buffers, cached, postorder
from lowering.ir.types import INDEX
from lowering.ops.dynamic import is_fixed
from lowering.ops.movement import unviewed
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import nodes_with
from lowering.schedule.space.storing import ANY_MACHINE, is_worth_storing, room

_LOAD = 2
"""In the units of `Op.cost`."""


def _share(take: Node) -> float:
    return elements(take.shape) / max(elements(take.args[0].shape), 1)


@cached
def _operations(value: Node) -> float:
    """To compute all of a value, if each `take` in it computes what it takes."""

    def own(node: Node) -> float:
        if isinstance(node.op, ops.Take):
            return _operations(node.args[0]) * _share(node)
        return elements(node.shape) * (_LOAD if isinstance(node.op, ops.Load) else node.op.cost)

    parts = postorder([value], lambda node: node.args[isinstance(node.op, ops.Take) :], lambda node: node.rank > 0)
    return sum(map(own, parts))


def _repeats(program: Program) -> dict[Node, float]:
    """How often takes go over each computed value. One that a loop moves is a chunk, and does not count.

    What only pads, joins or moves values passes its count on to them.
    """
    counts, found = defaultdict[Node, float](float), {}
    for node in reversed(list(postorder(program.body.roots))):
        if isinstance(node.op, ops.Take) and node.free == node.args[0].free:
            counts[unviewed(node.args[0])] += max(counts[node], 1) * min(_share(node), 1)
        elif node.op is ops.SELECT and is_computed(node.args[0]):
            for part in node.args[1:]:
                counts[unviewed(part)] += counts[node]
        elif isinstance(node.op, ops.Elementwise) and counts[node] > 1 and node.rank and node.dtype is not INDEX:
            found[node] = counts[node]
    return found


class _Keeper(Materialiser):
    def __init__(self, repeats: dict[Node, float], most: int) -> None:
        super().__init__()
        self.repeats, self.most = repeats, most

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if node not in self.repeats or not all(map(is_fixed, new.shape)):
            return new
        if not is_light(new) or not self.can_materialise(new):
            return new
        copies = self.items if new.free else 1
        size, operations = elements(new.shape) * copies, _operations(new) * copies
        repeats, stored = self.repeats[node], size * new.dtype.bytes
        pays = is_worth_storing(ANY_MACHINE, stored, repeats, operations, is_prefetched=True, launches=1)
        return self.materialise([new])[0] if pays and size <= self.most else new


def store_shifted(program: Program) -> Program:
    if not nodes_with(program, ops.Take) or not (repeats := _repeats(program)):
        return program
    return _Keeper(repeats, room(buffer.size for buffer in buffers(program.body.roots))).program(program)
