"""What an op declares. Passes, transforms and back ends work from these rules, and not from a list of ops.

An op is a frozen dataclass, whose fields are its attributes. A rule that is marked abstract has no safe default, and a
class that gives itself a `name` while one is missing raises an error as it is defined.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from lowering.ir.types import Buffer, Dim, Shape, Type

if TYPE_CHECKING:
    from lowering.ir.degree import Degree
    from lowering.ir.nodes import Node, Region
    from lowering.ir.rewrite import Rewriter

MANY = math.inf
Args: TypeAlias = "Sequence[Node]"
Array: TypeAlias = Any
Body: TypeAlias = "Callable[..., Sequence[Node] | None]"
Primal: TypeAlias = "Rewriter"
"""Gives the forward program's values and shapes, as a backward program has them. Each is rebuilt when asked for."""
AxisFlow: TypeAlias = Sequence[int | None] | None
"""For each argument, the dimension that runs along some axis, or None for an argument without that axis."""
Shares: TypeAlias = "Iterator[tuple[int, Node]]"
"""Pairs of an argument's position and its cotangent."""


class Padding(NamedTuple):
    """The dimensions along which an op mixes one argument's elements, and a value that changes nothing there."""

    axes: Sequence[int]
    fill: Any


class Fault(IntEnum):
    """What an element may be in place of its right value."""

    NONE = 0
    NAN = 1
    NOT_FINITE = 2


class Op:
    name: str
    """As a plan spells it."""
    arity: tuple[int, float]
    """The fewest and the most arguments."""
    masks: Mapping[int, str] = {}
    """The arguments that a plan writes as keywords, and leaves out when they are true."""
    cost: float = 0
    """Rough vector instructions for each element of its `domain`."""
    is_heavy = False
    """Whether an element cannot be had from a few elements of the arguments."""
    is_flat = False
    """Whether its derivative is zero everywhere."""
    keeps_zero = False
    """Whether a first argument of all zeros gives all zeros."""
    picks = False
    """Whether each float that it gives is one of its arguments' own, so that it rounds nothing."""
    passes = Fault.NONE
    """The worst fault in a float argument that leaves each float of the result either right, or as faulty."""
    is_planned = True
    """Whether a plan may hold it. The passes remove the others, so no compiled back end meets them."""

    def __init_subclass__(cls) -> None:
        missing = [name for name, rule in inspect.getmembers(cls) if getattr(rule, "__isabstractmethod__", False)]
        if "name" in vars(cls):
            missing += [] if hasattr(cls, "arity") else ["arity"]
            if missing:
                raise TypeError(f"the op {cls.name} lacks the rules: {', '.join(missing)}")

    def __str__(self) -> str:
        return self.name

    @property
    def is_effect(self) -> bool:
        return False

    @abstractmethod
    def type_of(self, args: Args) -> Type | None:
        """Raises `IntentError` for arguments or attributes that make no sense. None if it gives no value."""

    @abstractmethod
    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        """Its meaning, where `xp` is `numpy` or `jax.numpy`."""

    @abstractmethod
    def flow(self, node: Node, axis: int) -> AxisFlow:
        """Where the arguments have one axis of the result. None if an element depends on others along that axis."""

    @abstractmethod
    def padding(self, node: Node) -> Sequence[Padding]:
        """For its leading arguments."""

    @abstractmethod
    def batched(self, args: Args, batch: Shape, domain: Shape) -> Node:
        """The op for a whole batch at once, where `domain` is that of one element.

        Each argument is a scalar that the batch shares, or has the batch's dimensions in front, with length 1 in
        those that it does not vary along. The result is of the second kind.
        """

    @abstractmethod
    def tangent(self, args: Args, result: Node, changes: Sequence[Node | None]) -> Node | None:
        """How the result changes with the arguments. None stands for no change."""

    @abstractmethod
    def transposed(self, node: Node, cotangent: Node, wanted: Sequence[bool], primal: Primal) -> Shares:
        """The cotangents of the `wanted` arguments. The caller sums each over the axes that its argument lacks."""

    # What follows only helps the analyses. Each default claims nothing, and `tests/proofs` checks every claim.

    def domain(self, node: Node) -> Shape:
        """The elements or terms that it visits."""
        return node.shape

    def is_linear(self, moving: Sequence[bool]) -> bool:
        """Whether it is linear in the `moving` arguments together."""
        return False

    def bounds(self, node: Node) -> tuple[Any, Any] | None:
        """The least and the greatest integer or boolean that it can give, before its type wraps them."""
        return None

    def degree(self, node: Node, *degrees: Degree) -> Degree | None:
        """How it moves when a fold's reference point does, given how its arguments move."""
        return None

    def coefficients(self, node: Node) -> Sequence[float] | None:
        """If each element is a sum of constant multiples of the arguments' elements there: the finite factors."""
        return None

    def passes_on(self, position: int) -> Fault:
        """What it `passes` on from one argument."""
        return self.passes

    def live(self, node: Node) -> Node | None:
        """A mask that is false at its strong zeros, and broadcasts to its shape."""
        return None


class Intrinsic(Op):
    """A part of the IR itself, which interpreters and transforms handle by name: a leaf, memory, or control flow."""

    def _is_not_computed(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self} is no function of its arguments, so the caller must handle it")

    evaluate = batched = tangent = transposed = _is_not_computed

    def flow(self, node: Node, axis: int) -> AxisFlow:
        return None

    def padding(self, node: Node) -> Sequence[Padding]:
        return ()


@dataclass(frozen=True)
class Shaped(Op):
    """An op that states its own shape. The runtime lengths in it are operands too."""

    shape: Shape

    def with_shape(self, shape: Sequence[Dim]) -> Self:
        return dataclasses.replace(self, shape=tuple(shape))


class Movement(Op):
    """An op whose elements are all copies of its one argument's."""

    arity = 1, 1
    keeps_zero = True
    picks = True
    passes = Fault.NOT_FINITE

    @abstractmethod
    def origin(self, node: Node, indices: Args) -> Args:
        """The indices of the argument's element that lands at these."""


@dataclass(frozen=True)
class Memory(Op):
    """An access to a buffer."""

    buffer: Buffer

    def moved_to(self, buffer: Buffer) -> Self:
        return dataclasses.replace(self, buffer=buffer)


@dataclass(frozen=True, kw_only=True)
class Control(Intrinsic):
    """An op with regions. Its arguments are its `head`, and then the first values of whatever it carries."""

    fields: tuple[str, ...] = ()
    """The names of its results, for people."""
    head = 0
    type_of = Intrinsic._is_not_computed

    @abstractmethod
    def params(self, args: Args) -> Sequence[Sequence[Node]]:
        """Fresh parameters for each region."""

    @abstractmethod
    def types_of(self, args: Args, regions: Sequence[Region]) -> Sequence[Type]:
        """Of its results."""

    def shortcut(self, args: Args, bodies: Sequence[Body]) -> Sequence[Node] | None:
        """Its results, if the arguments decide which way it goes."""
        return None

    def named(self, fields: Sequence[str]) -> Self:
        return dataclasses.replace(self, fields=tuple(fields))

    def field(self, position: int) -> str:
        return self.fields[position] if position < len(self.fields) else ""

    def keeping(self, positions: Sequence[int]) -> Self:
        """The op whose results are those at these positions."""
        return self.named([self.field(k) for k in positions]) if self.fields else self


@functools.cache
def _fields_of(kind: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()


def fields_of(op: Op | type[Op]) -> tuple[dataclasses.Field[Any], ...]:
    kind: type = op if isinstance(op, type) else type(op)
    return _fields_of(kind)


def attributes(op: Op) -> dict[str, Any]:
    return {field.name: getattr(op, field.name) for field in fields_of(op)}
