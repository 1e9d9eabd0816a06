"""Sums into one buffer that follow different loops each get a copy of the loops, as for the gradient of `x @ x.T`.

    sweep rows, sweep columns:              sweep rows, sweep columns:  dx[rows] += ...
      dx[rows] += ...             ->        sweep rows, sweep columns:  dx[columns] += ...
      dx[columns] += ...

Together they conflict in both loops, so that one worker would run them all. Only the order of the additions changes.
"""

from __future__ import annotations

import functools
import itertools

from lowering import build
from lowering.ir.nodes import Node, Program, Region, buffer_of, postorder
from lowering.ops import control
from lowering.ops.access import adds
from lowering.rewriting.conflicts import conflicts
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, replay, statements
from lowering.schedule.sites import Scheduler, Site


def _owning_loops(statement: Node) -> dict[Node, frozenset[Node]]:
    """For each store, the counters of the loops in which it has no conflict. Only for a statement that only adds."""
    effects = list(statements(Region((), (statement,), ())))
    if not all(adds(own) or (control.is_parallel(own) and Level.of(own).is_static) for own, _ in effects):
        return {}
    nests = {own: [level for level in around if level is not None] for own, around in effects if adds(own)}
    return {
        store: frozenset(level.params[0] for level in nest if not conflicts(level, nest, [store]))
        for store, nest in nests.items()
    }


class _Crossings(Materialiser):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler = scheduler

    def statement(self, statement: Node) -> None:
        loops = _owning_loops(statement) if statement.free <= {statement} else {}
        bodies = ([own for own in body.effects if own in loops] for x in postorder([statement]) for body in x.regions)
        pairs = ((a, b) for own in bodies for a, b in itertools.combinations(own, 2) if buffer_of(a) is buffer_of(b))
        crossing = next((b for a, b in pairs if loops[a] - loops[b] and loops[b] - loops[a]), None)
        if crossing is None:
            return super().statement(statement)
        buffer = buffer_of(crossing)
        if not self.scheduler.agrees(Site.of("separate", f"the sums into '{buffer.name}'", [buffer]), True):
            return super().statement(statement)
        for is_moved in (False, True):
            dropped = {own: own for own in loops if (loops[own] == loops[crossing]) != is_moved}
            copy = build.region((), functools.partial(replay, [statement], dropped))
            self.entered.update(copy.effects)
            for effect in copy.effects:
                self.statement(effect)


def part_crossings(program: Program, scheduler: Scheduler) -> Program:
    return _Crossings(scheduler).program(program)
