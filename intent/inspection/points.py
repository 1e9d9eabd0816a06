"""Evaluates a plan's control, its loop bounds and conditions, at many iterations at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from intent.runtime.signature import is_shape
from lowering import ops
from lowering.backends.reference import Interpreter, every
from lowering.errors import IntentError
from lowering.ir.intervals import lower, upper
from lowering.ir.nodes import Node, Program, buffers, cached, postorder
from lowering.ir.types import Buffer, NumpyArray

BATCH = 1 << 16


class Carried(Exception):
    """The control depends on what earlier iterations computed, so only a run can tell."""


class ControlBuffers:
    """The buffers that control reads. A temporary is filled on first use, by running the stages that write it."""

    def __init__(self, plan: Program, arrays: Sequence[Any]) -> None:
        self.stages = plan.body.effects
        self.writes = {stage: buffers([stage], ops.Store) for stage in self.stages}
        self.given = dict(zip(plan.inputs, arrays))
        self.arrays: dict[Buffer, NumpyArray] = {}
        self.done: set[Node] = set()
        self.tables: dict[tuple[Node, Node], NumpyArray] = {}

    def allocate(self, buffer: Buffer) -> NumpyArray:
        if buffer not in self.arrays:
            if buffer.home is not buffer:
                self.arrays[buffer] = self.allocate(buffer.home)
            elif buffer.writable:
                first = self.allocate(buffer.initial) if buffer.initial else np.zeros(buffer.shape, buffer.dtype.numpy)
                self.arrays[buffer] = np.array(first, order="C")
            elif is_shape(self.given[buffer]):
                raise IntentError(
                    f"which blocks run depends on the values of '{buffer.name}', and only its shape was given"
                )
            else:
                self.arrays[buffer] = np.asarray(self.given[buffer])
        return self.arrays[buffer]

    def read(self, buffer: Buffer, stage: Node) -> NumpyArray:
        """What `stage` finds in a buffer."""
        writers = [other for other in self.stages if buffer.home in self.writes[other]]
        if writers and self.stages.index(writers[-1]) >= self.stages.index(stage):
            raise Carried
        for writer in writers:
            if writer not in self.done:
                for used in buffers([writer]):
                    self.allocate(used) if used in self.writes[writer] else self.read(used, writer)
                Interpreter(self.arrays, every(1)).value(writer)
                self.done.add(writer)
        return self.allocate(buffer)


def _at_rank(x: NumpyArray, rank: int) -> NumpyArray:
    return x.reshape(x.shape[:1] + (1,) * (rank + 1 - x.ndim) + x.shape[1:])


def _gather(source: NumpyArray, valid: NumpyArray, indices: Sequence[NumpyArray], node: Node) -> NumpyArray:
    fill = math.nan if node.dtype.is_float else 0
    inside = np.ones((1,) * (node.rank + 1), bool)
    for index, length in zip(indices, source.shape):
        inside = inside & (index >= 0) & (index < length)
    found = source[tuple(np.clip(index, 0, n - 1) for index, n in zip(indices, source.shape))] if source.size else fill
    return np.where(valid, np.where(inside, found, np.asarray(fill, source.dtype)), np.zeros((), source.dtype))


@cached
def _widest(node: Node) -> int:
    """The elements of the largest value on the way to this one."""
    return max(math.prod(map(upper, type.shape)) for value in postorder([node]) for type in value.types)


class Points:
    """Iterations of the loops around a place in a stage. Each value has a leading axis, over the points or of 1."""

    def __init__(
        self, memory: ControlBuffers, stage: Node, weight: NumpyArray, counters: dict[Node, NumpyArray]
    ) -> None:
        self.memory, self.stage, self.counters = memory, stage, counters
        self.weight = weight
        """How many iterations each point stands for."""
        self.values: dict[Node, NumpyArray] = dict(counters)

    def __len__(self) -> int:
        return len(self.weight)

    def pick(self, chosen: NumpyArray | slice, counters: dict[Node, NumpyArray] | None = None) -> Points:
        kept = {node: x[chosen] for node, x in self.counters.items()}
        return Points(self.memory, self.stage, self.weight[chosen], kept | (counters or {}))

    def iterations(self, counter: Node, begin: NumpyArray, trips: NumpyArray) -> Iterator[Points]:
        """The iterations of a loop at every point, a batch at a time."""
        ends = np.cumsum(trips)
        for first in range(0, int(ends[-1]), BATCH):
            flat = np.arange(first, min(first + BATCH, ends[-1]))
            owner = np.searchsorted(ends, flat, side="right")
            yield self.pick(owner, {counter: (begin + trips - ends)[owner] + flat})

    def scalars(self, node: Node) -> NumpyArray:
        return np.broadcast_to(self.value(node), len(self))

    def value(self, node: Node) -> NumpyArray:
        if node not in self.values:
            x = self.reduced(node) if isinstance(node.op, ops.Reduce) and not node.rank else self.compute(node)
            x = np.asarray(x).astype(node.dtype.numpy, copy=False)
            self.values[node] = np.broadcast_to(x, x.shape[:1] + node.shape)
        return self.values[node]

    def reduced(self, node: Node) -> NumpyArray:
        """A chunk's least segment id is the same for every tile, so a value with few counters goes in a table."""
        own = sorted((x for x in node.free if x in self.counters), key=lambda x: x.serial)
        lengths = [upper(x) - lower(x) + 1 for x in own]
        if len(own) == len(self.counters) or math.prod(lengths) > BATCH:
            return self.in_pieces(node)
        if (node, self.stage) not in self.memory.tables:
            grid = np.indices(lengths).reshape(len(own), math.prod(lengths))
            counters = {x: lower(x) + row for x, row in zip(own, grid)}
            everywhere = Points(self.memory, self.stage, np.ones(math.prod(lengths), np.int64), counters)
            self.memory.tables[node, self.stage] = everywhere.in_pieces(node).reshape(lengths)
        return np.atleast_1d(self.memory.tables[node, self.stage][tuple(self.counters[x] - lower(x) for x in own)])

    def in_pieces(self, node: Node) -> NumpyArray:
        step = max(1, 16 * BATCH // max(_widest(node), 1))
        pieces = (self.pick(slice(first, first + step)) for first in range(0, len(self), step))
        return np.concatenate([np.broadcast_to(piece.compute(node), len(piece)) for piece in pieces])

    def compute(self, node: Node) -> Any:
        """The points run along a new first axis."""
        op, rank = node.op, node.rank
        if isinstance(op, ops.Const):
            return np.asarray([op.value], node.dtype.numpy)
        if not isinstance(op, ops.Elementwise | ops.Movement | ops.Span | ops.Reduce | ops.Load):
            return self.one_by_one(node)
        args = [self.value(arg) for arg in node.args]
        match op:
            case ops.Span():
                return args[0][:, None] + op.evaluate(np, np.int64(0))
            case ops.Broadcast():
                return _at_rank(args[0], rank)
            case ops.Reshape():
                return args[0].reshape(len(args[0]), *op.shape)
            case ops.Load():
                valid, *indices = (_at_rank(x, rank) for x in args)
                return _gather(self.memory.read(op.buffer, self.stage), valid, indices, node)
            case ops.View():
                return ops.View((0, *(None if k is None else k + 1 for k in op.dims))).evaluate(np, *args)
            case ops.Reduce():
                return ops.Reduce(op.combine, tuple(k + 1 for k in op.axes)).evaluate(np, *args)
        return op.evaluate(np, *(_at_rank(x, rank) for x in args))

    def one_by_one(self, node: Node) -> NumpyArray:
        params = [x for x in node.free if isinstance(x.op, ops.Param)]
        if any(x not in self.counters for x in params) or any(
            x.effect and not isinstance(x.op, ops.Load) for x in node.free
        ):
            raise Carried
        arrays = {buffer: self.memory.read(buffer, self.stage) for buffer in buffers([node], ops.Load)}
        interpreter = Interpreter(arrays, every(1))
        found = []
        for point in range(len(self) if params else 1):
            interpreter.frames[1:] = [(node.free, {x: np.asarray(self.counters[x][point]) for x in params})]
            found.append(interpreter.value(node))
        return np.stack(found)
