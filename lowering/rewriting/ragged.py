"""Workers that share ragged rows by the place of their elements, and so need no copy of what those elements add to.

    for row:                                  parallel part, for each row that lies within the part's window:
      d[first[row] + k] += f(k)       ->        d[first[row] + k] += f(k)
                                              for each other row, in a later stage:
                                                d[first[row] + k] += f(k)

Nothing need be known of the rows: they may overlap, or come in any order. If they do not, few cross a window's edge.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lowering import build, ops
from lowering.analysis.placement import may_not_end
from lowering.ir.nodes import Node, buffer_of
from lowering.ir.types import Buffer
from lowering.ops.access import access
from lowering.rewriting.nests import Level
from lowering.simplify.linear import affine, linear


@dataclass(frozen=True)
class Runs:
    """Each row takes the places from `first` to `end`, of so many, along one axis of some buffers."""

    first: Node
    end: Node
    count: int
    buffers: frozenset[Buffer]

    def owner(self, parts: int) -> Node:
        """The part whose window holds all of a row. Any other number means that none does."""
        width = -(-self.count // parts)
        part = self.first // width
        return build.select(self.end <= (part + 1) * width, part, -1)


def _first(level: Level, index: Node) -> Node | None:
    """What data adds to the loop's own position, if the index is no more than that sum."""
    pattern = affine(index)
    if pattern is None:
        return None
    steps = [(index.shape[axis], step) for axis, step in pattern.steps.items()]
    if steps != [(size, 1) for size in level.params[1:]]:
        return None
    first = (pattern.base - linear(level.params[0])).node()
    return first if first.free.isdisjoint(level.params) and not may_not_end(first) else None


def ragged_runs(level: Level, stores: Sequence[Node], buffers: Collection[Buffer]) -> Runs | None:
    """Of the loop over a row's elements, for the largest of the buffers that it walks along, and those like it."""
    found: dict[Buffer, tuple[Node, int]] = {}
    for buffer in (own for own in buffers if not own.symbols):
        columns = zip(*(access(store)[1] for store in stores if buffer_of(store) is buffer))
        for axis, column in enumerate(columns):
            if len(firsts := {_first(level, index) for index in column}) == 1 and (first := firsts.pop()) is not None:
                found[buffer] = first, axis
    if not found:
        return None
    largest = max(found, key=lambda buffer: (buffer.size, buffer.name))
    shift, axis = found[largest]
    first = shift + level.args[0] if isinstance(level.op, ops.Loop) else shift
    alike = frozenset(buffer for buffer, (moved, _) in found.items() if moved is shift)
    return Runs(first, first + level.length, largest.shape[axis], alike)
