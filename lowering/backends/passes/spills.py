"""Which values go to memory because registers cannot hold them: long loads of writable memory, and long tapes.

    parallel i:                              first[:] = x[:]
      row = x[i]                    ->       parallel i:
      x[i] = row / fold(row)                   x[i] = first[i] / fold(first[i])

A load of writable memory stays where it is, whole. A load of a snapshot is pure, so it is made chunk by chunk, and an
earlier stage may run a scan that needs it.

    _, tape = for k, carrying state, tape:          for k, carrying state:  states[k] = state
      tape = put(tape, state, k)            ->      for k: ... states[n - 1 - k] ...
    for k: ... take(tape, n - 1 - k) ...
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import elements, is_light
from lowering.ir.nodes import Node, Origin, Program, buffer_of, postorder
from lowering.passes.pipeline import Passes, in_turn
from lowering.rewriting.pruning import prune
from lowering.rewriting.records import Recorder, read_of_tape
from lowering.rewriting.snapshots import Snapshotter, changed_in_order, early_loads
from lowering.schedule.blocking import Blocking
from lowering.schedule.sites import Scheduler
from lowering.thresholds import MOST_CARRIED


def _read_by_scans(program: Program, blocking: Blocking) -> set[Origin | None]:
    loops = (node for node in postorder(program.body.roots) if isinstance(node.op, ops.Iteration) and node.types)
    return {own.origin for loop in loops if has_large_product([loop], blocking.alignment) for own in loop.free}


def _held_whole(shaped: Program, blocking: Blocking) -> set[Origin | None]:
    """The loads that stay long in tiles of any size, or of which parts are taken."""
    nodes = list(postorder(shaped.body.roots))
    shortest = {node.regions[0].params[1]: 1 for node in nodes if isinstance(node.op, ops.Chunked)}
    long = (x for x in nodes if isinstance(x.op, ops.Load) and elements(x.shape, shortest) > blocking.longest_row)
    taken = (own for node in nodes if isinstance(node.op, ops.Take) for own in node.args[0].free)
    return {node.origin for node in (*long, *taken)}


class _Selector(Snapshotter):
    """A branch would hold its results whole. Those that now need no effect become selections after it."""

    def control(self, node: Node) -> Sequence[Node]:
        results = super().control(node)
        if not isinstance(node.op, ops.If) or self.loads.isdisjoint(postorder([node])):
            return results
        return [self.outside(own) for own in results]

    def outside(self, result: Node) -> Node:
        if not isinstance(result.op, ops.Result) or not isinstance((branch := result.args[0]).op, ops.If):
            return result
        sides = [region.results[result.op.index] for region in branch.regions]
        is_free = all(is_light(x) and x.free.isdisjoint(own.bound) for x, own in zip(sides, branch.regions))
        is_safe = is_free and result.rank and not any(map(may_not_end, sides))
        return build.select(branch.args[0], *sides) if is_safe else result


def spill_loads(program: Program, scheduler: Scheduler, shaping: Passes) -> Program:
    """`shaping` cuts a program into tiles and chunks, which shows the loads that can stay as they are."""
    changed = changed_in_order(program)
    loads = (load for statement in program.body.effects for load in early_loads((statement,), changed))
    early = [load for load in loads if load.rank and buffer_of(load).shape]
    if not early:
        return program
    shaped = in_turn(shaping, program, scheduler.trial())
    wanted = _read_by_scans(program, scheduler.blocking) | _held_whole(shaped, scheduler.blocking)
    chosen = {load for load in early if load.origin in wanted}
    return _Selector(program, chosen).program(program) if chosen else program


def _reads_long_tape(node: Node) -> bool:
    return isinstance(node.op, ops.Take) and elements(node.args[0].shape) >= MOST_CARRIED


class _Taper(Recorder):
    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.loads: dict[tuple[Node, Node], Node] = {}

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not _reads_long_tape(new) or (reading := read_of_tape(new)) is None:
            return new
        tape = reading.loop, reading.value
        with self.within([level for level in self.nest if level.op.parallel]):
            if tape not in self.loads and self.can_record(reading.loop, [reading.value]):
                self.loads[tape] = self.record(reading.loop, [reading.value])[reading.value]
        return reading.at_step(self.loads[tape]) if tape in self.loads else new


def spill_tapes(program: Program, scheduler: Scheduler) -> Program:
    if not any(map(_reads_long_tape, postorder(program.body.roots))):
        return program
    return prune(_Taper(scheduler.blocking.alignment).program(program))
