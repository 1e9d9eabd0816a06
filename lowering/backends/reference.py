"""The reference: the logical program, as traced, on NumPy. It defines the meaning, and shares no pass with the others.

Pure values are computed when first needed, so an access behind a branch that is not taken never happens.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lowering.errors import IntentError
from lowering.ir.nodes import Node, Program, Region
from lowering.ir.shapes import access
from lowering.ir.table import OPS, Kind
from lowering.ir.types import Buffer, Shape

Array = np.ndarray[Any, Any]
Cutter = Callable[[int], Iterable[int]]
"""Given a length, the places where its chunks start."""
_COMBINE = {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def every(chunk: int) -> Cutter:
    return lambda length: range(0, length, chunk)


def at_random(seed: int, longest: int = 16) -> Cutter:
    generator = np.random.default_rng(seed)

    def cut(length: int) -> Iterable[int]:
        start = 0
        while start < length:
            yield start
            start += int(generator.integers(1, longest + 1))

    return cut


class Interpreter:
    def __init__(self, memory: dict[Buffer, Array], cutter: Cutter) -> None:
        self.memory, self.cutter = memory, cutter
        self.frames: list[tuple[frozenset[Node], dict[Node, Any]]] = [(frozenset(), {})]
        self.clock = 0
        self.parallel: list[list[int]] = []
        """For each open parallel loop, the clock when it began and when its current iteration began."""
        self.stamps: dict[Buffer, Array] = {}

    def value(self, node: Node) -> Any:
        """A node's array, kept in the outermost frame where it is fixed. Control flow gives a list."""
        values = next((own for bound, own in reversed(self.frames) if not node.free.isdisjoint(bound)), self.frames[0][1])
        if node not in values:
            values[node] = self.compute(node)
        return values[node]

    def call(self, region: Region, args: Sequence[Any]) -> list[Array]:
        self.frames.append((region.bound, dict(zip(region.params, map(np.asarray, args)))))
        try:
            for effect in region.effects:
                self.value(effect)
            return [self.value(result) for result in region.results]
        finally:
            self.frames.pop()

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(d if isinstance(d, int) else int(self.value(d)) for d in shape)

    def compute(self, node: Node) -> Any:
        args = [self.value(arg) for arg in node.args]
        match node.op:
            case "const":
                return np.asarray(node.attrs["value"], node.dtype.numpy)
            case "result":
                return args[0][node.attrs["index"]]
            case "print":
                return print(node.attrs["text"].format(*args))
            case "load" | "take" | "store" | "put":
                return self.access(node, args)
        if node.kind is Kind.CONTROL:
            return self.control(node, args)
        attrs = {**node.attrs, "shape": self.shape(node.shape)} if "shape" in node.attrs else node.attrs
        if node.op not in ("bitcast", "view", "broadcast", "reshape"):
            # 16-bit floats compute in f32 and round once.
            args = [x.astype(np.float32) if arg.dtype.is_float and x.itemsize == 2 else x for arg, x in zip(node.args, args)]
        array = OPS[node.op].array
        assert array is not None
        return np.asarray(array(np, *args, **attrs)).astype(node.dtype.numpy, copy=False)

    def chunks(self, length: int) -> list[tuple[int, int]]:
        starts = list(self.cutter(length))
        return [(start, end - start) for start, end in zip(starts, [*starts[1:], length])]

    def control(self, node: Node, args: list[Array]) -> list[Array]:
        first = node.regions[0]
        if node.op == "if":
            return self.call(node.regions[0 if args[0] else 1], ())
        if node.op == "while":
            while self.call(first, args)[0]:
                args = self.call(node.regions[1], args)
            return args
        if node.op == "loop":
            steps: Iterable[tuple[int, ...]] = ((i,) for i in range(int(args[0]), int(args[1])))
            carried = args[2:]
        else:
            steps, carried = self.chunks(int(args[0])), args[1:]
        if node.attrs.get("parallel"):
            self.parallel.append([self.clock + 1, 0])
            for step in steps:
                self.clock = self.parallel[-1][1] = self.clock + 1
                self.call(first, step)
            self.parallel.pop()
            return []
        for step in steps:
            if node.op == "fold":
                carried = self.call(node.regions[1], [*carried, *self.call(first, step)])
            else:
                carried = self.call(first, [*step, *carried])
        return carried

    def access(self, node: Node, args: list[Array]) -> Array | None:
        count = len(access(node)[1])
        valid, *indices = args[len(args) - count - 1 :]
        buffer = node.attrs.get("buffer")
        array = self.memory[buffer] if buffer else args[0]
        rest = array.shape[count:]
        indices += [np.arange(n).reshape((n,) + (1,) * (len(rest) - k - 1)) for k, n in enumerate(rest)]
        value = args[node.op == "put"] if node.op in ("store", "put") else valid
        for axis, (index, length) in enumerate(zip(indices[:count], array.shape)):
            outside = (index < 0) | (index >= length)
            if outside.any():
                wrong, index, *_ = np.broadcast_arrays(outside & valid, index, value, *indices)
                if wrong.any():
                    what = f"'{buffer.name}'" if buffer else "this value"
                    message = f"index {index[wrong][0]} is out of bounds for axis {axis} of {what}, whose length is {length}"
                    raise IntentError(message, node.source)
        valid, value, *indices = np.broadcast_arrays(valid, value, *indices)
        chosen = Ellipsis if valid.all() else valid
        places = tuple(index[chosen] for index in indices)
        if node.op in ("load", "take"):
            found = np.zeros(valid.shape, array.dtype)
            if valid.any():
                found[chosen] = array[places]
            return found
        if node.op == "put":
            array = array.copy()
        if valid.any():
            flat = np.broadcast_to(np.ravel_multi_index(places, array.shape) if places else 0, value[chosen].shape).ravel()
            self.write(node, array.reshape(-1), flat, value[chosen].ravel())
        return array if node.op == "put" else None

    def write(self, node: Node, array: Array, places: Array, values: Array) -> None:
        combine = node.attrs.get("combine", "add")
        if combine in _COMBINE:
            _COMBINE[combine].at(array, places, values)
            return
        if combine is None:
            self.check_conflicts(node, places)
        array[places] = values

    def check_conflicts(self, node: Node, places: Array) -> None:
        buffer = node.attrs["buffer"]
        if buffer not in self.stamps:
            self.stamps[buffer] = np.zeros(buffer.size, np.int64)
        stamps = self.stamps[buffer]
        earlier = stamps[places]
        stamps[places] = order = np.arange(len(places))
        checks = [("two elements of this store", stamps[places] != order)]
        checks += [("two parallel iterations", (earlier >= began) & (earlier < now)) for began, now in self.parallel]
        stamps[places] = self.clock
        for who, clash in checks:
            if clash.any():
                where = [int(k) for k in np.unravel_index(places[clash][0], buffer.shape)]
                message = f"conflicting writes: {who} both write {buffer.name}{where}; use I.scatter_reduce to combine them"
                raise IntentError(message, node.source)


def initial_memory(program: Program, arrays: Sequence[Any]) -> dict[Buffer, Array]:
    memory = {buffer: np.asarray(array) for buffer, array in zip(program.inputs, arrays, strict=True)}
    for buffer in program.outputs + program.temporaries:
        start = memory[buffer.initial] if buffer.initial else np.zeros(buffer.shape, buffer.dtype.numpy)
        memory[buffer] = np.array(start, order="C")
    return memory


def run(program: Program, arrays: Sequence[Any], cutter: Cutter | None = None) -> list[Array]:
    memory = initial_memory(program, arrays)
    with np.errstate(all="ignore"):
        Interpreter(memory, cutter or every(128)).call(program.body, ())
    return [memory[buffer] for buffer in program.outputs]
