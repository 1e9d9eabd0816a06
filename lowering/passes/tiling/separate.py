"""Let a program be cut between the statement that finishes a temporary and one that reads it.

    old = out[:]                          old = out[:]
    staged[:] = f(x)           ->         kept[:] = old
    out[:] = old + staged[:]              staged[:] = f(x)
                                          out[:] = kept[:] + staged[:]

A finished temporary is read by pure loads, which have no place in the order of effects, so they must come in a later
stage than its stores. No value passes between stages. Where one would have to, it goes through memory as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.effects import finished_reads
from lowering.errors import Unsupported
from lowering.ir.nodes import Node, Program, Region, buffers
from lowering.rewriting.nests import NestRewriter, place_of


def linked_runs(effects: Sequence[Node]) -> list[list[Node]]:
    """The effects, cut wherever no later one uses a value that an earlier one gave."""
    last_use = {used: position for position, effect in enumerate(effects) for used in effect.free}
    runs: list[list[Node]] = []
    end = -1
    for position, effect in enumerate(effects):
        if position > end:
            runs.append([])
        runs[-1].append(effect)
        end = max(end, last_use[effect])
    return runs


def reads_too_early(effects: Sequence[Node]) -> bool:
    """Whether these effects both store to a temporary and read it as finished."""
    return not finished_reads(effects).isdisjoint(buffers(effects, ops.Store))


class _Spiller(NestRewriter):
    def __init__(self, body: Region, spilled: set[Node]) -> None:
        super().__init__()
        self.top, self.spilled = body, spilled

    def effects(self, region: Region) -> None:
        for effect in region.effects:
            new = self.lookup(effect)
            if region is self.top and effect in self.spilled and effect.types:
                self.memo[effect] = list(map(self.kept, new)) if effect.regions else self.kept(new)

    def kept(self, value: Node) -> Node:
        place = place_of(value.shape, frozenset(), ())
        if place is None:
            raise Unsupported("this value is kept across other statements, but its length has no bound", value.source)
        home = self.temporary(value.name, value.dtype, place.shape)
        build.store(home, place.indices, value)
        return build.broadcast(build.load(home.finished(), place.indices), value.shape)


def separate(program: Program) -> Program:
    spilled = {effect for run in linked_runs(program.body.effects) if reads_too_early(run) for effect in run}
    return _Spiller(program.body, spilled).program(program) if spilled else program
