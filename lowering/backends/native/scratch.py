"""Where a stage keeps its stored values: in its worker's scratch memory, on the stack, or where a dead one lay."""

from __future__ import annotations

from lowering import ops
from lowering.backends.native.fusion import Dims, LoopNest, StoredValue, own_dims
from lowering.backends.native.lanes import width
from lowering.backends.native.llvm import LlvmFunction
from lowering.backends.native.memory import RESERVED
from lowering.backends.native.points import Storage, element_of
from lowering.cpus import Cpu
from lowering.ir.nodes import Node
from lowering.machine import LINE
from lowering.schedule.cost.lanes import CHAINS

_MOST_LOCALS = 64
"""They take up to 1 KiB each, and any thread's stack has room for so many."""


def reads_in_place(nest: LoopNest, dims: Dims) -> bool:
    """Whether each element of an operand is read just where the nest writes one."""
    return dims == own_dims(nest.node.shape) and not nest.shifts


class Scratch:
    def __init__(self, f: LlvmFunction, cpu: Cpu) -> None:
        self.f, self.cpu = f, cpu
        self.homes: dict[StoredValue, Storage] = {}
        self.top = self.peak = self.locals = 0

    def reserve(self, size: int) -> int:
        """Gives where so many bytes start."""
        start, self.top = self.top, self.top + size + -size % LINE
        self.peak = max(self.peak, self.top)
        return start

    def allocate(self, node: Node, lane: int | None, may_be_local: bool = False) -> Storage:
        """A value of a few vectors may lie on the stack, so that LLVM can keep it in registers."""
        element = element_of(node)
        size = {"i1": 1, "float": 4, "double": 8}.get(element) or int(element[1:]) // 8
        shape = [n for n in node.shape if isinstance(n, int)]
        strides, count = [0] * len(shape), 1
        for dim in sorted(range(len(shape)), key=lambda d: (d != lane, -d)):
            strides[dim] = count if shape[dim] != 1 else 0
            count *= shape[dim]
            if dim == lane:
                count += -count % width(count, self.cpu)
                # Rows that are a multiple of many lines apart would share a few sets of the cache.
                count += LINE // size * (count * size % (8 * LINE) == 0)
        if may_be_local and count * size <= CHAINS * self.cpu.vector_bytes and self.locals < _MOST_LOCALS:
            self.locals += 1
            return Storage(0, element, tuple(strides), lane, self.f.zeros(count * size + RESERVED))
        return Storage(self.reserve(count * size), element, tuple(strides), lane)

    def home(self, nest: LoopNest, tensor: StoredValue) -> Storage:
        is_in_a_loop = nest.frequency > 1 and nest.summed is None and not isinstance(nest.node.op, ops.Ordering)
        self.homes[tensor] = self.reused(nest, tensor) or self.allocate(tensor.node, tensor.lane, is_in_a_loop)
        return self.homes[tensor]

    def reused(self, nest: LoopNest, tensor: StoredValue) -> Storage | None:
        """The memory of an operand that dies here, and whose elements are read just where they are overwritten."""
        if nest.summed is not None or isinstance(tensor.node.op, ops.Put | ops.Sort):  # a sort reads its line again
            return None
        for other, _ in nest.reads:
            alike = other in self.homes and other.block is nest.block and other.shape == tensor.shape
            alike = alike and (other.lane, self.homes[other].element) == (tensor.lane, element_of(tensor.node))
            later = ((own, dims) for own, dims in other.readers if own.time >= nest.time)
            if alike and all(own is nest and reads_in_place(nest, dims) for own, dims in later):
                return self.homes[other]
        return None
