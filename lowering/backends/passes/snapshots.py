"""Read from a snapshot what a statement loads from memory that it has not yet written. Such a load is pure.

    parallel i:                              first[:] = x[:]
      row = x[i]                    ->       parallel i:
      x[i] = row / fold(row)                   x[i] = first[i] / fold(first[i])

A load of writable memory stays where it is, whole, and a target that holds values in registers has no room for a long
one. A pure load is made chunk by chunk, and an earlier stage may run a scan that needs it. Until something writes a
buffer, the argument from which it starts is its snapshot.

Parallel iterations do not see each other's stores, unless those are marked as ordered.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import Work, is_light
from lowering.ir.nodes import Node, Origin, Program, buffer_of, postorder
from lowering.passes.pipeline import Passes, in_turn
from lowering.rewriting.snapshots import Copier, changed_in_order, early_loads
from lowering.schedule.blocking import Blocking
from lowering.schedule.sites import Scheduler


def _read_by_scans(program: Program, blocking: Blocking) -> set[Origin | None]:
    loops = (node for node in postorder(program.body.roots) if isinstance(node.op, ops.Iteration) and node.types)
    return {own.origin for loop in loops if has_large_product([loop], blocking.alignment) for own in loop.free}


def _held_whole(shaped: Program, blocking: Blocking) -> set[Origin | None]:
    """The loads that stay long in tiles of any size, or of which parts are taken."""
    nodes = list(postorder(shaped.body.roots))
    work = Work((), {node.regions[0].params[1]: 1 for node in nodes if isinstance(node.op, ops.Chunked)})
    long = (
        node for node in nodes if isinstance(node.op, ops.Load) and work.elements(node.shape) > blocking.longest_row
    )
    taken = (own for node in nodes if isinstance(node.op, ops.Take) for own in node.args[0].free)
    return {node.origin for node in (*long, *taken)}


class _Selector(Copier):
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


def take_snapshots(program: Program, scheduler: Scheduler, shaping: Passes) -> Program:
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
