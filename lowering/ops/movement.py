"""The ops that lay elements out: coordinates, views, broadcasts and reshapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lowering.errors import IntentError, require
from lowering.ir import degree
from lowering.ir.builder import const, dim, emit, index
from lowering.ir.degree import Degree
from lowering.ir.intervals import Interval, bounds, upper
from lowering.ir.nodes import Node
from lowering.ir.op import Args, Array, AxisFlow, Intrinsic, Movement, Op, Padding, Primal, Shaped, Shares
from lowering.ir.shapes import factors, joint_shape, show, varying
from lowering.ir.types import INDEX, Dim, Shape, Type
from lowering.ops import strong


@dataclass(frozen=True)
class Span(Shaped, Intrinsic):
    """The vector `start, start + 1, ...`, where the argument is `start`."""

    name = "span"
    arity = 1, 1

    def type_of(self, args: Args) -> Type:
        require(args[0].type == Type(INDEX) and len(self.shape) == 1, "a span starts at a scalar index")
        return Type(INDEX, self.shape)

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0] + xp.arange(self.shape[0], dtype=arrays[0].dtype)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [None]

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return aligned(args[0], batch, 1) + along(span(0, self.shape[0]), len(batch), len(batch) + 1)

    def bounds(self, node: Node) -> Interval:
        low, high = bounds(node.args[0])
        return low, high + max(upper(self.shape[0]), 1) - 1


class _Rearrangement(Movement):
    """The rules that hold wherever the elements go."""

    def padding(self, node: Node) -> Sequence[Padding]:
        return ()

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        op = self.with_shape(result.shape) if isinstance(self, Shaped) else self
        return None if changes[0] is None else emit(op, changes[0])

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return True

    def bounds(self, node: Node) -> Interval:
        return bounds(node.args[0])

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        return degree.common(node, *degrees)


@dataclass(frozen=True)
class View(_Rearrangement):
    """Dimension k is the argument's `dims[k]`, or a new one of length 1. Those that it leaves out have length 1."""

    name = "view"
    dims: tuple[int | None, ...]

    def inverse(self, rank: int) -> tuple[int | None, ...]:
        """The `dims` that lead back to an argument of that rank."""
        return tuple(self.dims.index(k) if k in self.dims else None for k in range(rank))

    def type_of(self, args: Args) -> Type:
        (x,), named = args, [k for k in self.dims if k is not None]
        if sorted(named) != [k for k, length in enumerate(x.shape) if length != 1 or k in named]:
            raise IntentError(f"no view {self.dims} of {x.type}")
        return Type(x.dtype, tuple([1 if k is None else x.shape[k] for k in self.dims]))

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        (x,) = arrays
        shape = tuple(1 if k is None else x.shape[k] for k in self.dims)
        moved = [k for k in self.dims if k is not None and x.shape[k] != 1]
        if moved != sorted(moved):
            x = x.reshape([x.shape[k] for k in sorted(moved)]).transpose([sorted(moved).index(k) for k in moved])
        return x.reshape(shape)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [self.dims[axis]]

    def origin(self, node: Node, indices: Args) -> Args:
        return [index(0) if k is None else indices[k] for k in self.inverse(node.args[0].rank)]

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return view(args[0], (*range(len(batch)), *(None if k is None else k + len(batch) for k in self.dims)))

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        yield 0, view(cotangent, self.inverse(node.args[0].rank))

    def live(self, node: Node) -> Node | None:
        mask = strong.as_operand(node)
        return view(mask, self.dims) if mask is not None and mask.rank else mask


@dataclass(frozen=True)
class Broadcast(Shaped, _Rearrangement):
    """Stretches a scalar, or the dimensions of length 1 of a tensor of the same rank."""

    name = "broadcast"

    def type_of(self, args: Args) -> Type:
        (x,) = args
        if joint_shape([x.shape, self.shape]) != self.shape:
            raise IntentError(f"{x.type} does not broadcast to {show(self.shape)}")
        return Type(x.dtype, self.shape)

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.broadcast_to(arrays[0], self.shape)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [axis]

    def origin(self, node: Node, indices: Args) -> Args:
        return [index(0) if length == 1 else own for own, length in zip(indices, node.args[0].shape)]

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return broadcast(aligned(args[0], batch, len(domain)), (*args[0].shape[: len(batch)], *self.shape))

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        yield 0, cotangent

    def coefficients(self, node: Node) -> Sequence[float]:
        return (1,)

    def live(self, node: Node) -> Node | None:
        return strong.as_operand(node)


@dataclass(frozen=True)
class Reshape(Shaped, _Rearrangement):
    """As in NumPy."""

    name = "reshape"

    def type_of(self, args: Args) -> Type:
        (x,) = args
        require(factors(x.shape) == factors(self.shape), f"cannot reshape {x.type} to {show(self.shape)}")
        return Type(x.dtype, self.shape)

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0].reshape(self.shape)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        """An axis survives if it has the same length, and as many elements before it."""
        old, before = node.args[0].shape, factors(self.shape[:axis])
        return next(([k] for k, d in enumerate(old) if d == self.shape[axis] and factors(old[:k]) == before), None)

    def origin(self, node: Node, indices: Args) -> Args:
        return unflattened(indices, self.shape, node.args[0].shape)

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return reshape(args[0], (*args[0].shape[: len(batch)], *self.shape))

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        yield 0, reshape(cotangent, primal.shape(node.args[0].shape))

    def live(self, node: Node) -> Node | None:
        mask = strong.as_operand(node)
        return None if mask is None else reshape(broadcast(mask, node.args[0].shape), self.shape)


@dataclass(frozen=True)
class Copy(Op):
    """Its argument, computed once and held in memory. What takes a part of it reads that, and computes nothing."""

    name = "copy"
    arity = 1, 1
    is_heavy = True
    lanes: tuple[int, ...] = ()
    """For native code: a further copy for each of these dimensions, with its vectors along that dimension."""

    def type_of(self, args: Args) -> Type:
        is_valid = set(self.lanes) <= set(varying(args[0].shape))
        require(is_valid, f"the lanes of a copy of {args[0].type} must be dimensions that are longer than 1")
        return args[0].type

    def bounds(self, node: Node) -> Interval:
        return bounds(node.args[0])

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0]

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [axis]

    def padding(self, node: Node) -> Sequence[Padding]:
        return ()

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return emit(self, *args)

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        return changes[0]

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        yield 0, cotangent


def span(start: Dim, length: Dim) -> Node:
    return emit(Span((length,)), index(start))


def view(x: Node, dims: Iterable[int | None]) -> Node:
    dims = tuple(dims)
    return x if dims == tuple(range(x.rank)) else emit(View(dims), x)


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape or x.shape == tuple(map(dim, shape)) else emit(Broadcast(tuple(shape)), x)


def reshape(x: Node, shape: Shape) -> Node:
    return emit(Reshape(tuple(shape)), x)


def full(type: Type, value: Any) -> Node:
    return broadcast(const(value, type.dtype), type.shape)


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector laid along one dimension of `rank`."""
    return view(vector, (0 if k == axis else None for k in range(rank)))


def coordinate(shape: Shape, axis: int) -> Node:
    return along(span(0, shape[axis]), axis, len(shape))


def coordinates(shape: Shape) -> list[Node]:
    """The indices of every element."""
    return [coordinate(shape, axis) for axis in range(len(shape))]


def unviewed(x: Node) -> Node:
    return x.args[0] if isinstance(x.op, View) else x


def unreduce(x: Node, axes: Sequence[int]) -> Node:
    """Put back, as dimensions of 1, the axes that a reduction removed."""
    kept = iter(range(x.rank))
    return view(x, (None if k in axes else next(kept) for k in range(x.rank + len(axes))))


def leading(x: Node, axis: int) -> Node:
    """`x` with `axis` in front and a 1 in its place: the form in which `take` and `put` index that axis."""
    return view(x, (axis, *(None if k == axis else k for k in range(x.rank))))


def unleading(x: Node, axis: int) -> Node:
    """The inverse of `leading`."""
    return view(x, (0 if k == axis else k + 1 for k in range(x.rank - 1)))


def aligned(x: Node, batch: Shape, rank: int) -> Node:
    """A batch of scalars, with dimensions of 1 after its own, to stand beside a batch of tensors of that rank."""
    return view(x, (*range(len(batch)), *[None] * rank)) if x.rank == len(batch) else x


def with_batch(x: Node, batch: Shape) -> Node:
    """A scalar that the batch shares gets the batch's dimensions too, with length 1."""
    return x if x.rank else view(x, [None] * len(batch))


def unflattened(indices: Args, new: Shape, old: Shape) -> list[Node]:
    """The indices into shape `old` of the elements that `indices` pick in shape `new`."""
    flat = index(0)
    for pick, length in zip(indices, new):
        flat = flat * length + pick
    found = []
    for axis in reversed(range(len(old))):
        found.append(flat % old[axis] if varying(old[:axis]) else flat)
        flat = flat // old[axis]
    return found[::-1]
