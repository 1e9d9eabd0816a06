"""Keep a backward pass's long tape in memory, on a target that would otherwise hold it in registers.

_, tape = for k, carrying state, tape:          for k, carrying state:  states[k] = state
  tape = put(tape, state, k)            ->      for k: ... states[n - 1 - k] ...
for k: ... take(tape, n - 1 - k) ...
"""

from __future__ import annotations

from lowering import ops
from lowering.analysis.work import Work
from lowering.ir.nodes import Node, Program, postorder
from lowering.passes.canonical.simplify import prune
from lowering.rewriting.records import Recorder, read_of_tape
from lowering.schedule.sites import Scheduler

_LONG_TAPE = 1 << 11


def _is_long(node: Node) -> bool:
    return isinstance(node.op, ops.Take) and Work(()).elements(node.args[0].shape) >= _LONG_TAPE


class _Taper(Recorder):
    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.loads: dict[tuple[Node, Node], Node] = {}

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not _is_long(new) or (reading := read_of_tape(new)) is None:
            return new
        tape = reading.loop, reading.value
        with self.within([level for level in self.nest if level.op.parallel]):
            if tape not in self.loads and self.can_record(reading.loop, [reading.value]):
                self.loads[tape] = self.record(reading.loop, [reading.value])[reading.value]
        return reading.at_step(self.loads[tape]) if tape in self.loads else new


def store_tapes(program: Program, scheduler: Scheduler) -> Program:
    if not any(map(_is_long, postorder(program.body.roots))):
        return program
    return prune(_Taper(scheduler.blocking.alignment).program(program))
