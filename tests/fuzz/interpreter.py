"""Runs a program, at any point of the pipeline, on NumPy, and takes every liberty that a back end may take.

Parallel iterations run last first. Each sum rounds in a direction of its own, so one that is computed twice has other
bits the second time. A buffer that is said to be filled starts as rubbish.
"""

import numpy as np

from lowering import ops
from lowering.backends import reference
from lowering.ir.nodes import buffer_of
from lowering.ir.types import F32
from lowering.ops import control
from lowering.ops.access import access
from lowering.ops.contraction import labels


def _taken(array, indices):
    """The common read, without the reference's checks. None if it is not that."""
    if any(index.size == 0 or index.min() < 0 or index.max() >= length for index, length in zip(indices, array.shape)):
        return None
    if len(indices) == array.ndim or not any(index.ndim for index in indices):
        return np.array(array[tuple(indices)])
    return None


class Machine(reference.Interpreter):
    def __init__(self, memory, chunk):
        super().__init__(memory, reference.every(chunk))
        self.workers = {}
        """For each buffer that the current stage stores to, the grid item that last wrote each element."""
        self.item, self.is_in_stage = 0, False

    def compute(self, node):
        is_sum = isinstance(node.op, ops.Contract) or (isinstance(node.op, ops.Reduce) and node.op.combine is ops.ADD)
        result = super().compute(node)
        if not is_sum or node.dtype is not F32:
            return result
        terms = [self.value(arg).astype(np.float64) for arg in node.args[:2]]
        exact = np.einsum("{},{}->{}".format(*labels(node)), *terms) if terms[1:] else terms[0].sum(node.op.axes)
        way = np.float32(np.inf if node.serial % 2 else -np.inf)
        return np.where(np.isfinite(exact) & (exact != result), np.nextafter(result, way), result)

    def control(self, node, args):
        region = node.regions[0]
        if isinstance(node.op, ops.Fold):
            return self.folded(node, list(self.cut(node, int(args[0]))), list(args[1:]))
        if not isinstance(node.op, ops.Iteration) or not (node.op.parallel or getattr(node.op, "step", 0)):
            return super().control(node, args)
        if isinstance(node.op, ops.Loop):
            steps, carried = [(i,) for i in range(int(args[0]), int(args[1]))], args[2:]
        else:
            steps, carried = self.cut(node, int(args[0])), args[1:]
        is_stage = node.op.grid and not self.is_in_stage
        self.is_in_stage |= is_stage
        for step in reversed(steps) if control.is_parallel(node) else steps:
            self.item += bool(control.is_grid(node))
            carried = self.call(region, [*step, *carried])
        if is_stage:
            self.workers.clear()
            self.is_in_stage = False
        return carried

    def cut(self, node, length):
        if step := node.op.step:
            return [(start, min(step, length - start)) for start in range(0, length, step)]
        return self.chunks(length)

    def access(self, node, args):
        """Out of bounds, a load gives NaN or 0, and a store is dropped."""
        first = len(args) - len(access(node)[1])
        array = self.memory[buffer_of(node)] if isinstance(node.op, ops.Memory) else args[0]
        if not node.effect and not isinstance(node.op, ops.Put) and args[first - 1].all():
            found = _taken(array, args[first:])
            if found is not None and found.shape == self.shape(node.shape):
                return found
        inside = np.True_
        for index, length in zip(args[first:], array.shape):
            inside = inside & (index >= 0) & (index < length)
        valid = args[first - 1]
        if getattr(node.op, "inside", False) or inside.all():
            return super().access(node, args)
        found = super().access(node, [*args[: first - 1], valid & inside, *args[first:]])
        if isinstance(node.op, ops.Load | ops.Take) and node.dtype.is_float:
            return np.where(valid & ~inside, np.nan, found).astype(found.dtype)
        return found

    def write(self, node, array, places, values):
        if isinstance(node.op, ops.Store) and self.item:
            writers = self.workers.setdefault(buffer_of(node), np.zeros(array.size, int))
            assert np.isin(writers[places], (0, self.item)).all(), "wrong grid: two items write one element"
            writers[places] = self.item
        super().write(node, array, places, values)


def run(program, arrays, chunk):
    """`chunk` cuts the sweeps and folds that have no step yet."""
    memory = reference.initial_memory(program, arrays)
    for buffer in memory:
        if buffer in program.filled:
            memory[buffer][...] = 77
    with np.errstate(all="ignore"):
        Machine(memory, chunk).call(program.body, ())
    return [memory[buffer] for buffer in program.outputs]
