"""Whether a rewrite kept a program's loads and stores: each still there, once, and in its order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from lowering import ops
from lowering.analysis.lengths import always_runs
from lowering.errors import IntentError
from lowering.ir.intervals import upper
from lowering.ir.nodes import Node, Origin, Program, Region, buffer_of
from lowering.ops import control
from lowering.ops.access import access, adds


def _may_repeat(owner: Node) -> bool:
    if isinstance(owner.op, ops.Loop):
        return upper(owner.args[1] - owner.args[0]) > 1
    if isinstance(owner.op, ops.Chunked):
        return upper(owner.args[0]) > 1
    return not isinstance(owner.op, ops.If)


@dataclass(frozen=True)
class _Access:
    node: Node
    time: int
    path: tuple[tuple[Node, Region], ...]
    """The control flow around it, outermost first."""

    def __str__(self) -> str:
        return f"the {self.node.op} of '{buffer_of(self.node).name}'"

    @property
    def loops(self) -> set[Node]:
        return {owner for owner, _ in self.path if _may_repeat(owner)}

    @property
    def is_certain(self) -> bool:
        """Whether it runs in every call."""
        return all(always_runs(owner) for owner, _ in self.path)

    def is_beside(self, other: _Access) -> bool:
        """Whether one stands in a region that holds the other. Copies in separate loops or branches share the work."""
        return all(a == b for a, b in zip(self.path, other.path))

    def conflicts_with(self, other: _Access) -> bool:
        a, b = self.node, other.node
        commute = (isinstance(a.op, ops.Load) and isinstance(b.op, ops.Load)) or (adds(a) and adds(b))
        return buffer_of(a) is buffer_of(b) and not commute


def _accesses(program: Program) -> dict[Origin, list[_Access]]:
    """The copies of each traced access, in program order."""

    def walk(region: Region, path: tuple[tuple[Node, Region], ...]) -> Iterator[_Access]:
        for effect in region.effects:
            if isinstance(effect.op, ops.Memory):
                yield _Access(effect, next(clock), path)
            for inner in effect.regions:
                yield from walk(inner, (*path, (effect, inner)))

    clock, found = itertools.count(), dict[Origin, list[_Access]]()
    for own in walk(program.body, ()):
        assert own.node.origin is not None
        found.setdefault(own.node.origin, []).append(own)
    return found


def _is_repeated(copies: list[_Access]) -> bool:
    return any(a.is_beside(b) for a, b in itertools.combinations(copies, 2))


def _share_a_loop(first: list[_Access], second: list[_Access]) -> bool:
    return any(a.loops & b.loops for a in first for b in second)


def _may_cross(a: _Access, b: _Access) -> bool:
    """Whether a loop around both could let one see another iteration of the other. Tiles that cut both cannot."""
    columns = list(zip(access(a.node)[1], access(b.node)[1]))

    def cuts_both(loop: Node) -> bool:
        start = loop.regions[0].params[0]
        return control.role(loop) is ops.Role.TILE and any(start in x.free and start in y.free for x, y in columns)

    return not all(map(cuts_both, a.loops & b.loops))


def _changes(old: dict[Origin, list[_Access]], new: dict[Origin, list[_Access]]) -> Iterator[tuple[_Access, str]]:
    for origin, copies in old.items():
        if origin in new and _is_repeated(new[origin]) and len(new[origin]) > len(copies):
            yield copies[0], "is repeated"
        if (
            origin not in new
            and not origin.is_idle
            and isinstance(copies[0].node.op, ops.Store)
            and copies[0].is_certain
        ):
            yield copies[0], "is dropped"
    for earlier, later in itertools.combinations([origin for origin in old if origin in new], 2):
        a, b = old[earlier][-1], old[later][0]
        if a.time > b.time or not a.conflicts_with(b):
            continue
        if new[earlier][0].time > new[later][-1].time:
            yield a, f"is moved past {b}"
        reads = isinstance(a.node.op, ops.Load) or isinstance(b.node.op, ops.Load)
        crosses = any(_may_cross(x, y) for x in new[earlier] for y in new[later])
        if reads and crosses and not _share_a_loop(old[earlier], old[later]):
            yield a, f"is moved into a loop with {b}"


def verify_rewrite(before: Program, after: Program) -> None:
    """Raises if `after`, which a pass made of `before`, moves, repeats or drops an access to writable memory."""
    for changed, change in _changes(_accesses(before), _accesses(after)):
        raise IntentError(f"{changed} {change}", changed.node.source)
