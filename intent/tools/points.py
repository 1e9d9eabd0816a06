"""Evaluates a plan's control, its loop bounds and conditions, at many iterations at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from intent.tools.samples import is_shape
from lowering.backends.reference import Array, Interpreter, every
from lowering.errors import IntentError
from lowering.ir.nodes import Node, Program, buffers
from lowering.ir.table import OPS, Kind
from lowering.ir.types import Buffer


class Carried(Exception):
    """The control depends on what earlier iterations computed, so only a run can tell."""


class Memory:
    """The buffers that control reads. A temporary is filled on first use, by running the stages that write it."""

    def __init__(self, plan: Program, arrays: Sequence[Any]) -> None:
        self.stages = plan.body.effects
        self.writes = {stage: buffers([stage], "store") for stage in self.stages}
        self.given = dict(zip(plan.inputs, arrays))
        self.arrays: dict[Buffer, Array] = {}
        self.done: set[Node] = set()

    def allocate(self, buffer: Buffer) -> Array:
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

    def read(self, buffer: Buffer, stage: Node) -> Array:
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


def _at_rank(x: Array, rank: int) -> Array:
    return x.reshape(x.shape[:1] + (1,) * (rank + 1 - x.ndim) + x.shape[1:])


def _gather(source: Array, valid: Array, indices: Sequence[Array], node: Node) -> Array:
    fill = math.nan if node.dtype.is_float else 0
    inside = np.ones((1,) * (node.rank + 1), bool)
    for index, length in zip(indices, source.shape):
        inside = inside & (index >= 0) & (index < length)
    found = source[tuple(np.clip(index, 0, n - 1) for index, n in zip(indices, source.shape))] if source.size else fill
    return np.where(valid, np.where(inside, found, np.asarray(fill, source.dtype)), np.zeros((), source.dtype))


class Points:
    """Iterations of the loops around a place in a stage. Each value has a leading axis, over the points or of 1."""

    def __init__(self, memory: Memory, stage: Node, weight: Array, counters: dict[Node, Array]) -> None:
        self.memory, self.stage, self.counters = memory, stage, counters
        self.weight = weight
        """How many iterations each point stands for."""
        self.values: dict[Node, Array] = dict(counters)
        self.outer: tuple[Points, Array] | None = None

    def __len__(self) -> int:
        return len(self.weight)

    def pick(self, chosen: Array, counters: dict[Node, Array] | None = None) -> Points:
        kept = {node: x[chosen] for node, x in self.counters.items()}
        inner = Points(self.memory, self.stage, self.weight[chosen], kept | (counters or {}))
        inner.outer = self, chosen
        return inner

    def iterations(self, counter: Node, begin: Array, trips: Array, batch: int) -> Iterator[Points]:
        """The iterations of a loop at every point, at most `batch` at a time."""
        ends = np.cumsum(trips)
        for first in range(0, int(ends[-1]), batch):
            flat = np.arange(first, min(first + batch, ends[-1]))
            owner = np.searchsorted(ends, flat, side="right")
            yield self.pick(owner, {counter: (begin + trips - ends)[owner] + flat})

    def scalars(self, node: Node) -> Array:
        return np.broadcast_to(self.value(node), len(self))

    def value(self, node: Node) -> Array:
        if node not in self.values:
            if self.outer and all(x in self.outer[0].counters for x in node.free if x.op == "param"):
                x = self.outer[0].value(node)
                self.values[node] = x if len(x) == 1 else x[self.outer[1]]
            else:
                x = np.asarray(self.compute(node)).astype(node.dtype.numpy, copy=False)
                self.values[node] = np.broadcast_to(x, x.shape[:1] + node.shape)
        return self.values[node]

    def compute(self, node: Node) -> Any:
        attrs, rank = node.attrs, node.rank
        if node.op == "const":
            return np.asarray([attrs["value"]], node.dtype.numpy)
        if (
            node.op not in ("span", "view", "broadcast", "reshape", "reduce", "load")
            and node.kind is not Kind.ELEMENTWISE
        ):
            return self.one_by_one(node)
        args = [self.value(arg) for arg in node.args]
        array = OPS[node.op].array
        match node.op:
            case "span":
                return args[0][:, None] + np.arange(attrs["shape"][0])
            case "broadcast":
                return _at_rank(args[0], rank)
            case "reshape":
                return args[0].reshape(len(args[0]), *attrs["shape"])
            case "load":
                valid, *indices = (_at_rank(x, rank) for x in args)
                return _gather(self.memory.read(attrs["buffer"], self.stage), valid, indices, node)
            case "view":
                attrs = {"dims": (0, *(None if k is None else k + 1 for k in attrs["dims"]))}
            case "reduce":
                attrs = {**attrs, "axes": tuple(k + 1 for k in attrs["axes"])}
            case _:
                args = [_at_rank(x, rank) for x in args]
        assert array is not None
        return array(np, *args, **attrs)

    def one_by_one(self, node: Node) -> Array:
        params = [x for x in node.free if x.op == "param"]
        if any(x not in self.counters for x in params) or any(x.effect and x.op != "load" for x in node.free):
            raise Carried
        arrays = {buffer: self.memory.read(buffer, self.stage) for buffer in buffers([node], "load")}
        interpreter = Interpreter(arrays, every(1))
        found = []
        for point in range(len(self) if params else 1):
            interpreter.frames[1:] = [(node.free, {x: np.asarray(self.counters[x][point]) for x in params})]
            found.append(interpreter.value(node))
        return np.stack(found)
