"""Copy beforehand what a scan reads from memory that can be written, so that earlier stages may run the scan.

    parallel h:                              parallel h:  first[h] = state[h]
      first = state[h]              ->       parallel h:
      state[h] = scan from first               state[h] = scan from first[h]

Nothing earlier in the statement stores to that buffer, and parallel iterations do not see each other's stores.
"""

from __future__ import annotations

from collections.abc import Iterator

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.ir.nodes import Node, Program, Region, buffer_of, postorder
from lowering.ir.rewrite import Substitution
from lowering.ir.types import Buffer
from lowering.rewriting.nests import Level, NestRewriter, place_of, reopen, statements
from lowering.schedule.scheduler import Scheduler


def _early_loads(statement: Node, side: int) -> Iterator[Node]:
    loops = [node for node in postorder([statement]) if isinstance(node.op, ops.Iteration) and node.types]
    wanted = {own for loop in loops if has_large_product([loop], side) for own in loop.free}
    stored: set[Buffer] = set()
    for effect, nest in statements(Region((), (statement,), ())):
        if isinstance(effect.op, ops.Store):
            stored.add(buffer_of(effect))
        elif isinstance(effect.op, ops.Load) and effect in wanted and buffer_of(effect) not in stored:
            levels = [level for level in nest if level is not None and level.op.parallel and level.is_static]
            known = {effect, *(param for level in levels for param in level.params)}
            if len(levels) == len(nest) and effect.free <= known and place_of(effect.shape, effect.free, levels):
                yield effect


class _Copier(NestRewriter):
    def __init__(self, loads: set[Node]) -> None:
        super().__init__()
        self.loads = loads

    def visit(self, node: Node) -> Node:
        if node not in self.loads:
            return super().visit(node)
        args = self.all(node.args)
        place = place_of(self.shape(node.shape), frozenset().union(*(arg.free for arg in args)), self.nest)
        assert place is not None
        home = self.temporary(buffer_of(node).name, node.dtype, place.shape)

        def copy(mapped: Substitution, _: list[Level]) -> None:
            build.store(home, mapped.all(place.indices), build.restate(node, mapped.all(args)))

        with build.setting(regions=build.state.regions[: self.root]):
            reopen(place.levels, copy)
        return build.broadcast(build.load(home.finished(), place.indices), self.shape(node.shape))


def take_snapshots(program: Program, scheduler: Scheduler) -> Program:
    loops = [own for own in program.body.effects if own.regions] if scheduler.target.stages_scans else []
    loads = {load for statement in loops for load in _early_loads(statement, scheduler.target.alignment)}
    return _Copier(loads).program(program) if loads else program
