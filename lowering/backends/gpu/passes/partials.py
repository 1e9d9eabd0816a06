"""A reduction along several axes, to too few results for the workers, is taken in two steps.

    y[:] = sum(pairs, axes=(1, 2))      ->      partial[:, :] = sum(pairs, axes=(2,))
                                                y[:] = sum(partial, axes=(1,))

Every element of the first can go to another worker. It is no larger than the arrays that the terms come from. Only the
order of the terms changes.
"""

from __future__ import annotations

from lowering import build, ops
from lowering.analysis.exponents import sums_in_exponents
from lowering.analysis.work import elements
from lowering.ir.nodes import Node, Program, buffers
from lowering.rewriting.materialise import Materialiser
from lowering.schedule.features import Work
from lowering.schedule.sites import Scheduler
from lowering.thresholds import VECTOR, WORTH_A_WORKER


class _Partials(Materialiser):
    def __init__(self, workers: int, ordered: set[Node]) -> None:
        super().__init__()
        self.workers, self.ordered = workers, ordered

    def kept(self, reduction: Node) -> int:
        """How many of its first axes are left for the second step."""
        shape, axes = reduction.args[0].shape, reduction.op_as(ops.Reduce).axes
        if len(axes) < 2 or not all(isinstance(length, int) for length in shape):
            return 0
        if self.items * Work([reduction]).total < self.workers * WORTH_A_WORKER:
            return 0
        count, results = 0, self.items * elements(reduction.shape)
        most = max((buffer.size for buffer in buffers([reduction])), default=0)
        for axis in axes[:-1]:
            if results >= self.workers * VECTOR or results * elements(shape[axis : axis + 1]) > most:
                break
            count, results = count + 1, results * elements(shape[axis : axis + 1])
        return count

    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if not isinstance(new.op, ops.Reduce) or new.dtype.is_narrow_float or node in self.ordered:
            return new
        count, (combine, axes) = self.kept(new), (new.op.combine, new.op.axes)
        if not count or not self.can_materialise(partial := build.reduce(new.args[0], combine, axes[count:])):
            return new
        return build.reduce(self.materialise([partial])[0], combine, axes[:count])


def store_partials(program: Program, scheduler: Scheduler) -> Program:
    ordered = sums_in_exponents(program) if scheduler.options.repeats_scores else set()
    return _Partials(scheduler.machine.workers, ordered).program(program)
