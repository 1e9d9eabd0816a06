"""Answer what a program asks about its target, and keep the branch that the answer picks.

    if gathers(): network(x) else: counting(x)      ->      network(x)

Whoever asks promises that both branches give one value.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.ir.nodes import Program, postorder
from lowering.ir.rewrite import Rewriter
from lowering.ir.types import BOOL
from lowering.schedule.scheduler import Scheduler


def specialize(program: Program, scheduler: Scheduler) -> Program:
    question = build.emit(ops.Gathers())
    if question not in postorder(program.body.roots):
        return program
    return Rewriter({question: build.const(scheduler.target.gathers, BOOL)}).program(program)
