"""What all elementwise ops share, and those that are more than a function of numbers: `select`, casts and marks."""

from __future__ import annotations

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from lowering.errors import IntentError, require
from lowering.ir import degree, intervals
from lowering.ir.builder import NodeLike, const, emit, here
from lowering.ir.degree import Degree
from lowering.ir.intervals import NUMBERS, Algebra, Interval, bounds
from lowering.ir.nodes import Node
from lowering.ir.op import Args, Array, AxisFlow, Fault, Op, Padding, Primal, Shares
from lowering.ir.shapes import joint_shape
from lowering.ir.types import BOOL, INDEX, DType, Shape, Type, accumulator
from lowering.ops import strong
from lowering.ops.movement import aligned, broadcast, full

FLOAT = ("float",)
INTEGER = ("signed", "unsigned")
NUMBER = INTEGER + FLOAT
BITS = ("bool", *INTEGER)
ANY = ("bool", *NUMBER)
Partial: TypeAlias = Node | int | tuple[Node, ...] | None
"""A factor, or several to apply in turn. A boolean passes a change where it is true, and None passes nothing."""


class Elementwise(Op):
    """Its arguments are scalars, or tensors of one rank whose dimensions of 1 stretch."""

    arity: tuple[int, float] = 1, 1
    cost: float = 1
    kinds: Sequence[str] = ANY
    """Of the dtype that its operands share."""
    conditions = 0
    """How many arguments come before those operands."""
    image: tuple[float, float] = -math.inf, math.inf
    """The least and the greatest float that it can give."""
    is_rising = False
    """Whether it never falls as its arguments rise."""
    is_partial = False
    """Whether some finite arguments give NaN."""

    def __call__(self, *operands: NodeLike) -> Node:
        """Builds it. Python numbers take the type of the nodes beside them."""
        dtype = INDEX
        for x in operands[self.conditions :]:
            if isinstance(x, Node):
                dtype = x.dtype
                break
        return emit(self, *[x if isinstance(x, Node) else const(x, dtype) for x in operands])

    @abstractmethod
    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        """The derivative with respect to each argument."""

    def result_dtype(self, operands: DType) -> DType:
        return operands

    def interval(self, algebra: Algebra, *args: Interval) -> Interval | None:
        """The ends of an integer or boolean result, as numbers or as nodes, from those of the arguments."""
        return None

    def type_of(self, args: Args) -> Type:
        if len(args) != self.arity[0]:
            raise IntentError(f"{self} takes {self.arity[0]} operands, not {len(args)}")
        dtype = args[-1].dtype
        for arg in args[: self.conditions]:
            if arg.dtype is not BOOL:
                raise IntentError(f"the condition of {self} must be bool, not {arg.dtype}")
        for arg in args[self.conditions :]:
            if arg.dtype is not dtype:
                raise IntentError(f"{self} of {arg.dtype} and {dtype}: cast one of them")
        if dtype.kind not in self.kinds:
            raise IntentError(f"{self} does not take {dtype}")
        dtype, shape = self.result_dtype(dtype), joint_shape([arg.shape for arg in args])
        for arg in args:
            if arg.dtype is dtype and arg.shape == shape:
                return arg.type
        return Type(dtype, shape)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [axis] * len(node.args)

    def padding(self, node: Node) -> Sequence[Padding]:
        return ()

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return emit(self, *(aligned(x, batch, len(domain)) for x in args))

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        pairs = zip(changes, self.partials(widened(result), *map(widened, args)))
        terms = [scaled(change, partial) for change, partial in pairs if change is not None and partial is not None]
        return functools.reduce(operator.add, terms) if terms else None

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        for k, partial in enumerate(self.partials(*(widened(primal(x)) for x in (node, *node.args)))):
            if wanted[k] and partial is not None:
                yield k, scaled(cotangent, partial)

    def bounds(self, node: Node) -> Interval | None:
        if node.args[-1].dtype.is_float:
            return None
        return self.interval(NUMBERS, *[bounds(arg) for arg in node.args])


@dataclass(frozen=True, eq=False)
class Select(Elementwise):
    """`a` where the condition holds, and `b` elsewhere. A zero that it picks is strong."""

    name = "select"
    arity = 3, 3
    conditions = 1
    picks = True
    passes = Fault.NOT_FINITE

    def __reduce__(self) -> str:
        return "SELECT"

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.where(*arrays)

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return None, args[0], ~args[0]

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node:
        return self(args[0], *map(or_zeros, changes[1:], args[1:]))

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return True

    def interval(self, algebra: Algebra, *args: Interval) -> Interval:
        return intervals.choice(algebra, *args)

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        return degree.common(node, *degrees[1:]) if degrees[0] == degree.STILL else None

    def live(self, node: Node) -> Node | None:
        condition, a, b = node.args
        if strong.is_zero(b):
            return const(False, BOOL) if strong.is_zero(a) else strong.both(condition, strong.live(a))
        if strong.is_zero(a):
            return strong.both(~condition, strong.live(b))
        masks = strong.live(a), strong.live(b)
        if masks[0] is None and masks[1] is None:
            return None
        return self(condition, *(const(True, BOOL) if mask is None else mask for mask in masks))


SELECT = Select()


@dataclass(frozen=True)
class Cast(Elementwise):
    """Floats saturate on the way to integers, and NaN gives 0."""

    name = "cast"
    keeps_zero = True
    passes = Fault.NOT_FINITE
    dtype: DType

    def result_dtype(self, operands: DType) -> DType:
        return self.dtype

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        (x,), dtype = arrays, self.dtype
        if xp is not np or x.dtype.kind in "biu" or not dtype.is_integer:  # XLA saturates by itself
            return x.astype(dtype.numpy)
        least, greatest = (dtype.numpy.type(limit) for limit in dtype.limits)
        x = x.astype(np.float64)
        inside = (x > float(least)) & (x < float(greatest))
        whole = np.where(inside, x, 0).astype(dtype.numpy)
        return np.where(x >= float(greatest), greatest, np.where(x <= float(least), least, whole))

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return (1,)

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        return None if changes[0] is None else cast(changes[0], accumulator(self.dtype))

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        yield 0, cast(cotangent, accumulator(node.args[0].dtype))

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return self.dtype.is_float

    def bounds(self, node: Node) -> Interval | None:
        if node.args[0].dtype.is_float or not self.dtype.is_integer:
            return None
        low, high = bounds(node.args[0])
        return int(low), int(high)

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        return degree.common(node, *degrees) if self.dtype.is_float else None

    def coefficients(self, node: Node) -> Sequence[float] | None:
        source = node.args[0].dtype
        return (1,) if source.is_float and self.dtype.is_float and self.dtype.bits > source.bits else None

    def live(self, node: Node) -> Node | None:
        return strong.as_operand(node)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits, as another type of that width."""

    name = "bitcast"
    kinds = NUMBER
    dtype: DType

    def result_dtype(self, operands: DType) -> DType:
        fits = self.dtype is not BOOL and self.dtype.bits == operands.bits
        require(fits, f"cannot bitcast {operands} to {self.dtype}")
        return self.dtype

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0].view(self.dtype.numpy)

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        raise IntentError("bitcast has no derivative: wrap its operand in I.stop_gradient", result.source or here())


@dataclass(frozen=True)
class _Length(Elementwise):
    kinds = INTEGER
    capacity: int

    def type_of(self, args: Args) -> Type:
        require(self.capacity > 0, f"the capacity of {self} must be a positive integer")
        return super().type_of(args)

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return (None,)


@dataclass(frozen=True)
class Bounded(_Length):
    """Marks a runtime length that is at most `capacity` in a valid call."""

    name = "bounded"
    is_planned = False

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0]

    def interval(self, algebra: Algebra, *args: Interval) -> Interval:
        return args[0]


@dataclass(frozen=True)
class Extent(_Length):
    """The length of a block of at most `capacity`, given what is left of its axis."""

    name = "extent"

    def result_dtype(self, operands: DType) -> DType:
        require(operands is INDEX, "extent takes an index")
        return INDEX

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.clip(arrays[0], 1, self.capacity)

    def bounds(self, node: Node) -> Interval:
        low, high = (min(max(end, 1), self.capacity) for end in bounds(node.args[0]))
        return low, high


@dataclass(frozen=True)
class Compared(Elementwise):
    """Marks a sum that is compared with itself, so that its copies can be found after the passes that make them."""

    name = "compared"
    kinds = FLOAT
    cost = 0
    is_planned = False
    number: int

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0]

    def partials(self, result: Node, *args: Node) -> Sequence[Partial]:
        return (1,)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else emit(Cast(dtype), x)


def bitcast(x: Node, dtype: DType) -> Node:
    return emit(Bitcast(dtype), x)


def _bare(node: Node) -> Node:
    """The node without its outermost mask, which the caller applies again."""
    return node.args[1] if node.op is SELECT and strong.is_zero(node.args[2]) else node


def _masked(mask: Node | None, plain: Node, bare: Node) -> Node:
    return plain if mask is None else broadcast(SELECT(mask, bare, 0), plain.shape)


def multiply(a: Node, b: Node) -> Node:
    """`a * b`, which is zero wherever either is a strong zero."""
    mask = strong.both(strong.live(a), strong.live(b)) if a.dtype.is_float else None
    return _masked(mask, a * b, _bare(a) * _bare(b))


def divide(a: Node, b: Node) -> Node:
    return _masked(strong.live(a), a / b, _bare(a) / b)


def widened(x: Node) -> Node:
    """Derivatives of narrow floats are kept in f32."""
    return cast(x, accumulator(x.dtype)) if x.dtype.is_float else x


def or_zeros(change: Node | None, like: Node) -> Node:
    return full(Type(accumulator(like.dtype), like.shape), 0) if change is None else change


def scaled(change: Node, partial: Node | int | tuple[Node, ...]) -> Node:
    if isinstance(partial, tuple):
        return functools.reduce(scaled, partial, change)
    if not isinstance(partial, Node):
        return change if partial == 1 else -change
    return SELECT(partial, change, 0) if partial.dtype is BOOL else multiply(change, partial)
