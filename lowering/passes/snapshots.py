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

from collections.abc import Callable, Iterator, Sequence

from lowering import build, ops
from lowering.analysis.matrices import has_large_product
from lowering.analysis.placement import may_not_end
from lowering.analysis.work import Work, is_light
from lowering.ir.nodes import Node, Origin, Program, Region, buffer_of, buffers, postorder
from lowering.ir.types import Buffer, Shape
from lowering.ops import control
from lowering.ops.access import is_ordered
from lowering.rewriting.nests import NestRewriter
from lowering.targets import Target


def _early_loads(effects: tuple[Node, ...], stored: set[Buffer]) -> Iterator[Node]:
    """Those that no store among the effects can come before, and that read no buffer in `stored`."""
    for effect in effects:
        if isinstance(effect.op, ops.Load) and buffer_of(effect) not in stored:
            yield effect
        after = stored | set(buffers([effect], ops.Store))
        runs_once = isinstance(effect.op, ops.If) or control.is_parallel(effect)
        for region in effect.regions:
            yield from _early_loads(region.effects, stored if runs_once else after)
        stored = after


def _read_by_scans(program: Program, target: Target) -> set[Origin | None]:
    loops = (node for node in postorder(program.body.roots) if isinstance(node.op, ops.Iteration) and node.types)
    return {own.origin for loop in loops if has_large_product([loop], target.alignment) for own in loop.free}


def _held_whole(shaped: Program, target: Target) -> set[Origin | None]:
    """The loads that stay long in tiles of any size, or of which parts are taken."""
    nodes = list(postorder(shaped.body.roots))
    work = Work((), {node.regions[0].params[1]: 1 for node in nodes if isinstance(node.op, ops.Chunked)})
    long = (node for node in nodes if isinstance(node.op, ops.Load) and work.elements(node.shape) > target.longest_row)
    taken = (own for node in nodes if isinstance(node.op, ops.Take) for own in node.args[0].free)
    return {node.origin for node in (*long, *taken)}


class _Copier(NestRewriter):
    def __init__(self, program: Program, loads: set[Node]) -> None:
        super().__init__()
        self.top, self.loads = program.body, loads
        self.snapshots = {own: own.initial for own in program.outputs if own.initial in program.inputs}

    def effects(self, region: Region) -> None:
        if region is not self.top:
            return super().effects(region)
        self.entered.update(region.effects)
        for statement in region.effects:
            self.lookup(statement)
            for buffer in buffers([statement], ops.Store):
                self.snapshots.pop(buffer, None)

    def snapshot(self, buffer: Buffer) -> Buffer:
        home = self.temporary(buffer.name, buffer.dtype, buffer.shape)

        def copy(start: Node, size: Node) -> None:
            shape: Shape = (size, *buffer.shape[1:])
            rows = [build.coordinate(shape, axis) + (0 if axis else start) for axis in range(len(shape))]
            build.store(home, rows, build.load(buffer, rows))

        with build.setting(regions=build.state.regions[: self.root]):
            tiles = ops.Sweep(parallel=True, role=ops.Role.TILE)
            build.control(tiles, [build.index(buffer.shape[0])], [copy])
        return home.finished()

    def visit(self, node: Node) -> Node:
        if node not in self.loads:
            return super().visit(node)
        buffer = buffer_of(node)
        source = self.snapshots[buffer] = self.snapshots.get(buffer) or self.snapshot(buffer)
        return build.emit(ops.Load(source), *self.all(node.args))


class _Selector(_Copier):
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


def _changed(program: Program) -> set[Buffer]:
    return {buffer_of(node) for node in postorder(program.body.roots) if is_ordered(node)}


def read_arguments(program: Program) -> Program:
    """Only the snapshots that need no copy, and only for loads that a loop takes apart."""
    takes = (node for node in postorder(program.body.roots) if isinstance(node.op, ops.Take))
    taken = {own for node in takes for own in node.args[0].free}
    early = _early_loads(program.body.effects, _changed(program))
    updated = {own for own in program.outputs if own.initial in program.inputs}
    loads = {load for load in early if load in taken and buffer_of(load) in updated}
    return _Copier(program, loads).program(program) if loads else program


def take_snapshots(program: Program, target: Target, shape: Callable[[Program], Program]) -> Program:
    """`shape` cuts a program into tiles and chunks, which shows the loads that can stay as they are."""
    if not target.stages_scans:
        return program
    changed = _changed(program)
    loads = (load for statement in program.body.effects for load in _early_loads((statement,), changed))
    early = [load for load in loads if load.rank and buffer_of(load).shape]
    if not early:
        return program
    wanted = _read_by_scans(program, target) | _held_whole(shape(program), target)
    chosen = {load for load in early if load.origin in wanted}
    return _Selector(program, chosen).program(program) if chosen else program
