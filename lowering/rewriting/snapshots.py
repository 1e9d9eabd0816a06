"""Reading memory that a statement has not yet written from a *snapshot*: the argument it starts from, or a copy."""

from __future__ import annotations

from collections.abc import Iterator

from lowering import build, ops
from lowering.ir.nodes import Node, Program, buffer_of, buffers
from lowering.ir.types import Buffer
from lowering.ops import control
from lowering.ops.access import is_ordered
from lowering.rewriting.materialise import Materialiser


def early_loads(effects: tuple[Node, ...], stored: set[Buffer]) -> Iterator[Node]:
    """Those that no store among the effects can come before, and that read no buffer in `stored`."""
    for effect in effects:
        if isinstance(effect.op, ops.Load) and buffer_of(effect) not in stored:
            yield effect
        after = stored | set(buffers([effect], ops.Store))
        runs_once = isinstance(effect.op, ops.If) or control.is_parallel(effect)
        for region in effect.regions:
            yield from early_loads(region.effects, stored if runs_once else after)
        stored = after


class Snapshotter(Materialiser):
    def __init__(self, program: Program, loads: set[Node]) -> None:
        super().__init__()
        self.loads = loads
        self.snapshots = {own: own.initial for own in program.outputs if own.initial in program.inputs}

    def statement(self, statement: Node) -> None:
        self.lookup(statement)
        for buffer in buffers([statement], ops.Store):
            self.snapshots.pop(buffer, None)

    def visit(self, node: Node) -> Node:
        if node not in self.loads:
            return super().visit(node)
        buffer = buffer_of(node)
        source = self.snapshots[buffer] = self.snapshots.get(buffer) or self.snapshot(buffer)
        return build.emit(ops.Load(source), *self.all(node.args))


def changed_in_order(program: Program) -> set[Buffer]:
    return {buffer_of(node) for node in program.body.reached if is_ordered(node)}


def read_arguments(program: Program) -> Program:
    """Only the snapshots that need no copy, and only for loads that a loop takes apart."""
    takes = (node for node in program.body.reached if isinstance(node.op, ops.Take))
    taken = {own for node in takes for own in node.args[0].free}
    early = early_loads(program.body.effects, changed_in_order(program))
    updated = {own for own in program.outputs if own.initial in program.inputs}
    loads = {load for load in early if load in taken and buffer_of(load) in updated}
    return Snapshotter(program, loads).program(program) if loads else program
