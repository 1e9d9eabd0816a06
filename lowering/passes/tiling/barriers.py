"""Which values must be stored for a plan to be legal: those that are live across the barrier between two stages.

    old = out[:]                          old = out[:]
    staged[:] = f(x)           ->         kept[:] = old
    out[:] = old + staged[:]              staged[:] = f(x)
                                          out[:] = kept[:] + staged[:]

A finished temporary is read by pure loads, which have no place in the order of effects, so they must come in a later
stage than its stores. No value passes between stages. Where one would have to, it goes through memory as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import ops
from lowering.ir.nodes import Node, Program, buffers, finished_reads
from lowering.rewriting.materialise import Materialiser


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


class _Crossing(Materialiser):
    def __init__(self, live: set[Node]) -> None:
        super().__init__()
        self.live = live

    def statement(self, statement: Node) -> None:
        new = self.lookup(statement)
        if statement in self.live and statement.types:
            self.memo[statement] = self.materialise(new) if statement.regions else self.materialise([new])[0]


def store_across_barriers(program: Program) -> Program:
    live = {effect for run in linked_runs(program.body.effects) if reads_too_early(run) for effect in run}
    return _Crossing(live).program(program) if live else program
