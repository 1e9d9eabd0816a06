"""The ops that index: `load` and `store` in a buffer, `take` and `put` in a value. And the reference's asides.

Their last arguments are a mask and the indices. Where the mask is false, a read gives 0 and a write is dropped. Out of
bounds, a read gives NaN (0 for integers) and a write is dropped; the reference raises an error.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from lowering.errors import IntentError, require
from lowering.ir.builder import const, emit
from lowering.ir.degree import STILL, Degree
from lowering.ir.intervals import Interval, bounds
from lowering.ir.nodes import Node, constant
from lowering.ir.op import MANY, Args, AxisFlow, Fault, Intrinsic, Memory, Primal, Shares
from lowering.ir.shapes import joint_shape
from lowering.ir.types import BOOL, INDEX, Buffer, Shape, Type
from lowering.ops import strong
from lowering.ops.dynamic import true_shape
from lowering.ops.elementwise import or_zeros
from lowering.ops.functions import ADD, MAXIMUM, MINIMUM, MUL, Function
from lowering.ops.movement import View, aligned, along, broadcast, full, leading, view, with_batch


class Overwrite(StrEnum):
    ORDERED = "ordered"
    """The last step of a read, a change and a write, which parallel iterations may all do to one element."""


class Access(Intrinsic):
    """Each back end has its own way to memory, and `pad` hides the padding behind the mask."""

    @property
    def mask_position(self) -> int:
        (position,) = self.masks
        return position

    @abstractmethod
    def indexed_shape(self, args: Args) -> Shape:
        """The lengths that the indices run along."""

    def index_shape(self, args: Args) -> Shape:
        valid, *indices = args[self.mask_position :]
        count = len(self.indexed_shape(args))
        if valid.dtype is not BOOL:
            raise IntentError(f"the mask of an access must be bool, not {valid.dtype}")
        if len(indices) != count:
            raise IntentError(f"{len(indices)} indices for {count} dimensions")
        require(all([index.dtype is INDEX for index in indices]), "indices must have the dtype index")
        return joint_shape([arg.shape for arg in (valid, *indices)])


@dataclass(frozen=True)
class _InBuffer(Memory, Access):
    prefetch: bool = field(default=False, kw_only=True)
    """For native code: what a later iteration will touch here is fetched during this one."""

    def indexed_shape(self, args: Args) -> Shape:
        return true_shape(self.buffer)

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return [axis] * len(node.args)


@dataclass(frozen=True)
class Load(_InBuffer):
    """`load(valid, *indices)`. It is pure if nothing can write its buffer."""

    name = "load"
    arity = 1, MANY
    masks = {0: "where"}

    @property
    def is_effect(self) -> bool:
        return self.buffer.writable

    def type_of(self, args: Args) -> Type:
        return Type(self.buffer.dtype, self.index_shape(args))

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        return emit(self, *(aligned(x, batch, len(domain)) for x in args))


@dataclass(frozen=True)
class Store(_InBuffer):
    """`store(value, valid, *indices)`. With a function to `combine` by, several elements may go to one place."""

    name = "store"
    arity = 2, MANY
    masks = {1: "where"}
    cost = 1
    combine: Function | Overwrite | None = None

    @property
    def is_effect(self) -> bool:
        return True

    @property
    def function(self) -> Function | None:
        """What joins the new value to the old one, unless it overwrites."""
        return self.combine if isinstance(self.combine, Function) else None

    def type_of(self, args: Args) -> None:
        buffer, value = self.buffer, args[0]
        require(buffer.writable, f"'{buffer.name}' is an input and cannot be written")
        require(value.dtype is buffer.dtype, f"'{buffer.name}' holds {buffer.dtype}, but the value is {value.dtype}")
        require(self.function in (None, ADD, MUL, MAXIMUM, MINIMUM), f"a store cannot combine by {self.combine}")
        joint_shape([value.shape, self.index_shape(args)])

    def domain(self, node: Node) -> Shape:
        return joint_shape(arg.shape for arg in node.args)

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        value, *place = (aligned(x, batch, len(domain)) for x in args)
        return emit(self, broadcast(value, (*batch, *domain)), *place)

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return self.function in (None, ADD)


@dataclass(frozen=True)
class Indexing(Access):
    """Indexes the leading dimensions of its first argument. The others broadcast with the indices."""

    passes = Fault.NOT_FINITE
    inside: bool = False
    """A promise that every valid index is within bounds."""

    def count(self, args: Args) -> int:
        return len(args) - self.mask_position - 1

    def indexed_shape(self, args: Args) -> Shape:
        return args[0].shape[: self.count(args)]

    def is_linear(self, moving: Sequence[bool]) -> bool:
        return True

    def behind_indexed(self, args: Args, batch: Shape, domain: Shape) -> tuple[int | None, ...]:
        """The view that moves a batch's dimensions from the front of the first argument to behind the indexed ones."""
        first, rest = len(batch), len(batch) + self.count(args)
        others = range(rest, args[0].rank) or [None] * len(domain)
        return (*range(first, rest), *range(first), *others)


@dataclass(frozen=True)
class Take(Indexing):
    """`take(x, valid, *indices)`."""

    name = "take"
    arity = 2, MANY
    masks = {1: "where"}

    def type_of(self, args: Args) -> Type:
        return Type(args[0].dtype, joint_shape([self.index_shape(args), args[0].shape[self.count(args) :]]))

    def flow(self, node: Node, axis: int) -> AxisFlow:
        count = self.count(node.args)
        return [count + axis if node.args[0].rank > count else None] + [axis] * (len(node.args) - 1)

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        x = view(with_batch(args[0], batch), self.behind_indexed(args, batch, domain))
        return emit(self, x, *(aligned(arg, batch, len(domain)) for arg in args[1:]))

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        return None if changes[0] is None else emit(self, changes[0], *args[1:])

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        empty = full(Type(cotangent.dtype, primal.shape(node.args[0].shape)), 0)
        yield 0, emit(Put(self.inside), empty, cotangent, *map(primal, node.args[1:]))

    def bounds(self, node: Node) -> Interval:
        low, high = bounds(node.args[0])
        return min(low, type(low)(0)), max(high, type(high)(0))

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        fills = degrees[0].shift and constant(node.args[1]) is not True
        return degrees[0] if self.inside and not fills and all(other == STILL for other in degrees[1:]) else None

    def live(self, node: Node) -> Node | None:
        mask = strong.as_operand(node)
        # Out of bounds a boolean reads as false: ask for the dead elements, so that NaN there stays live.
        return None if mask is None else ~emit(self, broadcast(~mask, node.args[0].shape), *node.args[1:])


@dataclass(frozen=True)
class Put(Indexing):
    """`put(x, value, valid, *indices)` is `x`, with `value` added where `take` would read."""

    name = "put"
    arity = 3, MANY
    masks = {2: "where"}
    cost = 1
    is_heavy = True

    def type_of(self, args: Args) -> Type:
        x, value = args[:2]
        require(value.dtype is x.dtype, f"cannot add {value.dtype} into {x.dtype}")
        joint_shape([self.index_shape(args), x.shape[self.count(args) :], value.shape])
        return x.type

    def domain(self, node: Node) -> Shape:
        return joint_shape([node.shape[self.count(node.args) :], *(arg.shape for arg in node.args[1:])])

    def flow(self, node: Node, axis: int) -> AxisFlow:
        count = self.count(node.args)
        return None if axis < count else [axis] + [axis - count] * (len(node.args) - 1)

    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        x, dims = broadcast(args[0], (*batch, *args[0].shape[len(batch) :])), self.behind_indexed(args, batch, domain)
        value, *place = (aligned(arg, batch, len(domain)) for arg in args[1:])
        grown = emit(self, view(x, dims), broadcast(value, (*batch, *domain)), *place)
        return view(grown, View(dims).inverse(x.rank))

    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node:
        return emit(self, *map(or_zeros, changes[:2], args[:2]), *args[2:])

    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        if wanted[0]:
            yield 0, cotangent
        if wanted[1]:
            yield 1, emit(Take(self.inside), cotangent, *map(primal, node.args[2:]))


class Aside(Intrinsic):
    """An effect that only the reference carries out."""

    is_planned = False

    @property
    def is_effect(self) -> bool:
        return True


@dataclass(frozen=True)
class Assume(Aside):
    """`assume(index, length)` is an error unless every index lies in [0, length), the bounds of `place`."""

    name = "assume"
    arity = 2, 2
    place: str

    def type_of(self, args: Args) -> None:
        require(all(x.dtype is INDEX for x in args) and not args[1].rank, "assume takes indices, and then a length")


@dataclass(frozen=True)
class Print(Aside):
    """Shows its arguments in place of each `{}`."""

    name = "print"
    arity = 0, MANY
    text: str

    def type_of(self, args: Args) -> None:
        holes = re.findall(r"{{|}}|({}|[{}])", self.text)
        require(holes.count("{}") == len(args), "print needs a {} for each value")
        require(set(holes) <= {"", "{}"}, "print takes no format but {}")


def access(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """The mask and the indices."""
    first = node.op_as(Access).mask_position
    return node.args[first], node.args[first + 1 :]


def indexed_shape(node: Node) -> Shape:
    return node.op_as(Access).indexed_shape(node.args)


def access_shape(node: Node) -> Shape:
    """The shape of the elements that an access moves."""
    return node.op.domain(node)


def written(node: Node) -> tuple[Node, Function | None]:
    """The value that a store or a put writes, and the function that joins it to the old one, unless it overwrites."""
    return (node.args[0], node.op.function) if isinstance(node.op, Store) else (node.args[1], ADD)


def is_ordered(node: Node) -> bool:
    return isinstance(node.op, Store) and node.op.combine is Overwrite.ORDERED


def adds(node: Node) -> bool:
    """Whether a node is a store that adds."""
    return isinstance(node.op, Store) and node.op.combine is ADD


def or_true(mask: Node | None) -> Node:
    return const(True, BOOL) if mask is None else mask


def load(buffer: Buffer, indices: Args, valid: Node | None = None) -> Node:
    return emit(Load(buffer), or_true(valid), *indices)


def store(
    buffer: Buffer, indices: Args, value: Node, valid: Node | None = None, combine: Function | Overwrite | None = None
) -> Node:
    return emit(Store(buffer, combine), value, or_true(valid), *indices)


def take(x: Node, indices: Args, valid: Node | None = None, inside: bool = False) -> Node:
    return emit(Take(inside), x, or_true(valid), *indices)


def put(x: Node, indices: Args, value: Node, valid: Node | None = None, inside: bool = False) -> Node:
    return emit(Put(inside), x, value, or_true(valid), *indices)


def take_along(x: Node, axis: int, positions: Node) -> Node:
    """`x` at a vector of `positions` along one axis."""
    return take(leading(x, axis), [along(positions, axis, x.rank)], inside=True)
