"""The reference: the logical program, as traced, on NumPy. It defines the meaning, and shares no pass with the others.

Pure values are computed when first needed, so an access behind a branch that is not taken never happens.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lowering import ops
from lowering.errors import IntentError, Source
from lowering.ir.nodes import Node, Program, Region, buffer_of
from lowering.ir.types import DTYPES, Buffer, NumpyArray, Shape
from lowering.ops import control
from lowering.ops.access import access, is_ordered, written

Chunking = Callable[[int], Iterable[int]]
"""Given a length, the places where its chunks start."""
_COMBINE = {ops.ADD: np.add, ops.MUL: np.multiply, ops.MAXIMUM: np.maximum, ops.MINIMUM: np.minimum}
_NARROW_FLOATS = frozenset(dtype.numpy for dtype in DTYPES.values() if dtype.is_narrow_float)
CHUNK = 128
"""Of a fold or a scan, unless the caller cuts it otherwise."""
_LONGEST_CHAIN = 64
_CLASH = "conflicting writes: {} both write {}; use I.scatter_reduce to combine them"
_RACE = "conflicting accesses: one parallel iteration reads {} and another writes it; use an ordered loop"


class NotANumber(IntentError, FloatingPointError):
    """A NaN reached a result while `stop_at_nan` was set."""


def every(chunk: int) -> Chunking:
    return lambda length: range(0, length, chunk)


def at_random(seed: int, longest: int = 16) -> Chunking:
    generator = np.random.default_rng(seed)

    def cut(length: int) -> Iterable[int]:
        start = 0
        while start < length:
            yield start
            start += int(generator.integers(1, longest + 1))

    return cut


class Interpreter:
    def __init__(self, memory: dict[Buffer, NumpyArray], cutter: Chunking) -> None:
        self.memory, self.cutter = memory, cutter
        self.frames: list[tuple[frozenset[Node], dict[Node, Any]]] = [(frozenset(), {})]
        self.clock = 0
        self.parallel: list[list[int]] = []
        """For each open parallel loop, the clock when it began and when its current iteration began."""
        self.written: dict[Buffer, NumpyArray] = {}
        """For each element, the clock at its last plain store."""
        self.read: dict[Buffer, NumpyArray] = {}
        """For each element, the clock at its first load in the outermost parallel loop."""

    def value(self, node: Node) -> Any:
        """A node's array, kept in the outermost frame where it is fixed. Control flow gives a list."""
        values = self.frames[0][1]
        for bound, own in self.frames:
            if not node.free.isdisjoint(bound):
                values = own
        if node not in values:
            values[node] = self.compute(node)
        return values[node]

    def call(self, region: Region, args: Sequence[Any]) -> list[NumpyArray]:
        if not region.bound:
            return [self.value(result) for result in region.results]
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
            case ops.Const():
                return np.asarray(node.op.value, node.dtype.numpy)
            case ops.Result():
                return args[0][node.op.index]
            case ops.Print():
                return print(node.op.text.format(*args))
            case ops.Assume():
                return self.assume(node, *args)
            case ops.Access():
                return self.access(node, args)
        if isinstance(node.op, ops.Control):
            return self.control(node, args)
        op = node.op.with_shape(self.shape(node.shape)) if isinstance(node.op, ops.Shaped) else node.op
        if not isinstance(op, ops.Movement | ops.Bitcast):
            args = [x.astype(np.float32) if x.dtype in _NARROW_FLOATS else x for x in args]
        return np.asarray(op.evaluate(np, *args)).astype(node.dtype.numpy, copy=False)

    def assume(self, node: Node, index: NumpyArray, length: NumpyArray) -> None:
        if (wrong := index[(index < 0) | (index >= length)]).size:
            where = f"{node.op_as(ops.Assume).place}, whose length is {length}"
            raise IntentError(f"a broken promise: index {wrong[0]} is out of bounds for {where}", node.source)

    def chunks(self, length: int) -> list[tuple[int, int]]:
        starts = list(self.cutter(length))
        return [(start, end - start) for start, end in zip(starts, [*starts[1:], length])]

    def control(self, node: Node, args: list[NumpyArray]) -> list[NumpyArray]:
        first = node.regions[0]
        if isinstance(node.op, ops.If):
            return self.call(node.regions[0 if args[0] else 1], ())
        if isinstance(node.op, ops.While):
            while self.call(first, args)[0]:
                args = self.call(node.regions[1], args)
            return args
        if isinstance(node.op, ops.Loop):
            steps: Iterable[tuple[int, ...]] = ((i,) for i in range(int(args[0]), int(args[1])))
            carried = args[2:]
        else:
            steps, carried = self.chunks(int(args[0])), args[1:]
        if control.is_parallel(node):
            self.parallel.append([self.clock + 1, 0])
            for step in steps:
                self.clock = self.parallel[-1][1] = self.clock + 1
                self.call(first, step)
            self.parallel.pop()
            return []
        if isinstance(node.op, ops.Fold):
            return self.folded(node, list(steps), carried)
        for step in steps:
            carried = self.call(first, [*step, *carried])
        return carried

    def folded(self, fold: Node, chunks: Sequence[tuple[int, ...]], identity: list[NumpyArray]) -> list[NumpyArray]:
        """Many chunks are combined in halves, so that rounding does not grow with their number."""
        summarize, combine = fold.regions
        if len(chunks) > _LONGEST_CHAIN:
            half = len(chunks) // 2
            earlier, later = (self.folded(fold, part, identity) for part in (chunks[:half], chunks[half:]))
            return self.call(combine, [*earlier, *later])
        summary = identity
        for chunk in chunks:
            summary = self.call(combine, [*summary, *self.call(summarize, chunk)])
        return summary

    def access(self, node: Node, args: list[NumpyArray]) -> NumpyArray | None:
        count = len(access(node)[1])
        valid, *indices = args[len(args) - count - 1 :]
        buffer = node.op.buffer if isinstance(node.op, ops.Memory) else None
        array = self.memory[buffer] if buffer else args[0]
        rest = array.shape[count:]
        indices += [np.arange(n).reshape((n,) + (1,) * (len(rest) - k - 1)) for k, n in enumerate(rest)]
        value = self.value(written(node)[0]) if isinstance(node.op, ops.Store | ops.Put) else valid
        for axis, (index, length) in enumerate(zip(indices[:count], array.shape)):
            outside = (index < 0) | (index >= length)
            if outside.any():
                wrong, index, *_ = np.broadcast_arrays(outside & valid, index, value, *indices)
                if wrong.any():
                    what = f"'{buffer.name}'" if buffer else "this value"
                    where = f"axis {axis} of {what}, whose length is {length}"
                    raise IntentError(f"index {index[wrong][0]} is out of bounds for {where}", node.source)
        valid, value, *indices = np.broadcast_arrays(valid, value, *indices)
        chosen = Ellipsis if valid.all() else valid
        places = tuple(index[chosen] for index in indices)

        def flat() -> NumpyArray:
            offsets = np.ravel_multi_index(places, array.shape) if places else 0
            return np.broadcast_to(offsets, valid[chosen].shape).ravel()

        if isinstance(node.op, ops.Load | ops.Take):
            found = np.zeros(valid.shape, array.dtype)
            if valid.any():
                found[chosen] = array[places]
                if node.effect and self.parallel:
                    self.note_load(node, flat())
            return found
        if isinstance(node.op, ops.Put):
            array = np.array(array, order="C")
        if valid.any():
            self.write(node, array.reshape(-1), flat(), value[chosen].ravel())
        return array if isinstance(node.op, ops.Put) else None

    def write(self, node: Node, array: NumpyArray, places: NumpyArray, values: NumpyArray) -> None:
        _, combine = written(node)
        if combine is ops.ADD and array.dtype == np.float32 and len(places) > _LONGEST_CHAIN:
            distinct, numbers = np.unique(places, return_inverse=True)
            array[distinct] += np.bincount(numbers, values)  # in f64
            return
        if combine is not None:
            _COMBINE[combine].at(array, places, values)
            return
        if not is_ordered(node):
            self.check_conflicts(node, places)
        array[places] = values

    def stamps(self, table: dict[Buffer, NumpyArray], node: Node) -> NumpyArray:
        buffer = buffer_of(node)
        if buffer not in table:
            table[buffer] = np.zeros(buffer.size, np.int64)
        return table[buffer]

    def refuse(self, node: Node, places: NumpyArray, message: str) -> None:
        if places.size:
            buffer = buffer_of(node)
            element = f"{buffer.name}{[int(k) for k in np.unravel_index(places[0], buffer.shape)]}"
            raise IntentError(message.format(element), node.source)

    def check_others(self, node: Node, table: dict[Buffer, NumpyArray], places: NumpyArray, message: str) -> None:
        """Refuse places that another iteration of an open parallel loop has stamped."""
        if buffer_of(node) in table:
            earlier = table[buffer_of(node)][places]
            for began, now in self.parallel:
                self.refuse(node, places[(earlier >= began) & (earlier < now)], message)

    def note_load(self, node: Node, places: NumpyArray) -> None:
        self.check_others(node, self.written, places, _RACE)
        stamps = self.stamps(self.read, node)
        stamps[places[stamps[places] < self.parallel[0][0]]] = self.clock

    def check_conflicts(self, node: Node, places: NumpyArray) -> None:
        self.check_others(node, self.written, places, _CLASH.format("two parallel iterations", "{}"))
        self.check_others(node, self.read, places, _RACE)
        stamps = self.stamps(self.written, node)
        stamps[places] = order = np.arange(len(places))
        self.refuse(node, places[stamps[places] != order], _CLASH.format("two elements of this store", "{}"))
        stamps[places] = self.clock


class NaNTracker(Interpreter):
    """Follows each NaN back to where it was made, and stops when one is stored. One that is masked is harmless."""

    def __init__(self, memory: dict[Buffer, NumpyArray], cutter: Chunking) -> None:
        super().__init__(memory, cutter)
        self.origins: dict[int, tuple[str, Source | None]] = {}
        """By the identity of an array that holds a NaN."""

    def compute(self, node: Node) -> Any:
        result = super().compute(node)
        if isinstance(node.op, ops.Store):
            value, valid = map(self.value, node.args[:2])
            if node.args[0].dtype.is_float and (np.isnan(value) & valid).any():
                cause, source = self.origins[id(value)]
                raise NotANumber(f"{cause}, which reaches '{buffer_of(node).name}' at {node.source}", source)
        elif isinstance(result, np.ndarray) and id(result) not in self.origins and np.isnan(result).any():
            self.origins[id(result)] = self.origin(node)
            weakref.finalize(result, self.origins.pop, id(result))
        return result

    def origin(self, node: Node) -> tuple[str, Source | None]:
        args = [self.value(arg) for arg in node.args]
        tainted = [x for x in args if id(x) in self.origins]
        if node.op is ops.SELECT:
            tainted = [x for x, chosen in zip(args[1:], (args[0], ~args[0])) if (np.isnan(x) & chosen).any()]
        if tainted:
            return self.origins[id(tainted[0])]
        if isinstance(node.op, ops.Load):
            return f"this line reads a NaN from '{buffer_of(node).name}'", node.source
        return f"this line makes a NaN ({node.op})", node.source


def initial_memory(program: Program, arrays: Sequence[Any]) -> dict[Buffer, NumpyArray]:
    memory = {buffer: np.asarray(array) for buffer, array in zip(program.inputs, arrays, strict=True)}
    for buffer in program.outputs + program.temporaries:
        start = memory[buffer.initial] if buffer.initial else np.zeros(buffer.shape, buffer.dtype.numpy)
        memory[buffer] = np.array(start, order="C") if buffer.writable else start
    return memory


def run(
    program: Program, arrays: Sequence[Any], cutter: Chunking | None = None, stop_at_nan: bool = False
) -> list[NumpyArray]:
    """With `stop_at_nan`, storing a NaN raises `NotANumber` at the line that made it."""
    memory = initial_memory(program, arrays)
    with np.errstate(all="ignore"):
        (NaNTracker if stop_at_nan else Interpreter)(memory, cutter or every(CHUNK)).call(program.body, ())
    return [memory[buffer] for buffer in program.outputs]
