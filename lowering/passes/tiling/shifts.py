"""Before `fuse_loads`: store a value that is read at several shifts, if computing it for each would cost more.

    u = f(x[left], x[right])                  t[:] = f(x[left], x[right])
    y[:] = g(u[left], u[right])       ->      y[:] = g(t[left], t[right])

Otherwise each `take` computes its own copy of the value, and along a chain of stencils those copies multiply. The same
goes for a small computed table that is looked up often, and for butterflies, which regroup a row again and again.
"""

from __future__ import annotations

from collections import defaultdict

from lowering import build, ops
from lowering.analysis.coverage import used_whole
from lowering.analysis.patterns import is_computed
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Program, buffers, cached, postorder
from lowering.ir.shapes import varying
from lowering.ir.types import INDEX
from lowering.ops import control
from lowering.ops.access import access
from lowering.ops.dynamic import is_fixed
from lowering.ops.movement import unviewed
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import nodes_with
from lowering.schedule.space.storing import ANY_MACHINE, is_worth_storing, room
from lowering.simplify.linear import affine
from lowering.thresholds import LARGE_BLOCK, PIECES, VECTOR

_LOAD = 2
"""In the units of `Op.cost`."""


def _is_computed_in_place(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise | ops.Movement | ops.Take | ops.Load)


def _is_strided(node: Node) -> bool:
    patterns = map(affine, access(node)[1]) if isinstance(node.op, ops.Take | ops.Load) else ()
    return any(own and len(own.steps) == 1 and max(own.steps.values()) > 1 for own in patterns)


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

    What only pads, joins or moves values passes its count on to them. Copies at many shifts share much of their work,
    so only a few count. A reshape hides which elements its takes share, so each of those counts in full.
    """
    shifts, lookups, found = defaultdict[Node, float](float), defaultdict[Node, float](float), {}
    for node in reversed(list(postorder(program.body.roots))):
        if isinstance(node.op, ops.Take) and node.free == node.args[0].free:
            value = unviewed(node.args[0])
            if all(map(is_computed, access(node)[1])):
                shifts[value] += max(shifts[node], 1) * (
                    1 if isinstance(value.op, ops.Reshape) else min(_share(node), 1)
                )
            else:
                lookups[value] += _share(node)
            if _is_strided(node) and any(map(_is_strided, postorder([value], within=_is_computed_in_place))):
                lookups[value] += VECTOR  # the strides would multiply, and each element be gathered
        elif node.op is ops.SELECT and is_computed(node.args[0]):
            for part in node.args[1:]:
                shifts[unviewed(part)] += shifts[node]
        elif isinstance(node.op, ops.Elementwise | ops.Reshape) and node.rank and node.dtype is not INDEX:
            found[node] = min(shifts[node], 1 + PIECES) + lookups[node]
    return {value: times for value, times in found.items() if times > 1}


class _Keeper(Materialiser):
    def __init__(self, repeats: dict[Node, float], most: int, has_scratch: bool) -> None:
        super().__init__()
        self.repeats, self.most, self.has_scratch = repeats, most, has_scratch

    def reshaped(self, new: Node) -> Node:
        """It is kept with the axes that it regroups as one row. Scratch memory can hold a short row beside its tile."""
        kept = next(axis for axis in range(new.rank + 1) if axis == new.rank or new.op.flow(new, axis) != [axis])
        if not all(isinstance(length, int) for length in new.shape[kept:]):
            return new
        rows = build.reshape(new.args[0], (*new.shape[:kept], elements(new.shape[kept:])))
        if self.has_scratch and elements(new.shape[kept:]) <= LARGE_BLOCK:
            return build.reshape(build.emit(ops.Copy(), rows), new.shape)
        return build.reshape(self.stored(rows, 2), new.shape)

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if node not in self.repeats:
            return new
        if isinstance(new.op, ops.Reshape):
            regroups_again = any(isinstance(x.op, ops.Take) for x in postorder(new.args, within=_is_computed_in_place))
            return self.reshaped(new) if regroups_again else new
        return self.stored(new, self.repeats[node])

    def stored(self, new: Node, repeats: float) -> Node:
        if not all(map(is_fixed, new.shape)) or not is_light(new) or not self.can_materialise(new):
            return new
        copies = self.items if new.free else 1
        size, operations = elements(new.shape) * copies, _operations(new) * copies
        stored = size * new.dtype.bytes
        pays = is_worth_storing(ANY_MACHINE, stored, repeats, operations, is_prefetched=True, launches=1)
        return self.materialise([new])[0] if pays and size <= self.most else new


def _is_join(node: Node) -> bool:
    """Whether it is a select that only pads or concatenates, and so picks every element of its parts."""
    if node.op is not ops.SELECT or not node.args[0].rank or not is_computed(node.args[0]):
        return False
    condition, part, rest = node.args

    def is_placed(x: Node) -> bool:
        is_masked = isinstance(x.op, ops.Take | ops.Load) and access(x)[0].rank > 0
        return is_masked or set(varying(x.shape)).isdisjoint(varying(condition.shape))

    return bool(varying(part.shape)) and is_placed(part) and (is_placed(rest) or _is_join(rest))


def _guarded(program: Program) -> set[Node]:
    """The values that a select, a branch or a loop of no steps may leave unused."""
    nodes = list(postorder(program.body.roots))
    picked = (x for node in nodes if node.op is ops.SELECT and not _is_join(node) for x in node.args[1:])
    regions = (own for node in nodes if not control.is_parallel(node) for own in node.regions)
    return set(postorder([*picked, *(x for own in regions for x in own.roots)]))


def store_shifted(program: Program, has_scratch: bool = False, for_gradient: bool = False) -> Program:
    """For a gradient, only what is used in full: the cotangent of any other element would come back through memory as
    an ordinary zero, and a NaN in its slope would pass.
    """
    if not nodes_with(program, ops.Take) or not (repeats := _repeats(program)):
        return program
    if for_gradient:
        used = used_whole(program) - _guarded(program)
        repeats = {value: times for value, times in repeats.items() if value in used}
    return _Keeper(repeats, room(buffer.size for buffer in buffers(program.body.roots)), has_scratch).program(program)
