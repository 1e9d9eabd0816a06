"""The shared evaluator inside a kernel, where a value cannot be sliced and memory is reached through a `Indexable`."""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

from lowering import ops
from lowering.analysis.placement import Step
from lowering.analysis.rounding import is_cleared
from lowering.backends.accelerator.arrays import Arrays, Lengths, both
from lowering.backends.accelerator.contractions import Unit, contract
from lowering.backends.accelerator.memory import Held, Indexable
from lowering.backends.accelerator.places import Index, Place, place_of, unproved
from lowering.backends.accelerator.stages import Launch
from lowering.backends.evaluator import Evaluator, needs_guard
from lowering.ir.intervals import bounds, fits_32_bits
from lowering.ir.nodes import Node, constant
from lowering.ir.op import Array
from lowering.ir.types import BOOL, F32, F64, INDEX, DType
from lowering.ops.access import access
from lowering.ops.functions import neutral

FARTHEST = 1 << 30
"""An index is held in 32 bits if its dimension is shorter than this. One that is farther out stays out of bounds."""


def _is_wide(node: Node) -> bool:
    return node.dtype is INDEX and not fits_32_bits(node)


def _lengths(node: Node) -> Lengths:
    """An empty value is held as one element that nothing reads."""
    return tuple(max(cast(int, length), 1) for length in node.shape)


def unfused_products(nodes: Sequence[Node], on_xla: bool) -> set[Node]:
    """The products that must stay out of a fused multiply-add, so that every use of a value sees the same bits.

    Those are the ones that are also used elsewhere, and pairs of which either could be fused. XLA, which runs Pallas's
    interpreters, may compute any sum once for each of its uses, and fuse each copy in another way.
    """
    uses = Counter(arg for node in nodes for arg in node.args)
    found: set[Node] = set()
    for total in (node for node in nodes if node.op in (ops.ADD, ops.SUB) and node.dtype in (F32, F64)):
        products = [arg for arg in total.args if arg.op is ops.MUL]
        stretched = [own for own in products if own.shape != total.shape]
        is_tied = len(products) - len(stretched) == 2
        found.update(own for own in products if on_xla or uses[own] > 1 or is_tied or own in stretched)
    return found


class StageKernel(Evaluator):
    """A target supplies `arrays`, its matrix unit, and `memory`."""

    held_as = Held

    def __init__(self, arrays: Arrays, unit: Unit, launch: Launch) -> None:
        super().__init__()
        self.arrays, self.unit, self.exact, self.in_order = arrays, unit, launch.exact, launch.in_order

    @abstractmethod
    def memory(self, node: Node) -> Indexable:
        """Of a `load` or a `store`."""

    def narrowed(self, node: Node, x: Array) -> Array:
        return self.arrays.resized(x, _is_wide(node)) if node.dtype is INDEX else x

    def received(self, node: Node, x: Array) -> Array:
        return self.narrowed(node, self.arrays.unpacked(x, node.dtype))

    def passed(self, node: Node) -> Array:
        return self.arrays.packed(self.widest(node), node.dtype)

    def initial(self, node: Node) -> Array:
        return self.arrays.entering(self.passed(node))

    def widest(self, node: Node) -> Array:
        return self.arrays.resized(self.value(node), True) if node.dtype is INDEX else self.value(node)

    def full(self, node: Node, value: Any) -> Array:
        return self.arrays.broadcast(self.arrays.constant(value, node.dtype, _is_wide(node)), _lengths(node))

    def compute(self, node: Node) -> Array:
        arrays, args = self.arrays, node.args
        if isinstance(node.op, ops.Store):
            return self.store(node)
        if 0 in node.shape:
            return self.full(node, 0)
        match node.op:
            case ops.Const():
                return self.full(node, node.op.value)
            case ops.Result():
                return self.received(node, self.values[args[0]][node.op.index])
            case ops.Load() | ops.Take():
                return self.load(node)
            case ops.Put():
                return self.put(node)
            case ops.Reduction() if 0 in args[0].shape:
                return self.full(node, neutral(node.op.function, node.dtype))
            case ops.Contract():
                values = self.value(args[0]), self.value(args[1])
                return contract(arrays, node, values, self.unit, self.exact, node in self.in_order)
            case ops.Span():
                return self.span(node, args[0], 0)
            case ops.View() if isinstance(args[0].op, ops.Span) and 0 in node.op.dims:
                return self.span(node, args[0].args[0], node.op.dims.index(0))
            case ops.View():
                return self.narrowed(node, arrays.view(self.value(args[0]), node.op.dims))
            case ops.Broadcast():
                return self.narrowed(node, arrays.broadcast(self.value(args[0]), _lengths(node)))
            case ops.Reshape():
                return self.narrowed(node, self.reshape(node))
            case ops.Reduce() | ops.Cumulate():
                return self.reduction(node)
        return self.narrowed(node, self.elementwise(node))

    def span(self, node: Node, start: Node, axis: int) -> Array:
        parts = (self.narrowed(node, x) for x in (self.value(start), self.arrays.iota(_lengths(node), axis)))
        return self.arrays.apply(ops.ADD, INDEX, *parts)

    def reshape(self, node: Node) -> Array:
        return self.arrays.reshape(self.value(node.args[0]), _lengths(node))

    def reduction(self, node: Node) -> Array:
        arrays = self.arrays
        dtype = F32 if node.dtype.is_narrow_float else node.dtype
        x = arrays.cast(self.value(node.args[0]), node.dtype, dtype, _is_wide(node) or _is_wide(node.args[0]))
        if isinstance(node.op, ops.Cumulate):
            x = arrays.cumulate(x, node.op.combine, node.op.axis, node.op.reverse, dtype)
        elif node in self.in_order:
            x = arrays.summed(x, node.op_as(ops.Reduce).axes, dtype, in_order=True)
        else:
            x = arrays.reduced(x, node.op_as(ops.Reduce).combine, node.op_as(ops.Reduce).axes, dtype)
        return arrays.cast(x, dtype, node.dtype, _is_wide(node))

    def elementwise(self, node: Node) -> Array:
        arrays, args, dtype = self.arrays, node.args, node.args[-1].dtype
        if node.op is ops.SELECT and is_cleared(node):
            return self.value(args[1])
        wide = any(map(_is_wide, (node, *args)))
        values = [arrays.resized(self.value(arg), wide) if arg.dtype is INDEX else self.value(arg) for arg in args]
        divisor = constant(args[-1]) if dtype.is_integer and node.op in (ops.FLOORDIV, ops.MOD) else None
        match node.op:
            case ops.Cast():
                return arrays.cast(values[0], dtype, node.dtype, _is_wide(node))
            case ops.Bitcast():
                return arrays.bitcast(values[0], dtype, node.dtype)
            case ops.SELECT:
                return arrays.where(*values)
            case ops.Copy() | ops.STOP_GRADIENT | ops.OPAQUE | ops.HINT:
                return values[0]
            case ops.Extent():
                return self.clipped(values[0], 1, node.op.capacity, dtype)
            case ops.FLOORDIV | ops.MOD if divisor and divisor > 0 and not divisor & divisor - 1:
                op, operand = (ops.SHR, divisor.bit_length() - 1) if node.op is ops.FLOORDIV else (ops.AND, divisor - 1)
                found = arrays.apply(op, dtype, values[0], arrays.like(operand, values[0], dtype))
                return arrays.broadcast(found, _lengths(node))
        return arrays.apply(node.op, dtype, *values)

    def clipped(self, x: Array, low: int, high: int, dtype: DType = INDEX) -> Array:
        for op, limit in ((ops.MAXIMUM, low), (ops.MINIMUM, high)):
            x = self.arrays.apply(op, dtype, x, self.arrays.like(limit, x, dtype))
        return x

    def place(self, node: Node) -> Place:
        def held(index: Index, length: int) -> Index:
            base, (low, high) = self.value(index.base), bounds(index.base)
            if length >= FARTHEST // 2:
                return dataclasses.replace(index, base=self.arrays.resized(base, True))
            if max(-low, high) > FARTHEST:
                base = self.clipped(base, -FARTHEST, FARTHEST)
            return dataclasses.replace(index, base=self.arrays.resized(base, False))

        static = place_of(node)
        return dataclasses.replace(static, indices=tuple(map(held, static.indices, static.lengths)))

    def masks(self, node: Node, place: Place) -> tuple[Array | None, Array | None]:
        """Where an access is valid, and where it is in bounds."""
        tests = []
        for dim, below, above in unproved(node):
            index = place.indices[dim].array(self.arrays, place.shape)
            tests += [index >= 0] * below + [index < place.lengths[dim]] * above
        valid = access(node)[0]
        return None if constant(valid) is True else self.value(valid), functools.reduce(both, tests, None)

    def held(self, x: Node) -> Held:
        """A view is left undone, since it may move an axis to where the target would rather not have it."""
        if isinstance(x.op, ops.View):
            return self.held_as(self.arrays, x.dtype, self.value(x.args[0]), x.op.dims)
        return self.held_as(self.arrays, x.dtype, self.value(x), range(x.rank))

    def load(self, node: Node) -> Array:
        arrays, place = self.arrays, self.place(node)
        valid, inside = self.masks(node, place)
        if 0 in place.lengths:
            found, inside = self.full(node, 0), arrays.constant(False, BOOL)
        else:
            memory = self.memory(node) if isinstance(node.op, ops.Load) else self.held(node.args[0])
            found = self.narrowed(node, memory.read(place, both(valid, inside)))
        if inside is None or not node.dtype.is_float:
            return found
        return arrays.where(inside if valid is None else inside | ~valid, found, arrays.constant(math.nan, node.dtype))

    def store(self, node: Node) -> None:
        place, combine = self.place(node), node.op_as(ops.Store).function
        if 0 not in place.shape + place.lengths:
            live = both(*self.masks(node, place))
            self.memory(node).write(place, self.widest(node.args[0]), live, combine)

    def put(self, node: Node) -> Array:
        place, held = self.place(node), self.held(node.args[0])
        if 0 in place.shape:
            return self.arrays.view(held.x, held.dims)
        live = both(*self.masks(node, place))
        return self.arrays.view(held.write(place, self.widest(node.args[1]), live, ops.ADD, held.x), held.dims)

    def control(self, step: Step) -> list[Array]:
        node, (first, *others) = step.node, step.blocks
        self.hoist(step)
        if isinstance(node.op, ops.If):
            sides = (functools.partial(self.run, block, ()) for block in step.blocks)
            return list(self.arrays.branch(self.value(node.args[0]), *sides))
        if isinstance(node.op, ops.Loop):
            initial = list(map(self.initial, node.args[2:]))
            if not needs_guard(first) or constant(node.args[1] - node.args[0]):
                return self.loop(step, initial)
            begin, end, _ = self.counted(node)
            return list(self.arrays.branch(begin < end, lambda: self.loop(step, initial), lambda: initial))

        # The test is carried, since the condition of a loop in a kernel may not touch memory. Tensors come first:
        # Triton drops the scalars that only the condition reads, and crashes if that moves a tensor.
        order = sorted(range(len(node.args)), key=lambda k: not node.args[k].rank)

        def tested(values: Sequence[Array]) -> list[Array]:
            return [*(values[k] for k in order), *self.run(first, values)]

        def carried(state: Sequence[Array]) -> list[Array]:
            return [state[order.index(k)] for k in range(len(order))]

        def step_once(state: Sequence[Array]) -> list[Array]:
            return tested(self.run(others[0], carried(state)))

        def goes_on(state: Sequence[Array]) -> Array:
            return self.arrays.unpacked(state[-1], BOOL)

        start = tested(list(map(self.initial, node.args)))
        repeat = functools.partial(self.arrays.repeat_while, goes_on, step_once, start)
        if needs_guard(first) or needs_guard(others[0]):
            return carried(self.arrays.branch(goes_on(start), repeat, lambda: start))
        return carried(repeat())

    def counted(self, loop: Node) -> tuple[Array, Array, Callable[[Array], Array]]:
        """A range of 32-bit numbers, and the loop's counter for each."""
        arrays, (begin, end) = self.arrays, loop.args[:2]
        if not _is_wide(begin) and not _is_wide(end):
            return self.value(begin), self.value(end), lambda k: k
        first = self.widest(begin)
        count = arrays.resized(self.clipped(arrays.apply(ops.SUB, INDEX, self.widest(end), first), 0, 2**31 - 1), False)
        return arrays.number(0), count, lambda k: arrays.apply(ops.ADD, INDEX, first, arrays.resized(k, True))

    def loop(self, step: Step, initial: list[Array]) -> list[Array]:
        begin, end, counter = self.counted(step.node)
        if constant(step.node.args[1] - step.node.args[0]) == 1:
            return self.run(step.blocks[0], [counter(begin), *initial])
        body = step.blocks[0]
        return list(self.arrays.repeat(begin, end, lambda k, values: self.run(body, [counter(k), *values]), initial))
