"""Whether two iterations of a parallel loop may update one element of a buffer."""

from __future__ import annotations

from collections.abc import Sequence

from lowering import ops
from lowering.ir.nodes import Node, buffer_of, constant, postorder
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.rewriting.nests import Level
from lowering.simplify.linear import linear


def separates(level: Level, index: Node, inner: frozenset[Node]) -> bool:
    """Whether different iterations give different values of an index."""
    form = linear(index)
    own, rest = form.split(lambda atom: atom is level.params[0])
    if not own.terms:
        return False
    factor = abs(own.terms[level.params[0]])
    moving, _ = rest.split(lambda atom: atom.rank > 0 or not atom.free.isdisjoint(inner))
    if isinstance(level.op, ops.Sweep):
        along, moving = moving.split(
            lambda atom: atom.shape.count(level.params[1]) == 1 and atom.free == {level.params[1]}
        )
        if [abs(k) for k in along.terms.values()] != [factor]:
            return False
    if period := factor * (constant(level.length) or 0):  # as `group * 2 + head` tells two heads apart
        _, moving = moving.split(lambda atom: moving.terms[atom] % period == 0)
    low, high = moving.bounds
    return high - low < factor


def conflicts(level: Level, nest: Sequence[Level], effects: Sequence[Node]) -> set[Buffer]:
    """The buffers that two iterations of one loop of the nest may both update."""
    nodes = list(postorder(effects))
    inner = (
        {p for own in nest for p in own.params} | {p for n in nodes for r in n.regions for p in r.bound} | {*effects}
    )
    found = set()
    for buffer in {buffer_of(node) for node in nodes if isinstance(node.op, ops.Store) and node.op.combine}:
        touches = [access(node)[1] for node in nodes if isinstance(node.op, ops.Memory) and buffer_of(node) is buffer]
        owned = (
            len({frozenset(linear(x).split(lambda atom: not atom.rank)[0].terms.items()) for x in column}) == 1
            and len({linear(x).offset for x in column}) == 1
            and all(separates(level, x, frozenset(inner)) for x in column)
            for column in zip(*touches)
        )
        if level.steps > 1 and not any(owned):
            found.add(buffer)
    return found
