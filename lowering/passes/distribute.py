"""Make every top-level statement a stage, and put on its grid the parallel loops whose iterations share no memory.

    sweep queries, parallel:                  grid head:
      sweep keys, parallel:           ->        sweep queries:
        dq[queries] += ...                        sweep keys:
        dk[keys] += ...                             ...

Parallel loops may be reordered and split apart. Where too few are free of conflicts, the buffers in conflict get a
private copy for each worker, summed by a later stage; the copies are fixed, so the bits are the same on every run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import Substitution, inline
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.passes.separate import linked_runs, reads_too_early
from lowering.passes.whole import add_whole
from lowering.rewriting.nests import Level, NestRewriter, reopen
from lowering.schedule.grids import Grid, choose_grids, choose_repeat
from lowering.schedule.scheduler import Scheduler


class _Redirect(Substitution):
    """Sends some buffers' stores to private copies, and drops those of others."""

    def __init__(
        self, known: dict[Node, Node], private: dict[Buffer, tuple[Buffer, list[Node]]], dropped: set[Buffer]
    ) -> None:
        super().__init__(known)
        self.private, self.dropped = private, dropped

    def visit(self, node: Node) -> Node:
        if not isinstance(node.op, ops.Store):
            return super().visit(node)
        buffer = node.op.buffer
        if buffer in self.dropped:
            return node
        if buffer not in self.private:
            return super().visit(node)
        (copy, place), (value, valid, *indices) = self.private[buffer], self.all(node.args)
        return build.restate(node, [value, valid, *place, *indices], node.op.moved_to(copy))


class _Distributor(NestRewriter):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.scheduler, self.may_repeat = scheduler, scheduler.target.repeats_stages

    def effects(self, region: Region) -> None:
        self.statements([], region.effects)

    def statements(self, nest: list[Level], effects: Sequence[Node]) -> None:
        """Each parallel loop is spread on its own. What stands between them shares a stage, as far as it can."""
        runs = linked_runs(effects)
        if nest and any(len(run) > 1 for run in runs):
            return self.launch(nest, effects)
        waiting: list[Node] = []
        for run in runs:
            is_parallel = len(run) == 1 and control.is_parallel(run[0])
            is_repeat = not nest and len(run) == 1 and self.may_repeat and choose_repeat(run[0], self.scheduler)
            if waiting and (is_parallel or is_repeat or reads_too_early(waiting + run)):
                self.launch(nest, waiting)
                waiting = []
            if is_parallel:
                self.statements([*nest, Level.of(run[0])], run[0].regions[0].effects)
            elif is_repeat:
                self.repeat(run[0])
            else:
                waiting += run
        if waiting:
            self.launch(nest, waiting)

    def repeat(self, loop: Node) -> None:
        """Each step of an ordered loop launches the stages of its body."""

        def step(counter: Node) -> None:
            body = build.region((), lambda: inline(loop.regions[0], [counter]))
            self.statements([], body.effects)

        self.may_repeat = False
        build.control(loop.op, loop.args, [step])
        self.may_repeat = True

    def launch(self, nest: list[Level], effects: Sequence[Node]) -> None:
        for grid in choose_grids(nest, effects, self.scheduler):
            homes = {
                buffer: self.temporary(buffer.name, buffer.dtype, (*(level.steps for level in levels), *buffer.shape))
                for buffer, levels in grid.private.items()
            }
            self.emit(grid, effects, homes)
            for buffer, home in homes.items():
                self.statements([], add_whole(buffer, home, self.scheduler.target))

    def emit(self, grid: Grid, effects: Sequence[Node], homes: dict[Buffer, Buffer]) -> None:
        """`homes` has, for each buffer with private copies, the temporary that holds them."""
        unit = Level(ops.Loop(), (build.index(0), build.index(1)), (build.param(build.index(0).type),))
        parallel, strided, serial = grid.parallel or [unit], grid.strided, grid.serial

        def number(level: Level) -> Node:
            return level.params[0] // level.step if isinstance(level.op, ops.Sweep) else level.params[0] - level.args[0]

        def inside(outer: Substitution, _: list[Level]) -> None:
            known = {param: outer(param) for level in parallel for param in level.params}
            private = {own: (homes[own], outer.all(map(number, levels))) for own, levels in grid.private.items()}

            def innermost(known: dict[Node, Node]) -> None:
                levels = [
                    dataclasses.replace(level, args=tuple(Substitution(known).all(level.args))) for level in serial
                ]

                def body(mapped: Substitution, _: list[Level]) -> None:
                    both = known | {param: mapped(param) for level in serial for param in level.params}
                    _Redirect(both, private, set(grid.dropped)).inline(Region((), tuple(effects), ()), ())

                reopen(levels, body, on_grid=False)

            if strided is None:
                return innermost(known)
            parts, part = parallel[-1].steps, known[parallel[-1].params[0]]
            args, step = outer.all(strided.args), strided.step
            count = build.ceil_div(outer(strided.length), step)

            def each(k: Node) -> None:
                block = k * parts + part
                own = [args[0] + block] if isinstance(strided.op, ops.Loop) else chunk_of(block, step, args[0])
                innermost(known | dict(zip(strided.params, own)))

            build.loop(0, build.ceil_div(count - part, parts), (), each)

        reopen(parallel, inside, on_grid=True)


def chunk_of(block: Node, step: int, length: Node) -> list[Node]:
    """The start and the size of one block of a sweep."""
    return [block * step, build.emit(ops.Extent(step), length - block * step)]


def distribute(program: Program, scheduler: Scheduler) -> Program:
    return _Distributor(scheduler).program(program)
