"""Make every top-level statement a stage, and put on its grid the parallel loops whose iterations share no memory.

    sweep queries, parallel:                  grid head:
      sweep keys, parallel:           ->        sweep queries:
        dq[queries] += ...                        sweep keys:
        dk[keys] += ...                             ...

Parallel loops may be reordered and split apart. Where too few are free of conflicts, the buffers in conflict get a
private copy for each worker, summed by a later stage; the copies are fixed, so the bits are the same on every run.

Reordering can bring a value that belongs to one loop, such as a sum for each query, inside another. An earlier stage
may then store it for all the iterations that need it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial

from lowering import build, ops
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.rewrite import Substitution, inline, substitute
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.dynamic import true_shape
from lowering.ops.movement import coordinates
from lowering.options import Options
from lowering.passes.tiling.axes import find_axes
from lowering.passes.tiling.barriers import linked_runs, reads_too_early, store_across_barriers
from lowering.passes.tiling.sizes import apply_sizes
from lowering.rewriting.materialise import Materialiser
from lowering.rewriting.nests import Level, reopen
from lowering.schedule.sites import Scheduler
from lowering.schedule.space.grids import Grid, choose_grids, choose_one_stage, choose_repeat
from lowering.schedule.space.hoisting import choose_sums


def add_whole(buffer: Buffer, parts: Buffer, around: Scheduler) -> tuple[Node, ...]:
    """Tiled effects that add `parts` to the buffer, summed over any leading dimensions that the buffer lacks."""

    def body() -> None:
        shape, whole = true_shape(parts), true_shape(buffer)
        terms = build.load(parts.finished(), coordinates(shape))
        total = build.reduce(build.broadcast(terms, shape), ops.ADD, range(len(shape) - len(whole)))
        build.store(buffer, coordinates(whole), build.cast(total, buffer.dtype), combine=ops.ADD)

    scheduler = Scheduler(around.machine, around.blocking, Options())
    tiled = find_axes(Program("", (), (buffer,), build.region((), body)), scheduler)
    return apply_sizes(tiled, scheduler).body.effects


class _Redirect(Substitution):
    """Sends some buffers' stores to private copies, and drops those of others."""

    def __init__(
        self, known: dict[Node, Node], private: dict[Buffer, tuple[Buffer, list[Node]]], dropped: frozenset[Buffer]
    ) -> None:
        super().__init__(known)
        self.private, self.dropped = private, dropped

    def visit(self, node: Node) -> Node:
        buffer = node.op.buffer if isinstance(node.op, ops.Store) else None
        if buffer in self.dropped:
            return node
        if buffer not in self.private:
            return super().visit(node)
        (copy, place), (value, valid, *indices) = self.private[buffer], self.all(node.args)
        return build.restate(node, [value, valid, *place, *indices], node.op_as(ops.Store).moved_to(copy))


class _Distributor(Materialiser):
    def __init__(self, scheduler: Scheduler, may_repeat: bool) -> None:
        super().__init__()
        self.scheduler, self.may_repeat, self.is_in_repeat = scheduler, may_repeat, False
        self.copies: list[tuple[Buffer, Buffer]] = []

    def effects(self, region: Region) -> None:
        self.statements([], region.effects)

    def statements(self, nest: list[Level], effects: Sequence[Node]) -> None:
        """Each parallel loop is spread on its own. What stands between them shares a stage, as far as it can."""
        runs = linked_runs(effects)
        if nest and (any(len(run) > 1 for run in runs) or self.stay_together(nest, effects)):
            return self.launch(nest, effects)
        may_repeat = self.may_repeat and not nest and not self.is_in_repeat
        waiting: list[Node] = []
        for run in runs:
            is_parallel = len(run) == 1 and control.is_parallel(run[0])
            must_repeat = len(run) == 1 and not nest and reads_too_early(run)
            is_repeat = must_repeat or (may_repeat and len(run) == 1 and choose_repeat(run[0], self.scheduler))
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

    def stay_together(self, nest: list[Level], effects: Sequence[Node]) -> bool:
        has_choice = len(effects) > 1 and any(map(control.is_parallel, effects)) and not reads_too_early(effects)
        return has_choice and choose_one_stage(nest, effects, self.scheduler)

    def repeat(self, loop: Node) -> None:
        """Each step of an ordered loop launches the stages of its body."""

        def step(counter: Node) -> None:
            body = build.region((), lambda: inline(loop.regions[0], [counter]))
            self.statements([], body.effects)

        self.is_in_repeat = True
        build.control(loop.op, loop.args, [step])
        self.is_in_repeat = False
        self.add_copies()

    def add_copies(self) -> None:
        """Private copies go on summing through all the steps of a loop of stages."""
        while self.copies and not self.is_in_repeat:
            self.statements([], add_whole(*self.copies.pop(0), self.scheduler))

    def launch(self, nest: list[Level], effects: Sequence[Node]) -> None:
        grids = choose_grids(nest, effects, self.scheduler)
        repeated = () if self.is_in_repeat else choose_sums(nest, effects, grids, self.scheduler)
        loads = {value: self.kept(value, nest) for value in repeated}
        for grid in grids:
            homes = {
                own: self.temporary(own.name, own.dtype, (*(level.steps for level in levels), *true_shape(own)))
                for own, levels in grid.private.items()
            }
            self.emit(grid, effects, homes, loads)
            if grid.windows is not None:
                self.emit(grid, effects, homes, loads, takes_the_rest=True)
            self.copies += homes.items()
            self.add_copies()

    def kept(self, value: Node, nest: list[Level]) -> Node:
        """A load of the value, which a stage of its own stores."""
        home = self.home(value, nest)
        self.launch(list(home.place.levels), build.region((), lambda: home.store(value)).effects)
        return home.load()

    def emit(
        self,
        grid: Grid,
        effects: Sequence[Node],
        homes: dict[Buffer, Buffer],
        loads: dict[Node, Node],
        takes_the_rest: bool = False,
    ) -> None:
        """`homes` has the temporary that holds each buffer's private copies, and `loads` replaces the kept values.

        If it `takes_the_rest`, the first part alone runs the rows that lie in no window.
        """
        unit = Level(ops.Loop(), (build.index(0), build.index(1)), (build.param(build.index(0).type),))
        parallel, strided, serial = grid.parallel or [unit], grid.strided, grid.serial

        def number(level: Level) -> Node:
            return level.params[0] // level.step if isinstance(level.op, ops.Sweep) else level.params[0] - level.args[0]

        def inside(outer: Substitution, _: list[Level]) -> None:
            known = {param: outer(param) for level in parallel for param in level.params}
            private = {own: (homes[own], outer.all(map(number, levels))) for own, levels in grid.private.items()}

            def innermost(known: dict[Node, Node]) -> None:
                def body(mapped: Substitution, _: list[Level]) -> None:
                    both = known | {param: mapped(param) for level in serial for param in level.params}
                    both |= dict(zip(loads, substitute(loads.values(), both)))
                    _Redirect(both, private, grid.dropped).inline(Region((), tuple(effects), ()), ())

                levels = [dataclasses.replace(level, args=tuple(substitute(level.args, known))) for level in serial]
                reopen(levels, body, on_grid=None if self.scheduler.machine.spreads_ops else False)

            if strided is None:
                return innermost(known)
            parts, part = parallel[-1].steps, known[parallel[-1].params[0]]
            args, step = outer.all(strided.args), strided.step
            count = build.ceil_div(outer(strided.length), step)

            def one(block: Node) -> None:
                own = [args[0] + block] if isinstance(strided.op, ops.Loop) else chunk_of(block, step, args[0])
                row = known | dict(zip(strided.params, own))
                if grid.windows is None:
                    return innermost(row)
                (owner,) = substitute([grid.windows.owner(parts)], row)
                if takes_the_rest:
                    build.branch((owner >= 0) & (owner < parts), tuple, partial(innermost, row), ops.If(likely=True))
                else:
                    build.branch(build.equal(owner, part), partial(innermost, row), tuple)

            if grid.windows is not None:
                build.loop(0, count, (), one)
                return

            def turn(k: Node) -> None:
                first = (k * parts + part) * grid.run
                build.loop(first, build.minimum(first + grid.run, count), (), one) if grid.run > 1 else one(first)

            build.loop(0, build.ceil_div(build.ceil_div(count, grid.run) - part, parts), (), turn)

        alone = dataclasses.replace(parallel[-1], args=unit.args)
        reopen([*parallel[:-1], alone] if takes_the_rest else parallel, inside, on_grid=True)


def chunk_of(block: Node, step: int, length: Node) -> list[Node]:
    """The start and the size of one block of a sweep."""
    return [block * step, build.emit(ops.Extent(step), length - block * step)]


def distribute(program: Program, scheduler: Scheduler, may_repeat: bool = False) -> Program:
    """`may_repeat` lets each step of an ordered loop launch stages for speed, and not only where it must."""
    return _Distributor(scheduler, may_repeat).program(store_across_barriers(program))
