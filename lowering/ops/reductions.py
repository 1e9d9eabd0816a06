"""The ops that combine elements along an axis: `reduce`, which removes the axis, and `cumulate`, which keeps it."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lowering.errors import require
from lowering.ir.builder import const, emit, index
from lowering.ir.degree import Degree
from lowering.ir.intervals import Interval, bounds, lower
from lowering.ir.nodes import Node
from lowering.ir.op import Args, Array, AxisFlow, Fault, Op, Padding, Primal, Shares
from lowering.ir.shapes import operand_axes, unstretched
from lowering.ir.types import BOOL, FROM_NUMPY, Dim, Shape, Type
from lowering.ops import strong
from lowering.ops.access import put, take
from lowering.ops.control import loop
from lowering.ops.elementwise import SELECT, multiply, widened
from lowering.ops.functions import ADD, AND, EQ, MAXIMUM, MINIMUM, MUL, OR, Function, neutral
from lowering.ops.movement import along, broadcast, coordinate, full, leading, span, unleading, unreduce, view

T = TypeVar("T")
REDUCTIONS = {ADD: "sum", MUL: "prod", MAXIMUM: "max", MINIMUM: "min", OR: "any", AND: "all"}
"""The functions that can reduce, and what NumPy and a plan call that."""


class Reduced(NamedTuple):
    """An axis that an op removes: its length, and where each argument has it."""

    length: Dim
    axes: Sequence[int | None]


class Combining(Op):
    """An op that combines many terms into each element, in an order that is the compiler's."""

    cost: float = 1
    is_heavy = True

    @property
    @abstractmethod
    def function(self) -> Function:
        """What combines the terms."""


class Reduction(Combining):
    """An op that removes axes. Applied to parts of them, it gives results that its `function` combines."""

    @abstractmethod
    def reduced(self, node: Node) -> Sequence[Reduced]: ...

    @abstractmethod
    def term(self, *elements: Node) -> Node:
        """One term, from one element of each argument."""


def reduced_axes(node: Node) -> list[Reduced]:
    """The axes that a reduction removes, without the dimensions of 1 that only stretch."""
    return [Reduced(length, unstretched(node.args, axes)) for length, axes in node.op_as(Reduction).reduced(node)]


def spread(node: Node, kept: Sequence[T], removed: Sequence[T], unit: T) -> list[list[T]]:
    """Given something for each axis of the result, and for each that the op removes: those of each argument's.

    A dimension of 1 gets the `unit`.
    """
    found = [[unit] * arg.rank for arg in node.args]
    flows = [operand_axes(node, axis) for axis in range(node.rank)]
    flows += [axes for _, axes in reduced_axes(node)] if removed else []
    for flow, value in zip(flows, (*kept, *removed), strict=True):
        assert flow is not None
        for own, axis in zip(found, flow):
            if axis is not None:
                own[axis] = value
    return found


@dataclass(frozen=True)
class _OfOneTensor(Combining):
    arity = 1, 1
    combine: Function

    @property
    def function(self) -> Function:
        return self.combine

    def check(self, x: Node, axes: Sequence[int]) -> None:
        require(self.combine in REDUCTIONS, f"no reduction by {self.combine}")
        require((self.combine in (OR, AND)) == (x.dtype is BOOL), f"{REDUCTIONS[self.combine]} does not take {x.dtype}")
        require(len(set(axes)) == len(axes) and all(0 <= k < x.rank for k in axes), f"{x.type} has no axes {axes}")

    def domain(self, node: Node) -> Shape:
        return node.args[0].shape

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return self.combine is ADD

    def passes_on(self, position: int) -> Fault:
        return Fault.NOT_FINITE if self.combine is ADD else Fault.NAN

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        (x,) = degrees
        return x if self.combine in (MAXIMUM, MINIMUM) or (self.combine is ADD and not x.shift) else None


@dataclass(frozen=True)
class Reduce(_OfOneTensor, Reduction):
    name = "reduce"
    axes: tuple[int, ...]

    def type_of(self, args: Args) -> Type:
        (x,) = args
        is_ordered = bool(self.axes) and list(self.axes) == sorted(self.axes)
        require(is_ordered, "the axes of reduce must be integers in order")
        self.check(x, self.axes)
        return Type(x.dtype, tuple(d for k, d in enumerate(x.shape) if k not in self.axes))

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        (x,) = arrays
        if xp is np and self.combine in (MAXIMUM, MINIMUM):
            initial = neutral(self.combine, FROM_NUMPY[x.dtype])
            return getattr(np, self.combine.name).reduce(x, self.axes, initial=initial)
        if xp is np and x.dtype == np.float32:
            x = x.astype(np.float64)
        keeps_dtype = {"dtype": x.dtype} if self.combine in (ADD, MUL) else {}
        return getattr(xp, REDUCTIONS[self.combine])(x, axis=self.axes, **keeps_dtype)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [[k for k in range(node.args[0].rank) if k not in self.axes][axis]]

    def reduced(self, node: Node) -> Sequence[Reduced]:
        return [Reduced(node.args[0].shape[axis], [axis]) for axis in self.axes]

    def term(self, *elements: Node) -> Node:
        return elements[0]

    def padding(self, node: Node) -> Sequence[Padding]:
        return [Padding(self.axes, neutral(self.combine, node.dtype))]

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return reduce(args[0], self.combine, (k + len(batch) for k in self.axes))

    def weights(self, x: Node, y: Node) -> Node:
        """The derivative of a product, maximum or minimum `y` of `x` with respect to each element. Equals share it."""
        x, y = widened(x), widened(y)
        if self.combine is MUL:
            return _product_of_others(x, self.axes)
        hit, one = EQ(x, unreduce(y, self.axes)), const(1, x.dtype)
        return SELECT(hit, one / unreduce(reduce(SELECT(hit, one, 0), ADD, self.axes), self.axes), 0)

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        if (change := changes[0]) is None:
            return None
        terms = change if self.combine is ADD else multiply(change, self.weights(args[0], result))
        return reduce(terms, ADD, self.axes)

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        share = unreduce(cotangent, self.axes)
        yield 0, share if self.combine is ADD else multiply(share, self.weights(primal(node.args[0]), primal(node)))

    def bounds(self, node: Node) -> Interval | None:
        (x,) = node.args
        picks_one = self.combine in (MINIMUM, MAXIMUM) and all(lower(x.shape[axis]) > 0 for axis in self.axes)
        return bounds(x) if picks_one else None

    def live(self, node: Node) -> Node | None:
        mask = strong.as_operand(node) if self.combine is ADD else None
        return None if mask is None else reduce(broadcast(mask, node.args[0].shape), OR, self.axes)


@dataclass(frozen=True)
class Cumulate(_OfOneTensor):
    """Each element is combined with all before it along the axis, or with `reverse`, all after it."""

    name = "cumulate"
    axis: int
    reverse: bool

    def type_of(self, args: Args) -> Type:
        self.check(args[0], (self.axis,))
        require(args[0].dtype is not BOOL, "cannot cumulate bool")
        return args[0].type

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        (x,), axis = arrays, self.axis
        if xp is not np:
            from jax import lax

            return getattr(lax, "cum" + REDUCTIONS[self.combine])(x, axis, self.reverse)
        running = getattr(np, "multiply" if self.combine is MUL else self.combine.name).accumulate
        x = x.astype(np.float64) if x.dtype == np.float32 and self.combine is ADD else x
        return np.flip(running(np.flip(x, axis), axis), axis) if self.reverse else running(x, axis)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return None if axis == self.axis else [axis]

    def padding(self, node: Node) -> Sequence[Padding]:
        return [Padding([self.axis], neutral(self.combine, node.dtype))]

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return emit(dataclasses.replace(self, axis=self.axis + len(batch)), args[0])

    def one_by_one(self, x: Node) -> Node:
        """The same as a loop, which combines the elements in a fixed order."""
        return _in_turn(
            lambda h, is_first, own: SELECT(is_first, own, self.combine(h, own)), [x], self.axis, self.reverse
        )

    def leaders(self, x: Node, y: Node) -> Node:
        """For a running maximum or minimum `y` of `x`, the position that each value came from."""
        first = x.shape[self.axis] - 1 if self.reverse else 0
        places = SELECT(EQ(x, y), coordinate(x.shape, self.axis), first)
        return cumulate(places, MINIMUM if self.reverse else MAXIMUM, self.axis, self.reverse)

    def of_product(self, x: Node, change: Node, transposed: bool) -> Node:
        """The derivative of a running product. It never divides, so it and its derivatives are right at zeros."""
        axis, reverse = self.axis, self.reverse
        before = _shifted(emit(self, x), axis, reverse)
        if transposed:
            return before * _recurrence(_shifted(x, axis, not reverse), change, axis, not reverse)
        return _recurrence(x, multiply(change, before), axis, reverse)

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        if (change := changes[0]) is None:
            return None
        if self.combine is ADD:
            return emit(self, change)
        if self.combine is MUL:
            return self.of_product(widened(args[0]), change, transposed=False)
        return take(leading(change, self.axis), [self.leaders(args[0], result)])

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        if self.combine is ADD:
            yield 0, cumulate(cotangent, ADD, self.axis, not self.reverse)
        elif self.combine is MUL:
            yield 0, self.of_product(widened(primal(node.args[0])), cotangent, transposed=True)
        else:
            empty = leading(full(cotangent.type, 0), self.axis)
            places = self.leaders(primal(node.args[0]), primal(node))
            yield 0, unleading(put(empty, [places], cotangent), self.axis)


def _shifted(x: Node, axis: int, reverse: bool) -> Node:
    """Each element's predecessor along an axis, or with `reverse` its successor; 1 where there is none."""
    length = x.shape[axis]
    places = along(span(1 if reverse else -1, length), axis, x.rank)
    valid = places < length if reverse else places >= 0
    return SELECT(valid, take(leading(x, axis), [places], valid, inside=True), 1)


def _product_of_others(x: Node, axes: Sequence[int]) -> Node:
    """Of all that come before, times all that come after. A division would fail at zeros, and where `x` underflows."""
    others = const(1, x.dtype)
    for axis in axes:
        for reverse in (False, True):
            others = others * _shifted(cumulate(x, MUL, axis, reverse), axis, reverse)
        x = unreduce(reduce(x, MUL, [axis]), [axis])
    return others


def _in_turn(advance: Callable[..., Node], operands: Args, axis: int, reverse: bool) -> Node:
    """Every `h = advance(h, is_first, *elements)` along an axis, one after another."""
    shape, dtype = operands[0].shape, operands[0].dtype
    order = (axis, *(k for k in range(len(shape)) if k != axis))
    operands = [view(broadcast(x, shape), order) for x in operands]
    length, *rest = operands[0].shape

    def step(count: Node, h: Node, found: Node) -> list[Node]:
        place = [index(length) - 1 - count if reverse else count]
        h = advance(h, count < 1, *(take(x, place, inside=True) for x in operands))
        return [h, put(found, place, h, inside=True)]

    first = [full(Type(dtype, tuple(rest)), 0), full(operands[0].type, 0)]
    return view(loop(0, length, first, step)[1], map(order.index, range(len(shape))))


def _recurrence(gains: Node, terms: Node, axis: int, reverse: bool) -> Node:
    """Every `h = gain * h + term` along an axis, from `h = 0`."""
    return _in_turn(lambda h, is_first, gain, term: SELECT(is_first, 0, gain * h) + term, [gains, terms], axis, reverse)


def reduce(x: Node, combine: Function, axes: Iterable[int] | None = None) -> Node:
    chosen = tuple(sorted(range(x.rank) if axes is None else axes))
    return emit(Reduce(combine, chosen), x) if chosen else x


def cumulate(x: Node, combine: Function, axis: int, reverse: bool = False) -> Node:
    return emit(Cumulate(combine, axis, reverse), x)


def reduces_by(node: Node, *functions: Function) -> bool:
    return isinstance(node.op, Reduce) and node.op.combine in functions
